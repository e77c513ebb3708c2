/// The constants of Qwen3's forced aligner.
///
/// The prompt is the audio between its two ids, and then each word with `timeId` twice. The best class at each of those
/// is a start or an end.
private struct AlignerRecipe: Recipe {
    static let pipeline = "qwen3_asr"
    static let kinds = ["aligner"]

    struct Own: Decodable {
        let audioStartId, audioEndId, timeId: Int
        let classMilliseconds: Double
        let plans: [String]
    }

    let encoder: AudioEncoder
    let own: Own

    init(from decoder: any Decoder) throws {
        (encoder, own) = try (AudioEncoder(from: decoder), Own(from: decoder))
        try decoder.require((0...1e6).contains(own.classMilliseconds), "class_milliseconds must be a time")
    }
}

/// Times the words of a given text.
struct Aligner: Sendable {
    /// Each word takes two more than its own.
    private static let textTokensPerSecond = 20

    private let bundle: ModelBundle
    private let recipe: AlignerRecipe
    private let tokenizer: any TextTokenizer

    init(_ bundle: ModelBundle) throws {
        guard bundle.manifest.layout == "aligner" else { throw bundle.manifest.cannot("align words") }
        recipe = try bundle.manifest.recipe(AlignerRecipe.self, to: "align words")
        (self.bundle, tokenizer) = (bundle, try bundle.neededTokenizer())
    }

    /// The most samples that leave room for the words of brisk speech.
    var longest: Int {
        let perSecond = recipe.encoder.vectors(ofSamples: Transcript.sampleRate) + Self.textTokensPerSecond
        return Transcript.sampleRate * max(1, bundle.manifest.context / perSecond)
    }

    private func idsAfterSound(_ text: String) throws -> [Int] {
        let markers = [recipe.own.timeId, recipe.own.timeId]
        return try [recipe.own.audioEndId]
            + Self.split(text).flatMap { try tokenizer.encodeAsText($0.spoken) + markers }
    }

    private func tokenCount(_ samples: [Float], _ text: String) throws -> Int {
        try 1 + recipe.encoder.vectors(ofSamples: samples.count) + idsAfterSound(text).count
    }

    func holds(_ samples: [Float], _ text: String) throws -> Bool {
        try tokenCount(samples, text) <= bundle.manifest.context
    }

    func words(of text: String, in samples: [Float]) async throws -> [Transcript.Word] {
        let (words, count, manifest) = (Self.split(text), try tokenCount(samples, text), bundle.manifest)
        guard !words.isEmpty else { return [] }
        let widths = try recipe.own.plans.map { (name: $0, tokens: try manifest.plan(named: $0).tokens) }
        guard let plan = widths.filter({ $0.tokens >= count }).min(by: { $0.tokens < $1.tokens }) else {
            throw CoreMillError.contextFull(needed: count, context: manifest.context)
        }
        let classes = try await bundle.runner.perform { runner in
            let prompt = try recipe.encoder.prompt([recipe.own.audioStartId], samples, idsAfterSound(text), on: runner)
            let scores = try runner.run(plan.name, ids: prompt.ids, prompt.conditioning).floats("time_classes")
            let width = scores.count / plan.tokens
            return try prompt.ids.indices.filter { prompt.ids[$0] == recipe.own.timeId }.map { slot in
                let row = Array(scores[slot * width..<(slot + 1) * width])
                guard row.areAllBelow(.infinity, inMagnitude: true) else { throw CoreMillError.overflow(in: "aligner") }
                return row.indices.max { row[$0] < row[$1] } ?? 0
            }
        }
        let times = Self.inOrder(classes.map { Double($0) * recipe.own.classMilliseconds })
            .map { min($0 / 1000, seconds(samples.count)) }
        return words.enumerated().map { .init(start: times[2 * $0], end: times[2 * $0 + 1], text: $1.written) }
    }

    /// Splits a text at spaces and around ideographs. Returns each word as it is written, and as the model takes it.
    static func split(_ text: String) -> [(written: String, spoken: String)] {
        let ideographs: [ClosedRange<UInt32>] = [0x3400...0x4dbf, 0x4e00...0x9fff, 0xf900...0xfaff, 0x20000...0x2fa1f]
        var words: [(written: Scalars, spoken: Scalars)] = []
        // The punctuation before a word, and whether the last word may go on.
        var (waiting, isOpen) = (Scalars(), false)
        for scalar in text.unicodeScalars {
            let (isAlone, isSpoken) = (
                ideographs.contains { $0.contains(scalar.value) }, scalar == "'" || scalar.isSpoken
            )
            if scalar.properties.isWhitespace {
                (waiting, isOpen) = (waiting + [scalar], false)
            } else if isOpen, !isAlone, isSpoken {
                words[words.count - 1].written.append(scalar)
                words[words.count - 1].spoken.append(scalar)
            } else if isAlone || isSpoken {
                words.append((waiting.trimmedAtStart + [scalar], [scalar]))
                (waiting, isOpen) = ([], !isAlone)
            } else if !words.isEmpty, waiting.isEmpty {
                words[words.count - 1].written.append(scalar)
            } else {
                waiting.append(scalar)
            }
        }
        if !words.isEmpty { words[words.count - 1].written += waiting.trimmedAtEnd }
        return words.map { ($0.written.string, $0.spoken.string) }
    }

    /// Keeps the longest run of times that never goes back, and puts the others between their neighbours in it.
    static func inOrder(_ times: [Double]) -> [Double] {
        var chains: [[Int]] = []  // the longest that ends at each time
        for (index, time) in times.enumerated() {
            let before = chains.indices.filter { times[$0] <= time }.map { chains[$0] }.max { $0.count < $1.count }
            chains.append((before ?? []) + [index])
        }
        let kept = chains.max { $0.count < $1.count } ?? []
        var ordered = times
        for (before, after) in zip([-1] + kept, kept + [times.count]) where after - before > 1 {
            let (left, right) = (times[before < 0 ? after : before], times[after < times.count ? after : before])
            let gaps = after - before
            for step in 1..<gaps {
                let nearer = 2 * step <= gaps ? left : right
                ordered[before + step] = gaps > 3 ? left + (right - left) / Double(gaps) * Double(step) : nearer
            }
        }
        return ordered.map { $0.rounded(.towardZero) }
    }
}

extension ModelBundle {
    /// Times the words of a text in a clip, with a bundle of Qwen3's forced aligner. The default context holds about 30 s.
    /// - Parameters:
    ///   - samples: One channel.
    ///   - sampleRate: Their rate, in hertz.
    ///   - text: What is said.
    /// - Returns: The text's words, with their times.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func align(_ samples: [Float], sampleRate: Int = Transcript.sampleRate, text: String) async throws
        -> [Transcript.Word]
    {
        try await Aligner(self).words(of: text, in: samples.asSpeech(from: sampleRate))
    }
}
