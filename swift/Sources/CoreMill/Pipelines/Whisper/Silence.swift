/// Samples at 16 kHz. A model writes words over a silence, and may skip what lies between two.
extension ArraySlice<Float> {
    private static let tenth = Transcript.sampleRate / 10

    /// Up to the middle of the quietest tenth of a second in the last seconds of the first `count` samples.
    func prefix(toPauseWithin count: Int) -> ArraySlice<Float> {
        let searched = prefix(count).suffix(Swift.min(50 * Self.tenth, count - count / 2))
        let totals = searched.reduce(into: [Double]()) { $0.append(($0.last ?? 0) + Double($1) * Double($1)) }
        let energies = zip(totals.dropFirst(Self.tenth), totals).map(-)
        guard let least = energies.min(), let last = energies.lastIndex(of: least) else { return prefix(count) }
        return self[..<(searched.startIndex + last + 1 + Self.tenth / 2)]
    }

    /// The first piece of a recording that is cut at pauses. It leaves at least half a second, or nothing.
    func piece(ofAtMost longest: Int) -> ArraySlice<Float> {
        count <= longest ? self : prefix(toPauseWithin: Swift.min(longest, count - 5 * Self.tenth))
    }

    /// Counted from this slice's start. A frame is silent if it is within 6 dB of the quietest, and also 30 dB below
    /// the loudest. So a soft voice beside a loud one is sound, and so is steady noise.
    var sounds: [Span] {
        let starts = Array(stride(from: 0, to: Swift.max(1, count - Self.tenth / 2), by: Self.tenth))
        let powers = zip(starts, starts.dropFirst() + [count]).map { start, end in
            prefix(end).dropFirst(start).reduce(0) { $0 + Double($1) * Double($1) } / Double(end - start)
        }
        let limit = Swift.max(3e-5 * 3e-5, Swift.min((powers.min() ?? 0) * 4, (powers.max() ?? 0) * 1e-3))
        var runs: [Span] = []
        for (start, power) in zip(starts, powers) where power > limit {
            if let last = runs.last, start - last.end <= 8 * Self.tenth {
                runs[runs.count - 1].end = start
            } else {
                runs.append(Span(start: start, end: start))
            }
        }
        return runs.map {
            Span(start: Swift.max(0, $0.start - 2 * Self.tenth), end: Swift.min(count, $0.end + 3 * Self.tenth))
        }
    }
}

/// Of samples. One that a model wrote may end before it starts.
struct Span: Equatable {
    /// How far a model's times may stray.
    private static let slip = Transcript.sampleRate * 3 / 2

    var start, end: Int

    private func overlap(_ other: Span) -> Int { max(0, min(end, other.end) - max(start, other.start)) }

    /// Not those that it only strays into.
    private func own(_ sounds: [Span]) -> [Span] { sounds.filter { overlap($0) >= min(Self.slip, $0.end - $0.start) } }

    /// Without the silence at its ends.
    func tightened(to sounds: [Span]) -> Span {
        let touched = sounds.filter { overlap($0) > 0 }
        guard let most = touched.max(by: { overlap($0) < overlap($1) }) else { return self }
        return Span(
            start: max(start, (own(touched).first ?? most).start), end: min(end, (own(touched).last ?? most).end))
    }

    /// Where to end a window instead, if a sound before `accounted` may have been skipped.
    ///
    /// The signs are a sound that no segment is about, and a segment that runs across a silence.
    static func saferEnd(for segments: [Span], among sounds: [Span], accounted: Int) -> Int? {
        let long = sounds.filter { $0.overlap(Span(start: 0, end: accounted)) > slip }
        let owned = segments.map { $0.own(long) }
        let doubtful = long.firstIndex { sound in
            !owned.joined().contains(sound) || owned.contains { $0.dropFirst().first == sound }
        }
        guard long.count > 1, let next = doubtful.map({ max($0, 1) }) else { return nil }
        return (long[next - 1].end + long[next].start) / 2
    }
}
