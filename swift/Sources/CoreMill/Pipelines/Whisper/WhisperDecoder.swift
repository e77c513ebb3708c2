import Foundation

/// Decodes one window, with Whisper's timestamp rules and its fallback to higher temperatures.
final class WhisperDecoder {
    /// All that a window's reply follows from.
    struct Prompt {
        let encoded: Conditioning
        /// Text from before the window.
        let earlier: [Int]
        let language: String
        var hasTimes: Bool
        /// The window's own first words, which the reply goes on from.
        var settled: [Int] = []
    }

    struct Reply {
        /// Without the end token.
        let ids: [Int]
        let stopReason: Generation.StopReason
        let confidence: Transcript.Confidence
    }

    let recipe: WhisperRecipe
    let tokenizer: any TextTokenizer
    let options: Transcript.Options
    let session = Session()
    /// The seed is fixed, so that a recording gives the same text each time.
    private var random = SeededGenerator(seed: 0)

    init(recipe: WhisperRecipe, tokenizer: any TextTokenizer, options: Transcript.Options) {
        (self.recipe, self.tokenizer, self.options) = (recipe, tokenizer, options)
    }

    func text(of ids: [Int]) -> String { tokenizer.text(of: ids.filter { $0 < recipe.tokens.end }).trimmed }

    /// Feeds the earlier text and the start token.
    private func start(_ encoded: Conditioning, after earlier: [Int], on runner: isolated Runner) async throws {
        let prompt = (earlier.isEmpty ? [] : [recipe.tokens.previous] + earlier) + [recipe.tokens.start]
        try await session.start(prompt, encoded, on: runner)
        guard session.logits.areAllBelow(.infinity, inMagnitude: true) else { throw CoreMillError.notFinite }
    }

    /// Returns the code of the most likely language, with its share among the languages.
    func guess(_ encoded: Conditioning, on runner: isolated Runner) async throws -> LanguageGuess {
        try await start(encoded, after: [], on: runner)
        let scores = recipe.languages.mapValues { session.logits[$0.id ?? 0] }
        let best = scores.max { $0.value < $1.value }
        let share = exp(Double(best?.value ?? 0) - scores.values.sorted()[...].logSumExp)
        return LanguageGuess(language: best?.key, probability: share)
    }

    /// Decodes a window, or returns nil if nobody speaks. If every temperature fails, it takes the best of the replies.
    func decode(_ prompt: Prompt, on runner: isolated Runner) async throws -> Reply? {
        let limits = recipe.fallback
        func rank(_ reply: Reply) -> (Int, Double) {
            (reply.confidence.compressionRatio <= limits.compressionRatio ? 1 : 0, reply.confidence.meanLogprob)
        }

        var failed: [Reply] = []
        let higher = limits.temperatures.filter { $0 > options.temperature && options.fallsBack }
        for temperature in [options.temperature] + higher {
            let reply = try await attempt(prompt, at: temperature, on: runner)
            let isUnsure = reply.confidence.meanLogprob < limits.meanLogprob
            if isUnsure && reply.confidence.noSpeechProbability > limits.noSpeech { return nil }
            if !isUnsure && rank(reply).0 == 1 { return reply }
            failed.append(reply)
        }
        return failed.max { rank($0) < rank($1) }
    }

    /// Decodes a window once. `most` lowers the limit on its tokens.
    func attempt(_ prompt: Prompt, at temperature: Double, most: Int = .max, on runner: isolated Runner) async throws
        -> Reply
    {
        try await start(prompt.encoded, after: prompt.earlier, on: runner)
        let noSpeech = exp(Double(session.logits[recipe.tokens.noSpeech]) - session.logits[...].logSumExp)
        let opening = recipe.opening(
            in: prompt.language, translating: options.translates == true, withTimes: prompt.hasTimes)
        for id in opening.dropFirst() { try session.decode(id, on: runner) }
        if let last = prompt.settled.last {
            try await session.prefill(prompt.settled.dropLast(), on: runner)
            try session.decode(last, on: runner)
        }

        var sampling = GenerationOptions(temperature: temperature)
        sampling.logitProcessors = [
            { [recipe] in recipe.ban(in: &$0, after: $1, withTimes: prompt.hasTimes, opensText: prompt.settled.isEmpty)
            }
        ]
        var (sampler, ids, total) = (Sampler(sampling, prompt: [], tokenless: []), [Int](), 0.0)
        sampler.random = random
        // Whisper writes up to 224 tokens for a window. A shorter context keeps half for the prompt.
        let context = runner.manifest.context
        let (end, limit) = (recipe.tokens.end, options.maxTokens ?? (context >= 224 ? 224 : context / 2))
        let reason = try await session.generate(maxTokens: min(limit, most), on: runner) { scores in
            let id = try sampler.choose(from: &scores)
            total += Double(scores[id]) - scores[...].logSumExp  // among those that were allowed
            if id != end { ids.append(id) }
            return (id, id == end ? .endOfSequence : nil)
        }
        random = sampler.random
        let confidence = Transcript.Confidence(
            temperature: temperature, meanLogprob: total / Double(ids.count + 1),
            compressionRatio: text(of: ids).compressionRatio, noSpeechProbability: noSpeech)
        return Reply(ids: ids, stopReason: reason, confidence: confidence)
    }
}

extension WhisperRecipe {
    /// Applies the timestamp rules: they come in pairs, never go back, and win if together they beat any text token.
    fileprivate func ban(in scores: inout [Float], after ids: [Int], withTimes: Bool, opensText: Bool) {
        func ban(_ banned: some Sequence<Int>) { for id in banned { scores[id] = -.infinity } }

        ban(suppressed + (ids.isEmpty && opensText ? suppressedFirst : []))
        guard withTimes else { return }
        let (others, times) = (0..<tokens.firstTime, tokens.firstTime..<scores.count)
        ban([tokens.noTimes])
        guard let latest = ids.last(where: times.contains) else {
            ban(others)
            return ban(times.dropFirst(latestFirstTime + 1))
        }
        let endsText = ids.suffix(2).map(times.contains) == [false, true]
        if endsText { ban(0..<tokens.end) } else if ids.last == latest { ban(times) }
        ban(times.lowerBound..<latest + (endsText ? 0 : 1))  // so no segment is empty
        if scores[times].logSumExp > Double(scores[others].max() ?? -.infinity) { ban(others) }
    }
}
