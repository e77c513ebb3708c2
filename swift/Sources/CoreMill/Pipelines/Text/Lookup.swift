/// Prompt lookup: proposes that a reply goes on as an earlier part of the text did.
///
/// It aligns the end of the sequence with each earlier place, as Smith-Waterman does, so it follows a text through
/// edits. Python has the same rule, with the reasons for its constants, and both are tested against
/// `tests/vectors/lookup.json`.
struct Lookup {
    private static let (mostScore, mostSkipped, swapScore) = (Int8(4), 3, Int8(2))
    private static let (firstOdds, firstOddsWeight) = ([0.25, 0.2, 0.4, 0.6, 0.9], 4.0)
    private static let prices: [(count: Int, price: Double)] = [(1, 0.05), (3, 0.15), (7, 0.5), (.max, 1)]

    private var ids: [Int] = []
    /// The score of the alignment that would go on with each token.
    private var scores: [Int8] = [0]
    /// The best place, if its score is above 0.
    private var source = 0
    /// The kind of the next guess, as an index of `firstOdds`.
    private var kind = 0
    private var hits = [Double](repeating: 0, count: firstOdds.count)
    private var guesses = [Double](repeating: 0, count: firstOdds.count)
    private var swaps: [Int: Int] = [:]
    /// The place of a sure guess that was wrong, one token ago.
    private var missed: Int?

    /// Takes the tokens that `all` has after those of the last call. At first only its last few are aligned.
    mutating func follow(_ all: [Int]) {
        let known = ids.isEmpty ? max(0, all.count - Int(Self.mostScore)) : ids.count
        ids += all[ids.count...]
        scores += repeatElement(0, count: ids.count + 1 - scores.count)
        for index in known..<ids.count {
            judge(index)
            align(index)
        }
    }

    private func guess(_ id: Int) -> Int { swaps[id] ?? id }

    /// Counts whether the guess at the token `index` was right, and learns a swap such as a renamed variable.
    private mutating func judge(_ index: Int) {
        let before = missed.take()
        guard scores[source] > 0 else { return }
        let (token, expected) = (ids[index], ids[source])
        guesses[kind] += 1
        if guess(expected) == token { hits[kind] += 1 }
        if expected == token && before == source - 1 {
            swaps[ids[source - 1]] = ids[index - 1]
        } else if expected != token && scores[source] >= Self.swapScore {
            missed = source
        }
    }

    private mutating func align(_ index: Int) {
        let token = ids[index]
        let replaced = swaps.filter { $0.value == token }.map(\.key)
        let (mostScore, mostSkipped) = (Self.mostScore, Self.mostSkipped)
        var best = (place: index, score: Int8(0), matches: false)
        ids.withUnsafeBufferPointer { ids in
            scores.withUnsafeMutableBufferPointer { scores in
                // Backwards, so that each place still sees the old scores before it, and the latest of equals wins.
                for place in (0..<index).reversed() {
                    let matches = ids[place] == token || replaced.contains(ids[place])
                    var score = max(scores[place], scores[place + 1], 1) - 1
                    if matches {
                        let skipping = scores[max(0, place - mostSkipped)..<place].max() ?? 0
                        score = min(max(scores[place], skipping - 1) + 1, mostScore)
                    }
                    scores[place + 1] = score
                    if score > best.score { best = (place + 1, score, matches) }
                }
            }
        }
        (source, kind) = (best.place, best.matches ? Int(best.score) : 0)
    }

    /// Returns the chance that a guess is right, once the `ahead` guesses before it were.
    func odds(ahead: Int = 0) -> Double {
        guard scores[source] > 0 else { return 0 }
        let kind = ahead > 0 ? min(Int(scores[source]) + ahead, Int(Self.mostScore)) : kind
        return (hits[kind] + Self.firstOdds[kind] * Self.firstOddsWeight) / (guesses[kind] + Self.firstOddsWeight)
    }

    /// Returns as many of the next tokens as are worth their rows, by the counts so far.
    func propose(most: Int) -> [Int] {
        var (saved, chance) = ([0.0], 1.0)
        for ahead in 0..<most {
            chance *= odds(ahead: ahead)
            saved.append(saved[ahead] + chance)
        }
        var best = (count: 0, gain: 0.0)
        for (count, price) in Self.prices where saved[min(count, most)] - price > best.gain {
            best = (min(count, most), saved[min(count, most)] - price)
        }
        // Past the end, the text repeats itself.
        return (0..<best.count).map { guess(ids[source + $0 % (ids.count - source)]) }
    }
}
