/// Where a sequence keeps snapshots of the state that cannot be rewound: a recurrent state, or a ring that has wrapped.
///
/// Python has the same rule, and both are tested against `tests/vectors/snapshots.json`.
struct SnapshotRule {
    /// Whether the model has rings. Their snapshots are larger, so fewer are kept.
    let hasRings: Bool
    /// The ids that end a turn.
    let endIDs: Set<Int>
    /// The tokens in a prefill block.
    let block: Int
    /// Whether that block can only open a sequence.
    let isWholePrompt: Bool

    /// Returns the lengths at which snapshots are kept once `prompt` has been fed, in order.
    ///
    /// First come the likely forks: after the first turn, after the last, where this prompt left the one before, and
    /// before the last token. Each spare place goes to the earlier snapshot or end of a block that is farthest from any.
    /// - Parameters:
    ///   - prompt: The whole prompt.
    ///   - shared: The length of the prefix that it shares with the sequence before.
    ///   - cached: The length from which it is fed.
    ///   - held: The snapshots that there are, up to that length.
    /// - Returns: Lengths that are in `held`, or at least `cached`.
    func positions(for prompt: [Int], shared: Int, cached: Int, held: [Int]) -> [Int] {
        let last = prompt.count - 1
        let opensWithBlock = isWholePrompt && cached == 0 && prompt.count >= block
        let earliest = opensWithBlock ? block : max(cached, 1)
        let turns = prompt.indices.filter { endIDs.contains(prompt[$0]) }.map { $0 + 1 }
        let forks: [Int?] = [turns.first, turns.last, shared, last]
        var chosen = Set(forks.compactMap { $0 }.filter { held.contains($0) || $0 >= earliest && $0 <= last })

        var spare = held
        let stops: [Int] = [cached] + chosen.filter { $0 > cached }.sorted()
        for (start, stop) in zip(stops, stops.dropFirst()) {
            spare += stride(from: start, to: stop, by: isWholePrompt ? 1 : block).filter { $0 >= earliest }
        }
        func distance(_ position: Int) -> Int { chosen.reduce(position) { min($0, abs(position - $1)) } }
        while chosen.count < (hasRings ? 4 : 8) {
            guard let best = spare.map({ (distance($0), $0) }).max(by: <), best.0 > 0 else { break }
            chosen.insert(best.1)
        }
        return chosen.sorted()
    }
}
