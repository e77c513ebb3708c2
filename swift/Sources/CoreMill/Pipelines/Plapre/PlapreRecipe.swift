/// Plapre's constants. A speaker vector of `width` numbers takes the place of the first token.
struct PlapreRecipe: Recipe {
    struct Prompt: Decodable {
        let template, codeToken, language, decimalWord: String
        let endTokens: [String]
        @Count var sampleRate: Int
    }

    private enum CodingKeys: CodingKey {
        case width, prompt, codec, pitch, vocoder, voice
    }

    static let pipeline = "plapre"
    static let kinds = ["codec_tokens"]

    let width: Int
    let prompt: Prompt
    /// A bundle that makes sound has this, `pitch` and `vocoder`.
    let codec: CodecRecipe?
    let pitch: PitchRecipe?
    let vocoder: VocoderRecipe?
    /// A bundle that takes voices from recordings has this.
    let voice: VoiceRecipe?

    init(from decoder: any Decoder) throws {
        let fields = try decoder.container(keyedBy: CodingKeys.self)
        func part<Part: Decodable>(_ key: CodingKeys, kind: String) throws -> Part? {
            try fields.decodeIfPresent(Tagged.self, forKey: key)?.check(among: [kind])
            return try fields.decodeIfPresent(Part.self, forKey: key)
        }
        width = try fields.decode(Count.self, forKey: .width).wrappedValue
        prompt = try fields.decode(Prompt.self, forKey: .prompt)
        codec = try part(.codec, kind: "fsq")
        pitch = try part(.pitch, kind: "harmonics")
        vocoder = try part(.vocoder, kind: "source_filter")
        voice = try part(.voice, kind: "recording")
    }
}

/// A row of the result depends on `reach` rows on either side, so windows overlap by twice that.
protocol OverlappingRecipe: WindowedRecipe {
    var reach: Int { get }
}

struct CodecRecipe: OverlappingRecipe {
    let windows, levels: [Count]
    @Whole var reach: Int
    @Count var framesPerCode: Int
}

struct PitchRecipe: OverlappingRecipe {
    let windows: [Count]
    @Whole var reach: Int
    let harmonics: [Double]
    let bias, voicedAbove, amplitude, voicedNoise, unvoicedNoise: Double
}

struct VocoderRecipe: WindowedRecipe {
    let windows: [Count]
    @Count var hop: Int
    @Whole var context: Int
    @Whole var reflection: Int
}

/// The encoder resamples to `innerRate`, at which its frames are `span` samples long and `hop` apart.
struct VoiceRecipe: WindowedRecipe {
    let windows: [Count]
    @Count var innerRate: Int
    @Count var hop: Int
    @Count var span: Int
    @Whole var lead: Int
    @Count var row: Int
}
