/// Cuts a word into the tokens whose scores have the highest sum, as SentencePiece does.
struct UnigramModel: WordModel {
    /// The last token of the best path to a place in the word.
    private struct Arrival {
        var score = 0.0
        var start = -1
        /// Nil for a scalar that no token covers.
        var id: Int?
    }

    /// How far an unknown scalar scores below the least likely token.
    private static let unknownPenalty = 10.0

    private let vocabulary: Vocabulary
    private let unknown: Int?
    private let unknownScore: Double
    private let byteTokens: [Int?]?

    init(_ settings: TokenizerComponent, _ vocabulary: Vocabulary) throws {
        guard vocabulary.scores.count == vocabulary.count else { throw settings.malformed("vocab") }
        self.vocabulary = vocabulary
        unknown = settings.has("unk_id") ? try settings.count("unk_id") : nil
        if let unknown, unknown >= vocabulary.count { throw settings.malformed("unk_id") }
        unknownScore = (vocabulary.scores.min() ?? 0) - Self.unknownPenalty
        byteTokens = try settings.flag("byte_fallback", or: false) ? vocabulary.byteTokens() : nil
    }

    private func bestArrivals(_ word: [UInt8], hiding hidden: HiddenTokens) -> [Arrival] {
        var best = Array(repeating: Arrival(), count: word.count + 1)
        var start = 0
        while start < word.count {
            let next = word.endOfScalar(at: start)
            let reached = best[start].score
            func offer(_ id: Int?, score: Double, end: Int) {
                guard best[end].start < 0 || reached + score > best[end].score else { return }
                best[end] = Arrival(score: reached + score, start: start, id: id)
            }
            var isKnown = false
            vocabulary.tokens(in: word[start...]) { id, end in
                guard !hidden.contains(id) else { return }
                offer(id, score: vocabulary.scores[id], end: end)
                if end == next { isKnown = true }
            }
            if !isKnown { offer(nil, score: unknownScore, end: next) }
            start = next
        }
        return best
    }

    func encode(_ word: [UInt8], hiding hidden: HiddenTokens, into ids: inout [Int]) throws {
        let best = bestArrivals(word, hiding: hidden)
        func isUnknown(_ end: Int) -> Bool { best[end].id == nil || best[end].id == unknown }

        // The path is read from its end, and a run of unknown scalars counts as one.
        let before = ids.count
        var end = word.count
        while end > 0 {
            var start = best[end].start
            if let id = best[end].id, id != unknown {
                ids.append(id)
            } else {
                while start > 0 && isUnknown(start) { start = best[start].start }
                ids += try standIns(for: word[start..<end], hiding: hidden).reversed()
            }
            end = start
        }
        ids[before...].reverse()
    }

    private func standIns(for run: ArraySlice<UInt8>, hiding hidden: HiddenTokens) throws -> [Int] {
        let unknown = try needed(unknown, for: run)
        if let id = hidden.visible(vocabulary.id(of: run)) { return [id] }
        let bytes = run.compactMap { byteTokens?[Int($0)] }
        return bytes.count == run.count ? bytes : [unknown]
    }
}
