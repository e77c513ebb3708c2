/// Transcribes with Qwen3-ASR. It writes no timestamps, so a segment runs from cut to cut.
struct Qwen3ASRTranscriber: Transcriber {
    /// The room that a segment leaves for its reply: for the language and the end, and for each second.
    private static let (headingTokens, tokensPerSecond) = (4, 8)
    private static let shortestHalved = 10 * Transcript.sampleRate

    private let recipe: Qwen3ASRRecipe
    private let generator: Generator
    private let tokenizer: any TextTokenizer
    private let options: GenerationOptions
    private let language: String?
    private let before, after: [Int]
    private let longest: Int

    init(_ bundle: ModelBundle, _ asked: Transcript.Options) throws {
        let recipe = try bundle.manifest.recipe(Qwen3ASRRecipe.self, to: "hear audio")
        guard asked.translates != true, !asked.timesWords else {
            throw CoreMillError.invalidInput("This model can neither translate nor time its words.")
        }
        let (words, manifest) = (recipe.prompt, bundle.manifest)
        (self.recipe, self.generator, tokenizer) = (recipe, bundle.generator, try bundle.neededTokenizer())
        language = try asked.languageCode(among: words.languages).flatMap { words.languages[$0] }
        before = try tokenizer.encode(template: words.beforeAudio, ["context": asked.context ?? ""])
        after = try tokenizer.encode(
            words.afterAudio + (language.map { words.languageLabel + $0 + words.marker } ?? ""))
        var options = GenerationOptions(maxTokens: asked.maxTokens, temperature: asked.temperature, seed: 0)
        options.endIDs = Set((manifest.text.endIDs ?? []) + words.endTokens.compactMap(tokenizer.id))
        options.logprobs = 0
        self.options = options

        let (fixed, frames) = (before.count + after.count, recipe.features.frameCount(ofSamples: Transcript.sampleRate))
        let perSecond = recipe.vectors(ofFrames: frames) + Self.tokensPerSecond
        let room = manifest.context - fixed - Self.headingTokens
        guard room >= perSecond else {
            throw CoreMillError.contextFull(needed: manifest.context - room + perSecond, context: manifest.context)
        }
        longest = Transcript.sampleRate * min(room / perSecond, words.maxSeconds)
    }

    func prompt(for samples: [Float], on runner: isolated Runner, listener: Plan.Listener?) throws -> EncodedPrompt {
        let features = recipe.features.features(of: samples[...], bands: recipe.melBands)
        let (frames, width) = (features[0].count, recipe.windowChunks * recipe.chunkFrames)
        var vectors: [Float] = []
        for start in stride(from: 0, to: frames, by: width) {
            let chunks = stride(from: start, to: start + width, by: recipe.chunkFrames).flatMap { first in
                features.flatMap { $0.window(from: first, count: recipe.chunkFrames) }
            }
            let real = recipe.vectors(ofFrames: min(width, frames - start))
            let mask = (0..<recipe.vectors(ofFrames: width)).map { $0 < real ? 0 : Feeder.hidden }
            vectors += try runner.run("audio", given: ["features": chunks, "mask": mask], listener: listener)
                .floats("vectors", rows: real)
        }
        let slots = before.count..<before.count + recipe.vectors(ofFrames: frames)
        var prompt = EncodedPrompt(ids: before + slots.map { _ in recipe.audioId } + after, reply: .text)
        try prompt.conditioning.place(vectors, at: slots, from: "audio package")
        return prompt
    }

    func transcribe(_ samples: [Float], on runner: isolated Runner, found: (Transcript.Segment) -> Void) async throws {
        var (rest, session) = (samples[...], Session())
        while !rest.isEmpty {
            let piece = rest.piece(ofAtMost: longest)
            try await transcribe(piece, in: session, on: runner, found: found)
            rest = rest[piece.endIndex...]
        }
    }

    /// Transcribes a piece, in halves if its text has no room in the context, as that of fast speech may not.
    private func transcribe(
        _ piece: ArraySlice<Float>, in session: Session, on runner: isolated Runner, found: (Transcript.Segment) -> Void
    ) async throws {
        let prompt = try prompt(for: Array(piece), on: runner, listener: nil)
        let reply = try await generator.reply(to: prompt, options: options, in: session, on: runner)
        try Task.checkCancellation()
        if reply.stopReason == .context, piece.count >= Self.shortestHalved {
            let first = piece.prefix(toPauseWithin: piece.count * 2 / 3)
            try await transcribe(first, in: session, on: runner, found: found)
            return try await transcribe(piece[first.endIndex...], in: session, on: runner, found: found)
        }
        let (named, text) = read(reply.tokens.filter { options.endIDs?.contains($0) == false })
        let total: Double = reply.logprobs.reduce(0) { $0 + $1.logprob }
        // The model has no token for no speech, and writes no text instead.
        let confidence = Transcript.Confidence(
            temperature: options.temperature, meanLogprob: total / Double(max(1, reply.logprobs.count)),
            compressionRatio: text.compressionRatio, noSpeechProbability: text.isEmpty ? 1 : 0)
        found(
            Transcript.Segment(
                start: seconds(piece.startIndex), end: seconds(piece.endIndex), text: text,
                language: language ?? named, tokens: reply.tokens, stopReason: reply.stopReason, confidence: confidence)
        )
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
