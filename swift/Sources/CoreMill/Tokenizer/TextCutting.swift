extension TextTokenizer {
    /// Counts the tokens of a user's text. A chat template adds its own: ``ModelBundle/encode(_:options:)`` has them all.
    public func count(_ text: String) throws -> Int { try encodeAsText(text).count }

    /// Returns a start of `text` that has at most `maxTokens` tokens, and would have more with its next character.
    ///
    /// It ends between characters, and its cost does not grow with the rest of the text.
    public func prefix(of text: String, maxTokens: Int) throws -> String {
        String(try longestPrefix(of: text[...], maxTokens: maxTokens))
    }

    /// Cuts a text into pieces of at most `maxTokens` tokens, before white space where it can. They join to the text.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` if one character alone has more tokens.
    public func split(_ text: String, maxTokens: Int) throws -> [String] {
        var (rest, pieces) = (text[...], [String]())
        while let first = rest.first {
            var piece = try longestPrefix(of: rest, maxTokens: maxTokens)
            guard !piece.isEmpty else {
                throw CoreMillError.invalidInput("The character \(first) alone has more than \(maxTokens) tokens.")
            }
            if rest[piece.endIndex...].first?.isWhitespace == false,
                let gap = piece.dropFirst(max(1, piece.count / 2)).lastIndex(where: \.isWhitespace),
                try count(String(piece[..<gap])) <= maxTokens
            {
                piece = piece[..<gap]
            }
            pieces.append(String(piece))
            rest = rest[piece.endIndex...]
        }
        return pieces
    }

    private func longestPrefix(of text: Substring, maxTokens: Int) throws -> Substring {
        guard maxTokens >= 0 else { throw CoreMillError.invalidInput("maxTokens must be 0 or more.") }
        func fits(_ length: Int) throws -> Bool { try count(String(text.prefix(length))) <= maxTokens }

        var (fitting, tooLong) = (0, 4 * min(maxTokens, text.utf8.count) + 4)  // in characters
        while try fits(tooLong) {
            if text.prefix(tooLong).endIndex == text.endIndex { return text }
            (fitting, tooLong) = (tooLong, 2 * tooLong)
        }
        while tooLong - fitting > 1 {
            let middle = (fitting + tooLong) / 2
            if try fits(middle) { fitting = middle } else { tooLong = middle }
        }
        return text.prefix(fitting)
    }
}
