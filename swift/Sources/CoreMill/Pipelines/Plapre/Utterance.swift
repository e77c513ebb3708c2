/// One sentence, spoken.
public struct Utterance: Sendable, Codable {
    /// How a text is spoken. The defaults are those of Python's `stream_speech`.
    public struct Options: Sendable, Codable {
        /// The voice to speak in. Nil is the bundle's first.
        public var voice: Voice?
        /// Makes the tokens and the vocoder's noise repeatable.
        public var seed: UInt64?
        /// Says each sentence alone, as a long text needs.
        public var splitsSentences = true
        /// The most tokens for each utterance. 25 make a second.
        public var maxTokens = 500
        /// The sampling temperature. 0 decodes greedily.
        public var temperature = 0.8
        /// Samples among this many tokens.
        public var topK: Int? = 50
        /// Samples among the best tokens that hold this much probability.
        public var topP = 0.95

        /// Creates options from those that are used most. Set the others as properties.
        public init(voice: Voice? = nil, seed: UInt64? = nil) { (self.voice, self.seed) = (voice, seed) }
    }

    /// The text as it was prepared, with its numbers spelled out.
    public let text: String
    /// The ids that the model wrote.
    public let tokens: [Int]
    /// The audio codec's indices among `tokens`.
    public let codes: [Int]
    /// The number of tokens in the prompt.
    public let promptTokens: Int
    /// Why generation ended. Any other than `endOfSequence` means that the utterance was cut short.
    public let stopReason: Generation.StopReason
    /// The sound: one channel, from -1 to 1. It starts with the pause after the utterance before.
    public let samples: [Float]
    /// The sample rate in hertz.
    public let sampleRate: Int

    /// Creates an utterance, as for a preview or a test.
    public init(
        text: String, tokens: [Int] = [], codes: [Int] = [], promptTokens: Int = 0,
        stopReason: Generation.StopReason = .endOfSequence, samples: [Float], sampleRate: Int
    ) {
        self.text = text
        self.tokens = tokens
        self.codes = codes
        self.promptTokens = promptTokens
        self.stopReason = stopReason
        self.samples = samples
        self.sampleRate = sampleRate
    }
}

extension ModelBundle {
    /// Says a text, a sentence at a time. The rest is made while you play what has come.
    ///
    /// The work stops before its next step when the task that reads the stream is cancelled.
    public func speak(_ text: String, options: Utterance.Options = .init()) -> AsyncThrowingStream<Utterance, any Error>
    {
        AsyncThrowingStream { continuation in
            let task = Task {
                do {
                    try await say(text, options, on: runner) { continuation.yield($0) }
                    continuation.finish()
                } catch {
                    continuation.finish(throwing: error)
                }
            }
            continuation.onTermination = { _ in task.cancel() }
        }
    }

    /// Returns the rate in hertz at which the bundle speaks, and at which it takes a voice's recording.
    public func speechSampleRate() throws -> Int {
        try manifest.recipe(PlapreRecipe.self, to: "speak").prompt.sampleRate
    }

    private func say(
        _ text: String, _ options: Utterance.Options, on runner: isolated Runner, emit: (Utterance) -> Void
    )
        async throws
    {
        let (recipe, tokenizer) = try (manifest.recipe(PlapreRecipe.self, to: "speak"), neededTokenizer())
        let (words, maker) = (recipe.prompt, try SoundMaker(recipe, of: manifest))
        let sampling = GenerationOptions(
            maxTokens: options.maxTokens, temperature: options.temperature, topK: options.topK, topP: options.topP,
            seed: options.seed)
        try sampling.check(vocabulary: manifest.vocabulary)
        // The first id only holds the voice's place.
        let prompts = try DanishText(words).utterances(of: text, splitting: options.splitsSentences).map { text in
            let ids = try [0] + tokenizer.encode(template: words.template, ["text": text])
            guard ids.count < contextLength else {
                throw CoreMillError.contextFull(needed: ids.count + 1, context: contextLength)
            }
            return (text: text, ids: ids)
        }

        let voice = try vector(of: options.voice, recipe)
        var conditioning = Conditioning()
        if manifest.plans["speaker"] == nil {  // the decoder projects it itself
            conditioning.given["speaker"] = try Tensor(voice)
        } else {
            let row = try runner.run("speaker", given: ["speaker": voice]).floats("vectors")
            try conditioning.place(row, at: [0], from: "speaker package")
        }
        var (codes, ends) = ([Int: Int](), words.endTokens.map(tokenizer.id))
        while let id = tokenizer.id(of: words.codeToken.filled(["code": "\(codes.count)"])), codes[id] == nil {
            codes[id] = codes.count
        }
        if ends.first ?? nil == nil { ends += manifest.text.endIDs ?? [] }  // the usual one goes by another name

        var (sampler, hasBegun) = (Sampler(sampling, prompt: [], tokenless: tokenless), false)
        for (text, ids) in prompts {
            var (session, tokens) = (Session(), [Int]())
            try await session.start(ids, conditioning, on: runner)
            let reason = try await session.generate(maxTokens: options.maxTokens, on: runner) { scores in
                let id = try sampler.choose(from: &scores)
                tokens.append(id)
                return (id, ends.contains(id) ? .endOfSequence : nil)
            }
            let said = tokens.compactMap { codes[$0] }
            let pause = [Float](repeating: 0, count: hasBegun ? words.sampleRate / 10 : 0)
            let samples = try said.isEmpty ? [] : pause + maker.samples(of: said, voice, seed: options.seed, on: runner)
            hasBegun = hasBegun || !said.isEmpty
            emit(
                Utterance(
                    text: text, tokens: tokens, codes: said, promptTokens: ids.count, stopReason: reason,
                    samples: samples,
                    sampleRate: words.sampleRate))
        }
        if !hasBegun {
            throw CoreMillError.invalidInput("The model wrote no audio tokens. Try another seed, voice or text.")
        }
    }
}
