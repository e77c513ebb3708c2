/// Converts a count of samples at ``Transcript/sampleRate`` to seconds.
func seconds(_ samples: Int) -> Double { Double(samples) / Double(Transcript.sampleRate) }

/// Converts seconds to a count of samples at ``Transcript/sampleRate``.
func sampleCount(_ seconds: Double) -> Int { Int((seconds * Double(Transcript.sampleRate)).rounded()) }

extension [Float] {
    /// Refuses no samples, and any that is not finite.
    func checkAsSound() throws {
        guard !isEmpty else { throw CoreMillError.invalidInput("The audio has no samples.") }
        guard areAllBelow(.infinity, inMagnitude: true) else {
            throw CoreMillError.invalidInput("The audio holds NaN or infinity. Give samples from -1 to 1.")
        }
    }

    /// Checks and scales samples, and brings them to ``Transcript/sampleRate``.
    func asSpeech(from rate: Int) throws -> [Float] {
        var resampler = try Resampler(from: rate)
        let samples = resampler.resample(try scaledAsSound(), isLast: true)
        return samples.isEmpty ? [0] : samples
    }

    /// Checks samples, and scales them by their peak if that passes 1, as it does on the 16-bit scale.
    func scaledAsSound() throws -> [Float] {
        try checkAsSound()
        guard !areAllBelow(Float(1).nextUp, inMagnitude: true) else { return self }
        let peak = reduce(1) { Swift.max($0, abs($1)) }
        return map { $0 / peak }
    }
}

// Cutting a recording at its pauses.
extension ArraySlice<Float> {
    private static let tenth = Transcript.sampleRate / 10

    /// Returns the samples up to the middle of the quietest tenth of a second in the last seconds of the first `count` samples.
    func prefix(toPauseWithin count: Int) -> ArraySlice<Float> {
        let searched = prefix(count).suffix(Swift.min(50 * Self.tenth, count - count / 2))
        let totals = searched.reduce(into: [Double]()) { $0.append(($0.last ?? 0) + Double($1) * Double($1)) }
        let energies = zip(totals.dropFirst(Self.tenth), totals).map(-)
        guard let least = energies.min(), let last = energies.lastIndex(of: least) else { return prefix(count) }
        return self[..<(searched.startIndex + last + 1 + Self.tenth / 2)]
    }

    /// Returns the first piece of a recording that is cut at pauses. It leaves at least half a second, or nothing.
    func piece(ofAtMost longest: Int) -> ArraySlice<Float> {
        count <= longest ? self : prefix(toPauseWithin: Swift.min(longest, count - 5 * Self.tenth))
    }
}
