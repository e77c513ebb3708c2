/// A value in a tool call as the model wrote it, before the tool's schema gives it a type.
enum Literal: Equatable {
    struct Member: Equatable {
        let key: String
        let value: Literal
    }

    case string(String)
    /// A value without quotes, such as `7` or `None`. It keeps its spelling, as the schema may ask for text.
    case word(String)
    /// The text between two tags. Only the schema tells 7 from "7" there.
    case tagBody(String)
    case list([Literal])
    case object([Member])

    private static let constants: [String: JSONValue] = [
        "true": true, "True": true, "TRUE": true, "false": false, "False": false, "FALSE": false, "null": .null,
        "None": .null, "NULL": .null,
    ]

    /// Makes an object, unless a key has two different values, as one would be lost.
    init(members: [Member]) throws {
        var seen: [[UInt8]: Literal] = [:]
        self = .object(
            try members.filter { member in
                guard let earlier = seen.updateValue(member.value, forKey: Array(member.key.utf8)) else { return true }
                guard earlier == member.value else { throw NotACall() }
                return false
            })
    }

    var members: [Member]? {
        if case .object(let members) = self { members } else { nil }
    }

    subscript(key: String) -> Literal? { members?.first { $0.key == key }?.value }

    /// Converts to JSON, with the types that `schema` gives.
    ///
    /// A value that cannot be read as such a type stays as the model wrote it, for the tool to refuse.
    func typed(by schema: SchemaView) throws -> JSONValue {
        let value: JSONValue
        switch self {
        case .word(let word): return try Self.type(word: word, by: schema)
        case .string(let text) where schema.types.contains(.string): return .string(text)
        case .string(let text), .tagBody(let text): return Self.type(text: text, by: schema)
        case .list(let items): value = .array(try items.enumerated().map { try $1.typed(by: schema.item($0)) })
        case .object(let members):
            value = .object(try members.map { ($0.key, try $0.value.typed(by: schema.member($0.key))) })
        }
        return !schema.allows(value) && schema.types.contains(.string) ? .string(value.description) : value
    }

    /// Reads a word as a boolean, null or a number. An integer that `Int` cannot hold stays text, so no digit is lost.
    private static func constant(_ word: String) -> JSONValue? {
        if let known = constants[word] { return known }
        guard word.utf8.count <= 1000, word.unicodeScalars.allSatisfy({ $0.isOne(of: "0123456789+-.eE") }),
            let number = Double(word), number.isFinite
        else { return nil }
        if word.contains(where: { ".eE".contains($0) }) { return .number(number) }
        return Int(word).map(JSONValue.integer) ?? .string(word)
    }

    private static func type(word: String, by schema: SchemaView) throws -> JSONValue {
        let types = schema.types
        guard let value = constant(word) else {
            guard types.contains(.string), !schema.takesAnything else { throw NotACall() }
            return .string(word)
        }
        if case .number(let number) = value, !types.contains(.number), types.contains(.integer),
            let whole = Int(exactly: number)
        {
            return .integer(whole)
        }
        if JSONType(of: value) == .null || schema.allows(value) { return value }
        if types.contains(.string) { return .string(word) }
        if types.contains(.boolean), let number = value.numberValue, [0, 1].contains(number) {
            return .bool(number == 1)
        }
        return value
    }

    /// Returns the value that `text` spells, if the schema takes that, or else the text itself.
    private static func type(text: String, by schema: SchemaView) -> JSONValue {
        // Such as a postcode or a telephone number.
        let looksLikeText = schema.types.contains(.string) && text.hasMatch(of: #"\A(?:\s*(?:\+|-?0\d|-?\.)|\()"#)
        guard !looksLikeText, !schema.constants.contains(.string(text)),
            let value = try? LiteralScanner.parse(text).typed(by: schema),
            value.stringValue == nil ? schema.allows(value) : schema.constants.contains(value)
        else { return .string(text) }
        return value
    }
}
