/// Qwen3-ASR's constants. The audio encoder's vectors replace `audioId` in the decoder's prompt.
struct Qwen3ASRRecipe: Recipe {
    /// The reply is `languageLabel`, a language's name, `marker`, and the transcript.
    struct Words: Decodable {
        let beforeAudio, afterAudio, languageLabel, marker, noLanguage: String
        let endTokens: [String]
        let languages: [String: String]
        @Count var maxSeconds: Int
    }

    static let pipeline = "qwen3_asr"
    static let kinds = ["prompted"]

    @Whole var audioId: Int
    @Count var melBands: Int
    @Count var chunkFrames: Int
    @Count var windowChunks: Int
    @Count var framesPerVector: Int
    let features: LogMel
    let prompt: Words

    func vectors(ofFrames frames: Int) -> Int {
        func within(_ frames: Int) -> Int { (frames + framesPerVector - 1) / framesPerVector }
        return frames / chunkFrames * within(chunkFrames) + within(frames % chunkFrames)
    }
}
