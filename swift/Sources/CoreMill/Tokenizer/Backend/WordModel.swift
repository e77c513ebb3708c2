/// Turns one word into ids.
protocol WordModel: Sendable {
    /// Appends the ids of a word, which is UTF-8 and not empty. No text is taken to spell a token in `hidden`.
    func encode(_ word: [UInt8], hiding hidden: HiddenTokens, into ids: inout [Int]) throws
}

/// The ids that text must not yield. The unknown token may be among them, and still stands for what is unknown.
struct HiddenTokens: Sendable {
    private var flags: [Bool] = []

    init(_ ids: [Int] = []) {
        flags = Array(repeating: false, count: (ids.max() ?? -1) + 1)
        for id in ids { flags[id] = true }
    }

    func contains(_ id: Int) -> Bool { id < flags.count && flags[id] }

    /// Returns `id`, unless it is hidden.
    func visible(_ id: Int?) -> Int? { id.flatMap { contains($0) ? nil : $0 } }
}

extension WordModel {
    /// Returns the unknown token's id, or throws as there is none to stand for `text`.
    func needed(_ unknown: Int?, for text: ArraySlice<UInt8>) throws -> Int {
        guard let unknown else {
            let shown = String(decoding: text.prefix(40), as: UTF8.self)
            throw CoreMillError.invalidInput("The tokenizer has no id for \"\(shown)\", and no unknown token.")
        }
        return unknown
    }
}

extension [UInt8] {
    /// Returns where the UTF-8 scalar that starts at `start` ends.
    func endOfScalar(at start: Int) -> Int { start + Swift.max(1, (~self[start]).leadingZeroBitCount) }
}

/// Looks each word up whole.
struct WordLevelModel: WordModel {
    private let vocabulary: Vocabulary
    private let unknown: Int?

    init(_ settings: TokenizerComponent, _ vocabulary: Vocabulary) throws {
        self.vocabulary = vocabulary
        unknown = vocabulary.id(of: try settings.text("unk_token"))
    }

    func encode(_ word: [UInt8], hiding hidden: HiddenTokens, into ids: inout [Int]) throws {
        ids.append(try hidden.visible(vocabulary.id(of: word[...])) ?? needed(unknown, for: word[...]))
    }
}
