/// The constants of the audio encoder of Qwen3-ASR and of its aligner. Its vectors replace `audioId` in a prompt.
struct AudioEncoder: Decodable, Sendable {
    @Whole var audioId: Int
    @Count var melBands: Int
    @Count var chunkFrames: Int
    @Count var windowChunks: Int
    @Count var framesPerVector: Int
    let features: LogMel

    private func vectors(ofFrames frames: Int) -> Int {
        func within(_ frames: Int) -> Int { (frames + framesPerVector - 1) / framesPerVector }
        return frames / chunkFrames * within(chunkFrames) + within(frames % chunkFrames)
    }

    func vectors(ofSamples count: Int) -> Int { vectors(ofFrames: features.frameCount(ofSamples: count)) }

    /// Encodes samples, and returns a prompt that has their vectors between two runs of ids.
    func prompt(
        _ before: [Int], _ samples: [Float], _ after: [Int], on runner: isolated Runner, listener: Plan.Listener? = nil
    ) throws -> EncodedPrompt {
        let bands = features.features(of: samples[...], bands: melBands)
        let (frames, width) = (bands[0].count, windowChunks * chunkFrames)
        var values: [Float] = []
        for start in stride(from: 0, to: frames, by: width) {
            let chunks = stride(from: start, to: start + width, by: chunkFrames).flatMap { first in
                bands.flatMap { $0.window(from: first, count: chunkFrames) }
            }
            let real = vectors(ofFrames: min(width, frames - start))
            let mask = (0..<vectors(ofFrames: width)).map { $0 < real ? 0 : Feeder.hidden }
            values += try runner.run("audio", given: ["features": chunks, "mask": mask], listener: listener)
                .floats("vectors", rows: real)
        }
        let slots = before.count..<before.count + vectors(ofFrames: frames)
        var prompt = EncodedPrompt(ids: before + slots.map { _ in audioId } + after, reply: .text)
        try prompt.conditioning.place(values, at: slots, from: "audio package")
        return prompt
    }
}

/// Qwen3-ASR's constants.
struct Qwen3ASRRecipe: Recipe {
    /// The reply is `languageLabel`, a language's name, `marker`, and the transcript.
    struct Words: Decodable {
        let beforeAudio, afterAudio, languageLabel, marker, noLanguage: String
        let endTokens: [String]
        let languages: [String: String]
        @Count var maxSeconds: Int
    }

    private struct Own: Decodable {
        let prompt: Words
        let speech: SpeechRules?
    }

    static let pipeline = "qwen3_asr"
    static let kinds = ["prompted"]

    let encoder: AudioEncoder
    let prompt: Words
    let speech: SpeechRules

    init(from decoder: any Decoder) throws {
        encoder = try AudioEncoder(from: decoder)
        let own = try Own(from: decoder)
        (prompt, speech) = (own.prompt, try (own.speech ?? SpeechRules()).checked())
    }
}
