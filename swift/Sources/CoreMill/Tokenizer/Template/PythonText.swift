import Foundation
import Jinja

extension Value {
    /// The text that Python's `str` gives. Models were trained on `True`, `None` and `{'a': 'b'}`.
    var pythonText: String {
        switch self {
        case .string(let text): text
        case .undefined: ""
        default: pythonLiteral
        }
    }

    /// The text that Python's `repr` gives.
    private var pythonLiteral: String {
        switch self {
        case .null: return "None"
        case .undefined: return "Undefined"
        case .boolean(let value): return value ? "True" : "False"
        case .int(let value): return String(value)
        case .double(let value): return Self.literal(value)
        case .string(let text): return Self.literal(text)
        case .array(let items): return "[\(items.map(\.pythonLiteral).joined(separator: ", "))]"
        case .object(let members):
            let pairs: [String] = members.map { "\(Value($0.key).pythonLiteral): \($0.value.pythonLiteral)" }
            return "{\(pairs.joined(separator: ", "))}"
        default: return "<function>"
        }
    }

    private static func literal(_ value: Double) -> String {
        // Swift turns to an exponent at 2⁵³, and Python at 10¹⁶.
        abs(value) >= 0x1p53 && abs(value) < 1e16 ? "\(Int(value)).0" : String(value)
    }

    private static func literal(_ text: String) -> String {
        let scalars = text.unicodeScalars
        let quote: Unicode.Scalar = scalars.contains("'") && !scalars.contains("\"") ? "\"" : "'"
        let escaped: [String] = scalars.map { scalar in
            switch scalar {
            case quote, "\\": return "\\" + String(scalar)
            case "\n": return "\\n"
            case "\r": return "\\r"
            case "\t": return "\\t"
            case _ where isPrintable(scalar): return String(scalar)
            case _ where scalar.value < 0x100: return String(format: "\\x%02x", scalar.value)
            default: return String(format: scalar.value < 0x10000 ? "\\u%04x" : "\\U%08x", scalar.value)
            }
        }
        return String(quote) + escaped.joined() + String(quote)
    }

    private static func isPrintable(_ scalar: Unicode.Scalar) -> Bool {
        switch scalar.properties.generalCategory {
        case .control, .format, .surrogate, .privateUse, .unassigned, .lineSeparator, .paragraphSeparator: false
        case .spaceSeparator: scalar == " "
        default: true
        }
    }
}
