/// What was said in a recording.
public struct Transcript: Sendable {
    /// Of the samples that ``ModelBundle/transcribe(_:options:onSegment:)`` takes, in hertz.
    public static let sampleRate = 16000

    /// How a recording is transcribed. The defaults are those of Python's `transcribe`.
    public struct Options: Sendable {
        /// A code or an English name. Nil lets the model decide.
        public var language: String?
        /// Names, terms or background that help the model to spell.
        public var context: String?
        /// For each window or segment.
        public var maxTokens: Int?
        /// From 0, which takes the best token, to 1.
        public var temperature = 0.0
        /// Writes English, whatever is spoken. Only some models can.
        public var translates = false
        /// Times each word. Only some models can.
        public var timesWords = false
        /// Has a model write times, if it can. Without them, a segment runs from one cut to the next.
        public var writesTimes = true
        /// Decodes a doubtful window again, at higher temperatures.
        public var fallsBack = true
        /// Prompts each window with the text before it.
        public var carriesText = false
        /// In a bundle with a router, the model to use in place of its choice.
        public var route: String?

        /// Takes the options that are used most. Set the others as properties.
        public init(language: String? = nil, context: String? = nil) {
            (self.language, self.context) = (language, context)
        }
    }

    /// With the punctuation that is written against it.
    public struct Word: Sendable {
        /// In seconds.
        public internal(set) var start: Double
        /// In seconds.
        public internal(set) var end: Double
        /// Without spaces around it.
        public internal(set) var text: String
    }

    /// How sure a model was of one window.
    public struct Confidence: Sendable {
        /// At which the text was decoded.
        public let temperature: Double
        /// Over its tokens.
        public let meanLogprob: Double
        /// How much zlib shrinks the text, which is a lot if it loops.
        public let compressionRatio: Double
        /// That nobody speaks.
        public let noSpeechProbability: Double
    }

    /// A stretch of speech.
    public struct Segment: Sendable {
        /// In seconds.
        public internal(set) var start: Double
        /// In seconds.
        public internal(set) var end: Double
        /// What was said.
        public let text: String
        /// Its English name. Nil if the model heard no speech, or named no language.
        public let language: String?
        /// The ids that the model wrote.
        public let tokens: [Int]
        /// Any other than `endOfSequence` means that the text was cut short.
        public let stopReason: Generation.StopReason
        /// If the options ask for them.
        public internal(set) var words: [Word]?
        /// That of the window in which it was heard, if the model gives one.
        public internal(set) var confidence: Confidence?
    }

    /// Which of a bundle's models wrote a transcript.
    public struct Route: Sendable {
        /// That of its folder.
        public let name: String
        /// The router's, for its second route. Nil if the options chose.
        public let probability: Double?
    }

    /// In a bundle with a router.
    public internal(set) var route: Route?
    /// In order.
    public let segments: [Segment]
    /// Of the recording, in seconds.
    public let duration: Double

    /// All of it. Chinese and Japanese are joined with no space.
    public var text: String {
        segments.map(\.text).filter { !$0.isEmpty }.reduce("") { whole, next in
            let edges = [whole.unicodeScalars.last, next.unicodeScalars.first]
            return whole + (whole.isEmpty || edges.allSatisfy { $0?.isUnspaced == true } ? "" : " ") + next
        }
    }

    /// The one that is spoken longest.
    public var language: String? {
        func seconds(of name: String) -> Double {
            segments.filter { $0.language == name }.reduce(0) { $0 + $1.end - $1.start }
        }
        return segments.compactMap(\.language).max { seconds(of: $0) < seconds(of: $1) }
    }

    /// That of the first segment that was cut short, if any.
    public var stopReason: Generation.StopReason {
        segments.map(\.stopReason).first { $0 != .endOfSequence } ?? .endOfSequence
    }
}

extension Unicode.Scalar {
    var isUnspaced: Bool { [0x3000...0x30ff, 0x3400...0x9fff, 0xff00...0xffef].contains { $0.contains(value) } }
}

enum AudioRecipe: Recipe {
    case prompted(Qwen3ASRSegmenter.Recipe)
    case windowed(WindowRecipe)

    static let kinds = ["prompted", "windowed"]

    init(from decoder: any Decoder) throws {
        self = try decoder.kind == "prompted" ? .prompted(.init(from: decoder)) : .windowed(.init(from: decoder))
    }
}

/// One way from sound to text.
protocol Listener: Sendable {
    /// `found` gets each segment, in order.
    func hear(_ samples: [Float], on runner: isolated Runner, found: (Transcript.Segment) -> Void) async throws

    /// The prompt for one short clip, with no times asked for.
    func prompt(for samples: [Float], on runner: isolated Runner, listener: Plan.Listener?) throws -> EncodedPrompt
}

extension ModelBundle {
    /// Writes down the speech in a recording of any length.
    /// - Parameters:
    ///   - samples: One channel at ``Transcript/sampleRate``, from -1 to 1.
    ///   - options: The language, and how to decode.
    ///   - onSegment: Gets each segment as soon as it is known, on any thread.
    /// - Returns: The segments, with their times.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func transcribe(
        _ samples: [Float], options: Transcript.Options = .init(),
        onSegment: @escaping @Sendable (Transcript.Segment) -> Void = { _ in }
    ) async throws -> Transcript {
        if manifest.recipes.router != nil || options.route != nil {
            var rest = options
            let (route, model) = try await route(for: samples, asked: rest.route.take())
            var transcript = try await model.transcribe(samples, options: rest, onSegment: onSegment)
            transcript.route = route
            return transcript
        }
        let listener = try listener(for: samples, options)
        return try await generator.runner.perform { runner in
            var segments: [Transcript.Segment] = []
            try await listener.hear(samples, on: runner) {
                segments.append($0)
                onSegment($0)
            }
            return Transcript(segments: segments, duration: seconds(samples.count))
        }
    }

    func listener(for samples: [Float], _ options: Transcript.Options) throws -> any Listener {
        let recipe = try manifest.recipe(\.audio, to: "hear audio")
        try samples.checkAsSound()
        guard (0...1).contains(options.temperature), options.maxTokens ?? 1 >= 1 else {
            throw CoreMillError.invalidInput("The option temperature must be from 0 to 1, and maxTokens 1 or more.")
        }
        switch recipe {
        case .prompted(let recipe): return try Qwen3ASRSegmenter(recipe, generator, options)
        case .windowed(let recipe): return try WhisperSegmenter(recipe, generator, options)
        }
    }
}

extension Transcript.Options {
    /// The code of the language that was asked for. `names` are by code.
    func languageCode(among names: [String: String]) throws -> String? {
        guard let asked = language?.trimmed.lowercased() else { return nil }
        if let found = names.first(where: { [$0.key, $0.value.lowercased()].contains(asked) }) { return found.key }
        let listed = names.values.sorted().joined(separator: ", ")
        throw CoreMillError.invalidInput("This model has no language \"\(language ?? "")\". Choose from: \(listed).")
    }
}

extension [Float] {
    func checkAsSound() throws {
        guard !isEmpty else { throw CoreMillError.invalidInput("The audio has no samples.") }
        guard areAllBelow(100, inMagnitude: true) else {
            throw CoreMillError.invalidInput("The audio holds NaN or huge values. Give samples from -1 to 1.")
        }
    }
}

func seconds(_ samples: Int) -> Double { Double(samples) / Double(Transcript.sampleRate) }
