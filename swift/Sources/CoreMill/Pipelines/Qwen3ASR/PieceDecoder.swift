import Foundation

/// Decodes pieces of one recording with Qwen3-ASR.
struct PieceDecoder {
    /// What the model wrote for a piece, from the first of any tokens that it was given to start with.
    struct Reply {
        let tokens: [Int]
        /// The tokens without the end token.
        let ids: [Int]
        let stopReason: Generation.StopReason
        let language: String?
        let text: String
        /// Those of the tokens that it chose.
        let logprobs: [Double]
    }

    /// The room that a segment leaves for its reply: for the language and the end, and for each second.
    private static let (headingTokens, tokensPerSecond) = (4, 8)

    let recipe: Qwen3ASRRecipe
    let tokenizer: any TextTokenizer
    /// The name of the language that was asked for.
    let language: String?
    /// The most samples that a piece may have.
    private(set) var longest = 0
    private let generator: Generator
    private let options: GenerationOptions
    private let before: [Int]
    private let session = Session()

    init(_ bundle: ModelBundle, _ asked: Transcript.Options) throws {
        let recipe = try bundle.manifest.recipe(Qwen3ASRRecipe.self, to: "hear audio")
        let (words, manifest) = (recipe.prompt, bundle.manifest)
        (self.recipe, generator, tokenizer) = (recipe, bundle.generator, try bundle.neededTokenizer())
        language = try asked.languageCode(among: words.languages).flatMap { words.languages[$0] }
        before = try tokenizer.encode(template: words.beforeAudio, ["context": asked.context ?? ""])
        var options = GenerationOptions(maxTokens: asked.maxTokens, temperature: asked.temperature, seed: 0)
        options.endIDs = Set((manifest.text.endIDs ?? []) + words.endTokens.compactMap(tokenizer.id))
        options.logprobs = 0
        self.options = options

        let perSecond = recipe.encoder.vectors(ofSamples: Transcript.sampleRate) + Self.tokensPerSecond
        let room = try manifest.context - before.count - after(language).count - Self.headingTokens
        guard room >= perSecond else {
            throw CoreMillError.contextFull(needed: manifest.context - room + perSecond, context: manifest.context)
        }
        longest = Transcript.sampleRate * min(room / perSecond, words.maxSeconds)
    }

    private func after(_ language: String?) throws -> [Int] {
        let words = recipe.prompt
        return try tokenizer.encode(words.afterAudio + (language.map { words.languageLabel + $0 + words.marker } ?? ""))
    }

    func prompt(for samples: [Float], in language: String?, on runner: isolated Runner, listener: Plan.Listener? = nil)
        throws -> EncodedPrompt
    {
        try recipe.encoder.prompt(before, samples, after(language), on: runner, listener: listener)
    }

    /// Decodes a piece. The reply starts with `opening`, and `most` lowers the limit on its new tokens.
    func reply(
        to samples: [Float], in language: String?, opening: [Int] = [], most: Int? = nil, on runner: isolated Runner
    )
        async throws -> Reply
    {
        var options = options
        options.maxTokens = [most, options.maxTokens].compactMap(\.self).min()
        return try await reply(to: samples, in: language, opening: opening, options, on: runner)
    }

    private func reply(
        to samples: [Float], in language: String?, opening: [Int], _ limits: GenerationOptions,
        on runner: isolated Runner
    ) async throws -> Reply {
        var prompt = try prompt(for: samples, in: language, on: runner)
        let opening = opening.prefix(max(0, runner.manifest.context - prompt.ids.count))
        prompt.ids += opening
        let new = try await generator.reply(to: prompt, options: limits, in: session, on: runner)
        try Task.checkCancellation()
        let tokens = Array(opening) + new.tokens
        let ids = tokens.filter { options.endIDs?.contains($0) == false }
        let (named, text) = read(ids)
        return Reply(
            tokens: tokens, ids: ids, stopReason: new.stopReason, language: language ?? named, text: text,
            logprobs: new.logprobs.map(\.logprob))
    }

    /// Returns the language that the model names, with the probability of its doing so.
    func guess(_ samples: [Float], on runner: isolated Runner) async throws -> LanguageGuess {
        var limits = options
        limits.maxTokens = 8
        if let marker = tokenizer.id(of: recipe.prompt.marker) { limits.endIDs?.insert(marker) }
        let reply = try await reply(to: samples, in: nil, opening: [], limits, on: runner)
        return LanguageGuess(language: reply.language, probability: exp(reply.logprobs.reduce(0, +)))
    }

    /// Returns a reply as a segment that runs over `length` samples from 0.
    func segment(of reply: Reply, length: Int) -> Transcript.Segment {
        // The model has no token for no speech, and writes no text instead.
        let confidence = Transcript.Confidence(
            temperature: options.temperature,
            meanLogprob: reply.logprobs.reduce(0, +) / Double(max(1, reply.logprobs.count)),
            compressionRatio: reply.text.compressionRatio, noSpeechProbability: reply.text.isEmpty ? 1 : 0)
        return Transcript.Segment(
            start: 0, end: seconds(length), text: reply.text, language: reply.language, tokens: reply.tokens,
            stopReason: reply.stopReason, confidence: confidence)
    }

    /// Parses a reply into the language, if it names one, and the transcript without the loops of a stuck model.
    private func read(_ ids: [Int]) -> (language: String?, text: String) {
        let words = recipe.prompt
        let (heading, text): (String, String)
        if let place = tokenizer.id(of: words.marker).flatMap(ids.firstIndex) {
            (heading, text) = (tokenizer.text(of: ids[..<place]), tokenizer.text(of: ids[(place + 1)...]))
        } else {
            let parts = tokenizer.text(of: ids).pieces(around: words.marker.asPattern).map(\.before)
            (heading, text) = (parts.dropLast().joined(separator: words.marker), parts.last ?? "")
        }
        let named = heading.pieces(around: #"(?i)^\s*\#(words.languageLabel.asPattern)([^\n]+)"#)[0].groups.last?
            .trimmed
        let once = [#"(.)\1{20,}"#, #"(.{1,20}?)\1{19,}"#].reduce(text) { $0.replacingMatches(of: $1) { $0[1] } }
        return (named?.lowercased() == words.noLanguage.lowercased() ? nil : named, once.trimmed)
    }
}
