import Foundation
import Jinja

/// Writes a template's value as Python's `json.dumps` does, for transformers' `tojson`.
struct TemplateJSON {
    private let isASCII: Bool
    private let indent: String?
    private let separators: (item: String, key: String)
    private let sortsKeys: Bool

    /// Takes the filter's arguments. One that was not given is undefined.
    init(ensureASCII: Value, indent: Value, separators: Value, sortKeys: Value) throws {
        isASCII = ensureASCII.isTruthy
        sortsKeys = sortKeys.isTruthy
        switch indent {
        case .int(let spaces) where spaces <= 1024: self.indent = String(repeating: " ", count: max(spaces, 0))
        case .string(let text): self.indent = text
        case .null, .undefined: self.indent = nil
        default: throw TemplateFault("tojson cannot indent by \(indent.pythonText)")
        }
        switch separators {
        case .array(let pair) where pair.count == 2: self.separators = (pair[0].pythonText, pair[1].pythonText)
        case .null, .undefined: self.separators = (self.indent == nil ? ", " : ",", ": ")
        default: throw TemplateFault("tojson needs two separators")
        }
    }

    func text(of value: Value, level: Int = 0) throws -> String {
        switch value {
        case .null: return "null"
        case .boolean(let truth): return String(truth)
        case .double(let number) where number.isNaN: return "NaN"
        case .double(let number) where number.isInfinite: return number < 0 ? "-Infinity" : "Infinity"
        case .int, .double: return value.pythonText
        case .string(let text): return quoted(text)
        case .array(let items): return "[\(joined(try items.map { try text(of: $0, level: level + 1) }, level))]"
        case .object(let members):
            var pairs: [(key: ObjectKey, value: Value)] = members.map { ($0.key, $0.value) }
            if sortsKeys { pairs.sort { Self.precedes($0.key, $1.key) } }
            let written: [String] = try pairs.map {
                "\(quoted($0.key.stringValue))\(separators.key)\(try text(of: $0.value, level: level + 1))"
            }
            return "{\(joined(written, level))}"
        default: throw TemplateFault("tojson was given a value that is undefined, or no JSON")
        }
    }

    private static func precedes(_ left: ObjectKey, _ right: ObjectKey) -> Bool {
        if case .int(let first) = left, case .int(let second) = right { return first < second }
        return left.stringValue.utf8.lexicographicallyPrecedes(right.stringValue.utf8)
    }

    private func joined(_ items: [String], _ level: Int) -> String {
        guard let indent, !items.isEmpty else { return items.joined(separator: separators.item) }
        let outer = "\n" + String(repeating: indent, count: level)
        let inner = outer + indent
        return "\(inner)\(items.joined(separator: separators.item + inner))\(outer)"
    }

    private func quoted(_ text: String) -> String {
        let json = JSONValue.string(text).description
        guard isASCII else { return json }
        let units: [String] = json.utf16.map {
            $0 < 0x7f ? String(Unicode.Scalar(UInt8($0))) : String(format: "\\u%04x", UInt32($0))
        }
        return units.joined()
    }
}
