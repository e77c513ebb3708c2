/// Finds when each word is spoken, by dynamic time warping over the alignment heads' attention.
struct WordTimer {
    private static let longestWord = 1.4  // seconds

    let recipe: WhisperRecipe
    let tokenizer: any TextTokenizer
    /// The samples of sound in the window.
    let length: Int

    /// Returns the outputs that hold cross-attention weights, each [heads, tokens, vectors].
    static func keys(in manifest: Manifest) throws -> Set<Role> {
        let roles = try manifest.plan(named: "decode").calls.flatMap { try manifest.function($0).outputs.map(\.role) }
        return Set(roles.filter { if case .result(let key) = $0 { key.hasPrefix("alignment") } else { false } })
    }

    /// Returns the timed words of each segment. `opening` is a prompt that asks for no timestamps.
    func words(
        of segments: [(start: Double, ids: [Int])], after opening: [Int], _ encoded: Conditioning, in session: Session,
        on runner: isolated Runner
    ) async throws -> [[Transcript.Word]] {
        let spoken = segments.map(\.ids)
        let count = spoken.joined().count
        let ids = Array((opening + spoken.joined() + [recipe.tokens.end]).prefix(runner.manifest.context))
        let heads = try await attention(to: ids, encoded, in: session, on: runner).map(likeness)
        // A row attends to the token that follows it.
        let costs = ids.indices.dropFirst(opening.count - 1).prefix(count + 1).map { token in
            heads[0][token].indices.map { vector in -heads.reduce(0) { $0 + Double($1[token][vector]) } }
        }
        var times = Self.warp(costs).map { seconds($0 * recipe.vectorSamples) }[...]
        times += repeatElement(seconds(length), count: count + 1 - times.count)  // past the context
        return segments.map { start, ids in
            let own = Array(times)
            times = times.dropFirst(ids.count)
            // Punctuation adds no time to its word, as the next pause falls on it.
            let words = tokenizer.words(in: ids).map {
                Transcript.Word(start: own[$0.spoken.lowerBound], end: own[$0.spoken.upperBound], text: $0.text)
            }
            return withoutPauses(words, from: start)
        }
    }

    /// Runs the decoder over `ids`, and returns its cross-attention as [heads][tokens][vectors].
    private func attention(to ids: [Int], _ encoded: Conditioning, in session: Session, on runner: isolated Runner)
        async throws -> [[[Float]]]
    {
        let (manifest, keys) = (runner.manifest, try Self.keys(in: runner.manifest))
        let vectors = max(1, Int((Double(length) / Double(recipe.vectorSamples)).rounded(.toNearestOrEven)))
        var (heads, order) = ([[AnyHashable]: [[Float]]](), [[AnyHashable]]())
        defer { session.listener = nil }
        session.listener = { [unowned session] call, _, outputs in
            for port in try manifest.function(call).outputs where keys.contains(port.role) {
                guard let tensor = outputs[port.name], let width = tensor.shape.last else { continue }
                let values = tensor.floats
                for row in 0..<values.count / width {
                    let head: [AnyHashable] = [port.role, row / tensor.slots]
                    if heads[head] == nil { order.append(head) }
                    // The rows of an earlier block's padding go.
                    let kept = (heads[head] ?? []).prefix(session.ids.count + row % tensor.slots)
                    heads[head] = kept + [Array(values[(row * width)...].prefix(min(vectors, width)))]
                }
            }
        }
        try await session.start(ids, encoded, on: runner)
        let found = order.compactMap { heads[$0] }
        guard !found.isEmpty, found.allSatisfy({ $0.count == ids.count }), Set(found.joined().map(\.count)).count == 1
        else { throw CoreMillError.damagedBundle("The alignment results do not have a row for each token.") }
        return found
    }

