/// Takes the longest token again and again, as BERT does. A word that cannot be covered is unknown as a whole.
struct WordPieceModel: WordModel {
    private let vocabulary: Vocabulary
    private let unknown: Int?
    private let continuation: [UInt8]
    private let longestWord: Int

    init(_ settings: TokenizerComponent, _ vocabulary: Vocabulary) throws {
        self.vocabulary = vocabulary
        unknown = vocabulary.id(of: try settings.text("unk_token"))
        continuation = Array(try settings.text("continuing_subword_prefix").utf8)
        longestWord = try settings.count("max_input_chars_per_word")
    }

    func encode(_ word: [UInt8], hiding hidden: HiddenTokens, into ids: inout [Int]) throws {
        let before = ids.count
        let fits = word.count(where: { !UTF8.isContinuation($0) }) <= longestWord
        var start = 0
        while fits && start < word.count {
            var longest: (id: Int, end: Int)?
            vocabulary.tokens(startingWith: start == 0 ? [] : continuation, in: word[start...]) { id, end in
                if !hidden.contains(id) { longest = (id, end) }
            }
            guard let longest else { break }
            ids.append(longest.id)
            start = longest.end
        }
        guard start < word.count else { return }
        ids.removeSubrange(before...)
        ids.append(try needed(unknown, for: word[...]))
    }
}
