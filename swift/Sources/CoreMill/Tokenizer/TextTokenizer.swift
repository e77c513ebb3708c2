/// Converts between text and token ids. The rest of CoreMill works on ids, so an app can bring its own.
public protocol TextTokenizer: Sendable {
    /// Tokenizes a text, adding no BOS or EOS. A special token's text becomes that token.
    func encode(_ text: String) throws -> [Int]

    /// Tokenizes a text, adding no BOS or EOS. A special token's text stays text.
    func encodeAsText(_ text: String) throws -> [Int]

    /// Applies the chat template to a conversation, and returns the ids up to the opening of the reply.
    ///
    /// What the messages, tools and variables say must stay text, even where it spells a special token. A picture
    /// gets one placeholder, which the caller repeats.
    func encode(_ messages: [Message], tools: [Tool], variables: [String: JSONValue]) throws -> [Int]

    /// Returns the text of the ids, with that of special tokens. Part of a character becomes U+FFFD.
    func decode(_ ids: [Int]) -> String

    /// Looks up a token, as the vocabulary spells it.
    func id(of token: String) -> Int?

    /// Returns what kind of token an id is, or nil for a row of the LM head that has none.
    func kind(of id: Int) -> TokenKind?

    /// Returns the bytes that a token adds within a text, or nil for a special token. A reply is held to a schema by them.
    ///
    /// The default finds them by decoding, and so gives nil for a token that is part of a character.
    func bytes(of id: Int) -> [UInt8]?
}

/// How a token becomes text.
public enum TokenKind: Sendable {
    /// An ordinary token.
    case text
    /// A byte fallback token, such as `<0xE2>`, which is decoded together with its neighbours.
    case byte
    /// A special token, which gives a conversation its structure and is left out of a reply's text.
    case special
}

extension TextTokenizer {
    /// Returns what a token adds to the decoding of one before it, or nil if that is not whole characters.
    public func bytes(of id: Int) -> [UInt8]? {
        guard [.text, .byte].contains(kind(of: id)) else { return nil }
        let (once, twice) = (decode([id]), decode([id, id]))
        return once.unicodeScalars.contains("\u{fffd}") ? nil : Array(twice.utf8.dropFirst(once.utf8.count))
    }

    private var tag: String { #"<[^<>\s]+>"# }

    func neededID(of token: String) throws -> Int {
        guard let id = id(of: token) else { throw CoreMillError.damagedBundle("The tokenizer has no token \(token).") }
        return id
    }

    /// Returns the first `count` ids of a text, without the time and memory that tokenizing all of a long one takes.
    func encodeStart(of text: String, count: Int) throws -> [Int] {
        var size = 1 << 15
        while true {
            let start = text.unicodeScalars.prefix(size)
            let ids = try encode(String(Substring(start)))
            // The tokens next to the cut may differ from those of the whole text.
            if ids.count >= 2 * count + 16 || start.endIndex == text.endIndex { return Array(ids.prefix(count)) }
            size *= 8
        }
    }

    /// Tokenizes as `encodeAsText` does, and keeps a tag such as `<audio>` as text even where it is not special.
    func encodeWithoutTags(_ text: String) throws -> [Int] {
        var parts = [""]
        for (before, groups) in text.pieces(around: tag) {
            let found = groups.first ?? ""
            if found.isEmpty || id(of: found) == nil {
                parts[parts.count - 1] += before + found
            } else {
                parts[parts.count - 1] += before + "<"
                parts.append(String(found.unicodeScalars.dropFirst()))
            }
        }
        return try parts.flatMap(encodeAsText)
    }

    /// Tokenizes a recipe's template: its `<...>` are tokens, and `values` stay text.
    func encode(template: String, _ values: [String: String]) throws -> [Int] {
        try template.pieces(around: tag).flatMap { before, groups in
            try encodeWithoutTags(before.filled(values)) + groups.map(neededID)
        }
    }

    /// The text of the ids, without special tokens.
    func text(of ids: some Sequence<Int>) -> String {
        decode(ids.filter { [.text, .byte].contains(kind(of: $0)) })
    }
}
