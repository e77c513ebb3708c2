/// One object of a `tokenizer.json`, such as a normalizer, with checked access to its settings.
struct TokenizerComponent {
    private static let mostSteps = 64

    /// What it is to the tokenizer, for messages: "normalizer", say.
    let stage: String
    let json: JSONValue

    var type: String { json["type"]?.stringValue ?? "" }

    /// Lists the steps of a stage in order. A `Sequence` holds its own under `key`.
    static func steps(_ stage: String, in json: JSONValue?, under key: String) throws -> [TokenizerComponent] {
        guard let json else { return [] }
        if case .null = json { return [] }
        let component = TokenizerComponent(stage: stage, json: json)
        guard !component.type.isEmpty else { throw component.malformed("type") }
        guard component.type == "Sequence" else { return [component] }
        guard let items = json[key]?.items else { throw component.malformed(key) }
        let all = try items.flatMap { try steps(stage, in: $0, under: key) }
        guard all.count <= mostSteps else { throw MalformedTokenizer("its \(stage) has \(all.count) steps") }
        return all
    }

    /// Makes the error for something valid that this package does not implement.
    static func lacking(_ name: String) -> CoreMillError {
        .unsupported(
            "The bundle's tokenizer needs the \(name), which CoreMill lacks. "
                + "Give a TextTokenizer of your own as Configuration.tokenizer.")
    }

    var unsupported: CoreMillError { Self.lacking("\(stage) \(type)") }

    func malformed(_ key: String) -> MalformedTokenizer { MalformedTokenizer("its \(stage) has no valid \(key)") }

    /// Returns whether a setting is there, and not null.
    func has(_ key: String) -> Bool {
        if case .null = json[key] ?? .null { false } else { true }
    }

    func flag(_ key: String, or fallback: Bool? = nil) throws -> Bool {
        if case .bool(let value)? = json[key] { return value }
        guard !has(key), let fallback else { throw malformed(key) }
        return fallback
    }

    func count(_ key: String) throws -> Int {
        guard case .integer(let value)? = json[key], value >= 0 else { throw malformed(key) }
        return value
    }

    func text(_ key: String, or fallback: String? = nil) throws -> String {
        guard let text = has(key) ? json[key]?.stringValue : fallback else { throw malformed(key) }
        return text
    }

    func scalar(_ key: String) throws -> Unicode.Scalar {
        let scalars = try text(key).unicodeScalars
        guard let first = scalars.first, scalars.count == 1 else { throw malformed(key) }
        return first
    }

    func choice<Choice: RawRepresentable<String>>(_ key: String, or fallback: Choice? = nil) throws -> Choice {
        guard let chosen = Choice(rawValue: try text(key, or: fallback?.rawValue)) else { throw malformed(key) }
        return chosen
    }

    /// Reads the `pattern` of a `Split` or a `Replace`.
    func pattern() throws -> TextPattern {
        if let literal = json["pattern"]?["String"]?.stringValue { return TextPattern(literal: literal) }
        guard let source = json["pattern"]?["Regex"]?.stringValue else { throw malformed("pattern") }
        return try TextPattern(expression: source)
    }
}
