/// The likeliest language of some speech. It is nil if the model named none.
struct LanguageGuess {
    let language: String?
    let probability: Double

    /// Returns the language, unless the speech was too short or the model too doubtful.
    func trusted(for seconds: Double) -> String? {
        seconds >= 1 && probability >= 0.95 || seconds >= 2 && probability >= 0.8 ? language : nil
    }
}

/// Follows the language through a recording. A short or doubtful stretch gets its neighbour's.
final class LanguageTracker {
    typealias Run = (language: String?, stretches: [Stretch])

    /// The last that was trusted.
    private var language: String?
    /// Where the last stretch's speech ended.
    private var offset = 0

    /// Returns the language of speech that has no neighbour after it, or nil if the model named none.
    func choose(_ guess: LanguageGuess, for seconds: Double) -> String? {
        guess.language.map { guess.trusted(for: seconds) ?? language ?? $0 }
    }

    /// Records that the next stretch was transcribed in `spoken`.
    func note(_ stretch: Stretch, in spoken: String?) {
        (language, offset) = (stretch.duration >= 1 ? spoken : language, stretch.offset)
    }

    /// Divides the next stretches into runs of one language each.
    ///
    /// `guess` takes an index, or nil for all of them together, which is asked if none is trusted alone.
    func runs(
        of stretches: [Stretch], on runner: isolated Runner, guess: (Int?) async throws -> LanguageGuess
    ) async throws -> [Run] {
        let pauses = zip(stretches, [offset] + stretches.map(\.offset)).map { $0.onset - $1 }
        offset = stretches[stretches.count - 1].offset
        var trusted: [(index: Int, language: String)] = []
        for (index, stretch) in stretches.enumerated() where stretches.count > 1 && stretch.duration >= 1 {
            if let found = try await guess(index).trusted(for: stretch.duration) { trusted.append((index, found)) }
        }
        guard !trusted.isEmpty else {
            let (whole, duration) = (try await guess(nil), stretches.reduce(0) { $0 + $1.duration })
            language = whole.trusted(for: duration) ?? language
            return [(choose(whole, for: duration), stretches)]
        }
        var (runs, first, before) = ([Run](), 0, -1)
        for (index, following) in trusted {
            if let language, language != following {  // it changes at the longest pause between the two
                let change = (before + 1...index).max { pauses[$0] < pauses[$1] } ?? index
                if change > first { runs.append((language, Array(stretches[first..<change]))) }
                first = change
            }
            (language, before) = (following, index)
        }
        return runs + [(language, Array(stretches[first...]))]
    }
}