    /// Standardises one head's attention over the tokens, and applies a median filter along the vectors.
    private func likeness(_ weights: [[Float]]) -> [[Float]] {
        var shares = weights.map { row in
            let total = max(row.reduce(0, +), 1e-30)
            return row.map { $0 / total }
        }
        let (count, vectors, half) = (Float(shares.count), shares[0].count, recipe.medianVectors / 2)
        for vector in 0..<vectors {
            let mean = shares.reduce(0) { $0 + $1[vector] } / count
            let spread = (shares.reduce(0) { $0 + ($1[vector] - mean) * ($1[vector] - mean) } / count).squareRoot()
            for token in shares.indices { shares[token][vector] = (shares[token][vector] - mean) / max(spread, 1e-30) }
        }
        guard vectors > half else { return shares }
        return shares.map { row in
            row.indices.map { ($0 - half...$0 + half).map { row[mirrored($0, within: vectors)] }.sorted()[half] }
        }
    }

    /// The first column of each row on the cheapest path from corner to corner, by steps right, down or both.
    private static func warp(_ costs: [[Double]]) -> [Int] {
        guard let columns = costs.first?.count else { return [] }
        // With a row and a column before the first.
        var totals = [[0] + [Double](repeating: .infinity, count: columns)]
        for (index, row) in costs.enumerated() {
            var line = [Double.infinity]
            for j in 0..<columns { line.append(row[j] + min(totals[index][j], totals[index][j + 1], line[j])) }
            totals.append(line)
        }
        var (starts, j) = ([Int](), columns - 1)
        for i in costs.indices.reversed() {
            while j > 0 && totals[i + 1][j] < min(totals[i][j], totals[i][j + 1]) { j -= 1 }
            starts.append(j)
            if j > 0 && totals[i][j] < totals[i][j + 1] { j -= 1 }
        }
        return starts.reversed()
    }

    /// Takes the pause before a segment or a sentence off its first word, on which the gapless path puts it.
    private func withoutPauses(_ words: [Transcript.Word], from earliest: Double) -> [Transcript.Word] {
        words.enumerated().map { index, word in
            var start = index == 0 && earliest < word.end ? max(word.start, earliest) : word.start
            if index == 0 || !words[index - 1].text.hasMatch(of: #"[\p{L}\p{N}]\z"#) {
                start = max(start, word.end - Self.longestWord)
            }
            return .init(
                start: (start * 1000).rounded() / 1000, end: (word.end * 1000).rounded() / 1000, text: word.text)
        }
    }
}

/// A word with its punctuation, and the indices of its tokens.
struct WordIDs {
    var text: String
    var stop: Int
    /// Those that are not punctuation.
    var spoken: Range<Int>
}

extension TextTokenizer {
    /// Groups Whisper's tokens into words. In Chinese and Japanese, a word is a token's characters.
    func words(in ids: [Int]) -> [WordIDs] {
        var (words, first) = ([WordIDs](), 0)
        for stop in ids.indices.map({ $0 + 1 }) {
            let text = text(of: ids[first..<stop])
            // A character may take several tokens.
            if text.unicodeScalars.last == "\u{fffd}" && stop < ids.count && stop - first < 4 { continue }
            let (before, opening) = (words.last?.text ?? "", text.unicodeScalars.first)
            let (isSpoken, isOpened) = (text.hasMatch(of: #"\w"#), !before.hasMatch(of: #"\w"#))
            let isApart =
                isSpoken && !isOpened && [opening, before.unicodeScalars.last].contains { $0?.isUnspaced == true }
            if let last = words.last, opening?.properties.isWhitespace != true, !isApart {
                let spoken = isSpoken ? (isOpened ? first : last.spoken.lowerBound)..<stop : last.spoken
                words[words.count - 1] = WordIDs(text: before + text, stop: stop, spoken: spoken)
            } else {
                words.append(WordIDs(text: text, stop: stop, spoken: first..<stop))
            }
            first = stop
        }
        return words.map { WordIDs(text: $0.text.trimmed, stop: $0.stop, spoken: $0.spoken) }.filter {
            !$0.text.isEmpty
        }
    }
}
