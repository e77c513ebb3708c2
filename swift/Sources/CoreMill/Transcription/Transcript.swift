/// What was said in a recording.
public struct Transcript: Sendable, Codable {
    /// The rate in hertz at which models hear. Sound at any other rate is resampled.
    public static let sampleRate = 16000

    /// How a recording is transcribed. The defaults are those of Python's `transcribe`.
    public struct Options: Sendable, Codable {
        /// The spoken language, as a code or an English name. Nil lets the model decide for each stretch.
        public var language: String?
        /// Names, terms or background that help the model to spell.
        public var context: String?
        /// The most tokens for each window or segment.
        public var maxTokens: Int?
        /// The sampling temperature, from 0, which decodes greedily, to 1.
        public var temperature = 0.0
        /// Writes English, whatever is spoken, which only Whisper can. Nil does what the checkpoint was saved to do.
        public var translates: Bool?
        /// Times each word. Qwen3-ASR needs an ``aligner`` for that.
        public var timesWords = false
        /// A bundle of Qwen3's forced aligner. It is left out when the options are encoded.
        public var aligner: ModelBundle?
        /// Has the model hear only what the voice detector takes for speech. Turn it off for songs.
        public var detectsVoice = true
        /// Has Whisper write timestamps. Without them, a segment runs from one cut to the next.
        public var writesTimes = true
        /// Decodes a doubtful window again, at higher temperatures.
        public var fallsBack = true
        /// Prompts each window with the text before it.
        public var carriesText = false
        /// The model to use in place of the router's choice, in a bundle that has one.
        public var route: String?

        private enum CodingKeys: CodingKey {
            case language, context, maxTokens, temperature, translates, timesWords, detectsVoice, writesTimes
            case fallsBack, carriesText, route
        }

        /// Creates options from those that are used most. Set the others as properties.
        public init(language: String? = nil, context: String? = nil) {
            (self.language, self.context) = (language, context)
        }
    }

    /// A word, with the punctuation that is written against it.
    public struct Word: Sendable, Codable {
        /// The start, in seconds from the beginning of the recording.
        public internal(set) var start: Double
        /// The end, in seconds from the beginning of the recording.
        public internal(set) var end: Double
        /// The word, without spaces around it.
        public internal(set) var text: String

        /// Creates a word, as for a preview or a test.
        public init(start: Double, end: Double, text: String) {
            self.start = start
            self.end = end
            self.text = text
        }
    }

    /// How sure a model was of one window.
    public struct Confidence: Sendable, Codable {
        /// The temperature at which the text was decoded.
        public let temperature: Double
        /// The mean log-probability of its tokens.
        public let meanLogprob: Double
        /// How much zlib shrinks the text, which is a lot if it loops.
        public let compressionRatio: Double
        /// The probability that nobody speaks. Qwen3-ASR gives 0 or 1.
        public let noSpeechProbability: Double

        /// Creates the figures, as for a preview or a test.
        public init(temperature: Double, meanLogprob: Double, compressionRatio: Double, noSpeechProbability: Double) {
            self.temperature = temperature
            self.meanLogprob = meanLogprob
            self.compressionRatio = compressionRatio
            self.noSpeechProbability = noSpeechProbability
        }
    }

    /// A stretch of speech.
    public struct Segment: Sendable, Codable {
        /// The start, in seconds from the beginning of the recording.
        public internal(set) var start: Double
        /// The end, in seconds from the beginning of the recording.
        public internal(set) var end: Double
        /// What was said.
        public let text: String
        /// The language's English name. Nil if the model heard no speech, or named no language.
        public let language: String?
        /// The ids that the model wrote.
        public let tokens: [Int]
        /// Why decoding ended. Any other than `endOfSequence` means that the text was cut short.
        public let stopReason: Generation.StopReason
        /// The words with their times, if the options ask for them.
        public internal(set) var words: [Word]?
        /// The confidence of the window in which it was heard, if the model gives one.
        public internal(set) var confidence: Confidence?

        /// Creates a segment, as for a preview or a test.
        public init(
            start: Double, end: Double, text: String, language: String? = nil, tokens: [Int] = [],
            stopReason: Generation.StopReason = .endOfSequence, words: [Word]? = nil, confidence: Confidence? = nil
        ) {
            self.start = start
            self.end = end
            self.text = text
            self.language = language
            self.tokens = tokens
            self.stopReason = stopReason
            self.words = words
            self.confidence = confidence
        }
    }

    /// Which of a bundle's models wrote a transcript.
    public struct Route: Sendable, Codable {
        /// The name of the model's folder.
        public let name: String
        /// The router's probability of its second route. Nil if the options chose.
        public let probability: Double?

        /// Creates a route, as for a preview or a test.
        public init(name: String, probability: Double? = nil) {
            self.name = name
            self.probability = probability
        }
    }

    /// The model that wrote this, in a bundle with a router.
    public internal(set) var route: Route?
    /// The segments, in order.
    public let segments: [Segment]
    /// The length of the recording, in seconds.
    public let duration: Double

    /// Creates a transcript, as for a preview or a test.
    public init(route: Route? = nil, segments: [Segment], duration: Double) {
        self.route = route
        self.segments = segments
        self.duration = duration
    }

    /// The whole text. Chinese and Japanese are joined with no space.
    public var text: String {
        segments.map(\.text).filter { !$0.isEmpty }.reduce("") { whole, next in
            let edges = [whole.unicodeScalars.last, next.unicodeScalars.first]
            return whole + (whole.isEmpty || edges.allSatisfy { $0?.isUnspaced == true } ? "" : " ") + next
        }
    }

    /// The language that is spoken longest.
    public var language: String? {
        func seconds(of name: String) -> Double {
            segments.filter { $0.language == name }.reduce(0) { $0 + $1.end - $1.start }
        }
        return segments.compactMap(\.language).max { seconds(of: $0) < seconds(of: $1) }
    }

    /// The stop reason of the first segment that was cut short, or else `endOfSequence`.
    public var stopReason: Generation.StopReason {
        segments.map(\.stopReason).first { $0 != .endOfSequence } ?? .endOfSequence
    }
}

extension Transcript.Segment {
    /// Returns the segment with these words. If there are any, it runs from the first to the last.
    func with(_ words: [Transcript.Word]?) -> Self {
        var segment = self
        (segment.start, segment.end, segment.words) = (words?.first?.start ?? start, words?.last?.end ?? end, words)
        return segment
    }

    /// Returns the segment, and its words, that many samples later.
    func shifted(by samples: Int) -> Self {
        func later(_ time: Double) -> Double { seconds(sampleCount(time) + samples) }

        var segment = self
        (segment.start, segment.end) = (later(start), later(end))
        segment.words = words?.map { .init(start: later($0.start), end: later($0.end), text: $0.text) }
        return segment
    }
}

extension Unicode.Scalar {
    /// Whether it is a letter or a number.
    var isSpoken: Bool {
        switch properties.generalCategory {
        case .uppercaseLetter, .lowercaseLetter, .titlecaseLetter, .modifierLetter, .otherLetter: true
        case .decimalNumber, .letterNumber, .otherNumber: true
        default: false
        }
    }

    var isUnspaced: Bool { [0x3000...0x30ff, 0x3400...0x9fff, 0xff00...0xffef].contains { $0.contains(value) } }
}
