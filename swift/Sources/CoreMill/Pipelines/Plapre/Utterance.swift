import Foundation

struct SpeakerRecipe: Recipe {
    struct Words: Decodable {
        let template, codeToken, language, decimalWord: String
        let endTokens: [String]
        @Count var sampleRate: Int
    }

    static let kinds = ["codec_tokens"]

    @Count var width: Int
    let prompt: Words
}

/// One sentence, spoken.
public struct Utterance: Sendable {
    /// How a text is spoken. The defaults are those of Python's `stream_speech`.
    public struct Options: Sendable {
        /// Nil is the bundle's first.
        public var voice: Voice?
        /// Makes the tokens and the vocoder's noise repeatable, with the draws that Python makes.
        public var seed: UInt64?
        /// Says each sentence alone, as a long text needs.
        public var splitsSentences = true
        /// For each utterance.
        public var maxTokens = 500
        /// 0 takes the best token.
        public var temperature = 0.8
        /// Samples among this many tokens.
        public var topK: Int? = 50
        /// Samples among the best tokens that hold this much probability.
        public var topP = 0.95

        /// Takes the options that are used most. Set the others as properties.
        public init(voice: Voice? = nil, seed: UInt64? = nil) { (self.voice, self.seed) = (voice, seed) }
    }

    /// As it was prepared, with its numbers spelled out.
    public let text: String
    /// All that the model wrote.
    public let tokens: [Int]
    /// The codec's indices among those.
    public let codes: [Int]
    /// Any other than `endOfSequence` means that it was cut short.
    public let stopReason: Generation.StopReason
    /// One channel, from -1 to 1. They start with the pause after the utterance before.
    public let samples: [Float]
    /// In hertz.
    public let sampleRate: Int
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
                    try await say(text, options, on: generator.runner) { continuation.yield($0) }
                    continuation.finish()
                } catch {
                    continuation.finish(throwing: error)
                }
            }
            continuation.onTermination = { _ in task.cancel() }
        }
    }

    private func say(
        _ text: String, _ options: Utterance.Options, on runner: isolated Runner, emit: (Utterance) -> Void
    )
        async throws
    {
        let (recipe, tokenizer) = try (manifest.recipe(\.speaker, to: "speak"), generator.neededTokenizer())
        let (words, maker) = (recipe.prompt, try SoundMaker(manifest, sampleRate: recipe.prompt.sampleRate))
        let sampling = GenerationOptions(
            maxTokens: options.maxTokens, temperature: options.temperature, topK: options.topK, topP: options.topP,
            seed: options.seed)
        try sampling.check(vocabulary: manifest.vocabulary)
        // The first id only holds the voice's place.
        let prompts = try words.utterances(of: text, splitting: options.splitsSentences).map { text in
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

        var (sampler, hasBegun) = (Sampler(sampling, prompt: [], tokenless: generator.tokenless), false)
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
                    text: text, tokens: tokens, codes: said, stopReason: reason, samples: samples,
                    sampleRate: words.sampleRate))
        }
        if !hasBegun {
            throw CoreMillError.invalidInput("The model wrote no audio tokens. Try another seed, voice or text.")
        }
    }
}

extension SpeakerRecipe.Words {
    /// As the model saw text in training. It takes two hyphens as the end of a text.
    fileprivate func utterances(of text: String, splitting: Bool) throws -> [String] {
        let kept = text.precomposedStringWithCanonicalMapping.pieces(around: "-{2,}")[0].before
        var pieces = [kept.replacingMatches(of: #"\s+"#) { _ in " " }.trimmed]
        if splitting {
            pieces = pieces[0].pieces(around: #"(?<=\w\w[.!?])\s+"#).map {
                $0.before.replacingMatches(of: #"^(?:-\s+|[–—]\s*)"#) { _ in "" }
            }
        }
        pieces.removeAll(where: \.isEmpty)
        guard !pieces.isEmpty else { throw CoreMillError.invalidInput("The text is empty. Give something to say.") }
        return pieces.map { $0.replacingMatches(of: "[0-9]+(?:[.,][0-9]+)?") { spelled($0[0]) } }
    }

    /// By the system's rules for the language. One with more digits than a `Double` holds is read digit by digit.
    private func spelled(_ number: String) -> String {
        let formatter = NumberFormatter()
        (formatter.locale, formatter.numberStyle) = (Locale(identifier: language), .spellOut)
        let parts = number.count > 15 ? number.map(String.init) : [number.replacingOccurrences(of: ",", with: ".")]
        return parts.map { Double($0).flatMap { formatter.string(from: NSNumber(value: $0)) } ?? decimalWord }
            .joined(separator: " ").replacingMatches(of: "\u{ad}") { _ in "" }  // its soft hyphens
    }
}
