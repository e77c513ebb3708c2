/// Between text and ids. The rest of CoreMill works on ids, so an app can bring a tokenizer of its own.
public protocol TextTokenizer: Sendable {
    /// Nothing is added, and a special token's text is that token.
    func encode(_ text: String) throws -> [Int]

    /// Nothing is added, and a special token's text stays text.
    func encodeAsText(_ text: String) throws -> [Int]

    /// The chat template's ids for a conversation, up to the opening of the reply.
    ///
    /// What the messages, tools and variables say must stay text, even where it spells a special token. A picture
    /// gets one placeholder, which the caller repeats.
    func encode(_ messages: [Message], tools: [Tool], variables: [String: JSONValue]) throws -> [Int]

    /// The text of the ids, with that of special tokens. Part of a character is U+FFFD.
    func decode(_ ids: [Int]) -> String

    /// The id of a token, as the vocabulary spells it.
    func id(of token: String) -> Int?

    /// What kind of token an id is. Nil for a row of the head that has none.
    func kind(of id: Int) -> TokenKind?
}

/// How a token becomes text.
public enum TokenKind: Sendable {
    case text
    /// It stands for one byte, such as `<0xE2>`, and is decoded together with its neighbours.
    case byte
    /// It gives a conversation its structure, and is left out of a reply's text.
    case special
}

extension TextTokenizer {
    private var tag: String { #"<[^<>\s]+>"# }

    func neededID(of token: String) throws -> Int {
        guard let id = id(of: token) else { throw CoreMillError.damagedBundle("The tokenizer has no token \(token).") }
        return id
    }

    /// As text, and a tag such as `<audio>` stays text even where it is not marked special.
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

    /// A recipe's template: its `<...>` are tokens, and `values` stay text.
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
