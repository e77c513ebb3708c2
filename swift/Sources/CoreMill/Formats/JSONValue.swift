import Foundation

/// A JSON value whose objects keep their order, since a model reads a tool's schema as text.
///
/// Write one as a literal, such as `["type": "object", "required": ["city"]]`.
public enum JSONValue: Sendable {
    case null
    case bool(Bool)
    case integer(Int)
    case number(Double)
    case string(String)
    case array([JSONValue])
    case object([(key: String, value: JSONValue)])

    /// An object's last member of that name.
    public subscript(key: String) -> JSONValue? {
        if case .object(let members) = self { members.last { $0.key == key }?.value } else { nil }
    }

    /// The text, if this is a string.
    public var stringValue: String? {
        if case .string(let text) = self { text } else { nil }
    }

    /// The value, if this is a number.
    var numberValue: Double? {
        switch self {
        case .integer(let value): Double(value)
        case .number(let value): value
        default: nil
        }
    }

    var members: [(key: String, value: JSONValue)]? {
        if case .object(let members) = self { members } else { nil }
    }

    /// An object, with another value for one of its members.
    func setting(_ key: String, to value: JSONValue) -> JSONValue {
        .object((members ?? []).map { ($0.key, $0.key == key ? value : $0.value) })
    }

    /// With `change` applied to every string and key.
    func mapStrings(_ change: (String) -> String) -> JSONValue {
        switch self {
        case .string(let text): .string(change(text))
        case .array(let items): .array(items.map { $0.mapStrings(change) })
        case .object(let members): .object(members.map { (change($0.key), $0.value.mapStrings(change)) })
        default: self
        }
    }
}

extension JSONValue: ExpressibleByBooleanLiteral, ExpressibleByIntegerLiteral, ExpressibleByFloatLiteral,
    ExpressibleByStringLiteral, ExpressibleByArrayLiteral, ExpressibleByDictionaryLiteral
{
    public init(booleanLiteral value: Bool) { self = .bool(value) }
    public init(integerLiteral value: Int) { self = .integer(value) }
    public init(floatLiteral value: Double) { self = .number(value) }
    public init(stringLiteral value: String) { self = .string(value) }
    public init(arrayLiteral items: JSONValue...) { self = .array(items) }
    public init(dictionaryLiteral members: (String, JSONValue)...) { self = .object(members) }
}

extension JSONValue: Equatable, CustomStringConvertible {
    /// Two values are equal when their texts are, so an object's order counts.
    public static func == (left: JSONValue, right: JSONValue) -> Bool { left.description == right.description }

    /// The JSON text, spaced as Python writes it. That is the form which models were trained on.
    public var description: String { text(indent: nil, level: 0) }

    func text(indent: Int?, level: Int) -> String {
        func list(_ items: [String], _ open: String, _ close: String) -> String {
            guard let indent, !items.isEmpty else { return open + items.joined(separator: ", ") + close }
            let (outer, step) = (
                "\n" + String(repeating: " ", count: indent * level), String(repeating: " ", count: indent)
            )
            return open + outer + step + items.joined(separator: "," + outer + step) + outer + close
        }
        switch self {
        case .null: return "null"
        case .bool(let value): return String(value)
        case .integer(let value): return String(value)
        case .number(let value): return value.isFinite ? String(value) : "null"
        case .string(let text): return "\"" + text.unicodeScalars.map(Self.escaped).joined() + "\""
        case .array(let items): return list(items.map { $0.text(indent: indent, level: level + 1) }, "[", "]")
        case .object(let members):
            return list(
                members.map { "\(Self.string($0.key)): \($0.value.text(indent: indent, level: level + 1))" }, "{", "}")
        }
    }

    private static let escapes: [Unicode.Scalar: String] = [
        "\"": "\\\"", "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t", "\u{8}": "\\b", "\u{c}": "\\f",
    ]

    private static func escaped(_ scalar: Unicode.Scalar) -> String {
        escapes[scalar] ?? (scalar.value < 32 ? String(format: "\\u%04x", scalar.value) : String(scalar))
    }
}

extension JSONValue {
    /// Nil unless `text` is one JSON value, nested at most 100 deep.
    public init?(parsing text: String) {
        var scanner = LiteralScanner(Array(text.utf8)[...])
        guard let value = scanner.value(), scanner.isAtEnd else { return nil }
        self = value
    }
}
