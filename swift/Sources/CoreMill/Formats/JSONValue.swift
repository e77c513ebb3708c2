import Foundation

/// A JSON value whose objects keep their order, since a model reads a tool's schema as text.
///
/// Write one as a literal, such as `["type": "object", "required": ["city"]]`.
public enum JSONValue: Sendable {
    /// JSON's `null`.
    case null
    /// A boolean.
    case bool(Bool)
    /// A number with no fraction or exponent.
    case integer(Int)
    /// Any other number.
    case number(Double)
    /// A string.
    case string(String)
    /// An array.
    case array([JSONValue])
    /// An object, whose members keep their order.
    case object([(key: String, value: JSONValue)])

    /// Returns an object's last member of that name, or nil.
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

    var items: [JSONValue]? {
        if case .array(let items) = self { items } else { nil }
    }

    /// Returns this object with another value for one of its members.
    func setting(_ key: String, to value: JSONValue) -> JSONValue {
        .object((members ?? []).map { ($0.key, $0.key == key ? value : $0.value) })
    }

    /// Applies `change` to every string and key.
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
    /// Creates a boolean from a literal.
    public init(booleanLiteral value: Bool) { self = .bool(value) }
    /// Creates an integer from a literal.
    public init(integerLiteral value: Int) { self = .integer(value) }
    /// Creates a number from a literal.
    public init(floatLiteral value: Double) { self = .number(value) }
    /// Creates a string from a literal.
    public init(stringLiteral value: String) { self = .string(value) }
    /// Creates an array from a literal.
    public init(arrayLiteral items: JSONValue...) { self = .array(items) }
    /// Creates an object from a literal, in the literal's order.
    public init(dictionaryLiteral members: (String, JSONValue)...) { self = .object(members) }
}

extension JSONValue: Equatable, CustomStringConvertible {
    /// Compares two values by their JSON texts, so an object's order counts.
    public static func == (left: JSONValue, right: JSONValue) -> Bool { left.description == right.description }

    /// The JSON text, spaced as Python writes it. That is the form which models were trained on.
    public var description: String {
        switch self {
        case .null: return "null"
        case .bool(let value): return String(value)
        case .integer(let value): return String(value)
        case .number(let value): return value.isFinite ? String(value) : "null"
        case .string(let text): return "\"" + text.unicodeScalars.map(Self.escaped).joined() + "\""
        case .array(let items): return "[\(items.map(\.description).joined(separator: ", "))]"
        case .object(let members):
            let pairs: [String] = members.map { "\(Self.string($0.key)): \($0.value)" }
            return "{\(pairs.joined(separator: ", "))}"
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
    /// Parses JSON. Returns nil unless `text` is one value, nested at most 100 deep.
    public init?(parsing text: String) {
        var scanner = JSONScanner(text)
        guard let value = scanner.value(), scanner.isAtEnd else { return nil }
        self = value
    }

    /// Parses the start of some JSON. What is open is closed, and a key or a number that may be unfinished is left out.
    public init?(partial text: String) {
        var scanner = JSONScanner(text, isPartial: true)
        guard let value = scanner.value(), scanner.isAtEnd else { return nil }
        self = value
    }
}
