/// Whisper's constants. Its encoder takes one window, padded with silence, and its decoder cross-attends to the result.
struct WhisperRecipe: Recipe {
    struct Language: Decodable {
        let name: String
        let id: Int?
    }

    /// The ids below `end` are text. `firstTime` is 0 s, and each later id is one vector later.
    struct Tokens: Decodable {
        let start, end, previous, noSpeech, noTimes, firstTime: Int
        let transcribe, translate: Int?
    }

    struct Fallback: Decodable {
        let temperatures: [Double]
        let compressionRatio, meanLogprob, noSpeech, promptTemperature: Double
    }

    static let pipeline = "whisper"
    static let kinds = ["windowed"]

    @Count var melBands: Int
    @Count var windowFrames: Int
    @Count var framesPerVector: Int
    @Count var medianVectors: Int
    @Whole var latestFirstTime: Int
    let features: LogMel
    let tokens: Tokens
    let languages: [String: Language]
    let suppressed, suppressedFirst: [Int]
    let fallback: Fallback
    let speech: SpeechRules?
    /// The language that the model was tuned for.
    let language: String?
    /// Whether it translates by default.
    let translates: Bool?

    var windowSamples: Int { windowFrames * features.hop }
    var vectorSamples: Int { framesPerVector * features.hop }

    /// Returns the prompt, from the start token on.
    func opening(in language: String, translating: Bool, withTimes: Bool) -> [Int] {
        let task = translating ? tokens.translate : tokens.transcribe
        return [tokens.start, languages[language]?.id, task, withTimes ? nil : tokens.noTimes].compactMap(\.self)
    }

    func fits(vocabulary: Int) -> Bool {
        let marks = [tokens.end, tokens.noSpeech, tokens.noTimes, tokens.firstTime] + languages.values.compactMap(\.id)
        return (marks + suppressed + suppressedFirst).allSatisfy((0..<vocabulary).contains) && !languages.isEmpty
            && (1 << 12...1 << 24).contains(windowSamples) && fallback.temperatures.allSatisfy((0...100).contains)
    }
}
