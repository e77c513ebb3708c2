// Whisper writes words over a silence, and may skip what lies between two.
extension ArraySlice<Float> {
    /// Finds the stretches of sound, counted from this slice's start.
    ///
    /// A frame is silent if it is near the quietest, and also far below the loudest. So a soft voice beside a loud one
    /// is sound, and so is steady noise.
    func sounds(by limits: WhisperRecipe.Silence) -> [SampleSpan] {
        let starts = Array(stride(from: 0, to: Swift.max(1, count - limits.frame / 2), by: limits.frame))
        let ends: [Int] = Array(starts.dropFirst()) + [count]
        let powers = zip(starts, ends).map { (start: Int, end: Int) -> Double in
            var energy = 0.0
            for sample in prefix(end).dropFirst(start) { energy += Double(sample) * Double(sample) }
            return energy / Double(end - start)
        }
        let quiet = Swift.min((powers.min() ?? 0) * limits.aboveQuietest, (powers.max() ?? 0) * limits.belowLoudest)
        var runs: [SampleSpan] = []
        for (start, power) in zip(starts, powers) where power > Swift.max(limits.floor, quiet) {
            if let last = runs.last, start - last.end <= limits.shortest {
                runs[runs.count - 1].end = start
            } else {
                runs.append(SampleSpan(start: start, end: start))
            }
        }
        return runs.map {
            SampleSpan(
                start: Swift.max(0, $0.start - limits.margin),
                end: Swift.min(count, $0.end + limits.frame + limits.margin))
        }
    }
}

/// A range of samples. One that the model wrote may end before it starts.
struct SampleSpan: Equatable {
    var start, end: Int

    private func overlap(_ other: SampleSpan) -> Int { max(0, min(end, other.end) - max(start, other.start)) }

    /// Returns the sounds that this span covers, and not those that it only strays into by under `slip`.
    private func own(_ sounds: [SampleSpan], slip: Int) -> [SampleSpan] {
        sounds.filter { overlap($0) >= min(slip, $0.end - $0.start) }
    }

    /// Trims the silence from both ends.
    func tightened(to sounds: [SampleSpan], slip: Int) -> SampleSpan {
        let touched = sounds.filter { overlap($0) > 0 }
        guard let most = touched.max(by: { overlap($0) < overlap($1) }) else { return self }
        let covered = own(touched, slip: slip)
        return SampleSpan(start: max(start, (covered.first ?? most).start), end: min(end, (covered.last ?? most).end))
    }

    /// Returns where to end a window instead, if a sound before `accounted` may have been skipped.
    ///
    /// The signs are a sound that no segment is about, and a segment that runs across a silence.
    static func saferEnd(for segments: [SampleSpan], among sounds: [SampleSpan], accounted: Int, slip: Int) -> Int? {
        let long = sounds.filter { $0.overlap(SampleSpan(start: 0, end: accounted)) > slip }
        let owned = segments.map { $0.own(long, slip: slip) }
        let doubtful = long.firstIndex { sound in
            !owned.joined().contains(sound) || owned.contains { $0.dropFirst().first == sound }
        }
        guard long.count > 1, let next = doubtful.map({ max($0, 1) }) else { return nil }
        return (long[next - 1].end + long[next].start) / 2
    }
}
