/// Transcribes one recording with Qwen3-ASR. It writes no timestamps, so a segment runs from cut to cut.
///
/// Its methods run on the runner, one at a time.
final class Qwen3ASRTranscriber: Transcriber, @unchecked Sendable {
    private static let shortestHalved = 10 * Transcript.sampleRate

    fileprivate let decoder: PieceDecoder
    fileprivate let languages = LanguageTracker()
    private let aligner: Aligner?

    var rules: SpeechRules { decoder.recipe.speech }
    var packer: Packer { Packer(longest: min(decoder.longest, aligner?.longest ?? .max), overLongPauses: false) }

    init(_ bundle: ModelBundle, _ options: Transcript.Options) throws {
        decoder = try PieceDecoder(bundle, options)
        guard options.translates != true else { throw CoreMillError.invalidInput("This model cannot translate.") }
        guard !options.timesWords || options.aligner != nil else {
            throw CoreMillError.invalidInput(
                "This model needs an aligner to time its words. Convert Qwen/Qwen3-ForcedAligner-0.6B.")
        }
        let given = try options.aligner.map(Aligner.init)
        aligner = options.timesWords ? given : nil
    }

    func makeListener() -> any Listener { Qwen3ASRListener(self) }

    func prompt(for samples: [Float], on runner: isolated Runner, listener: Plan.Listener?) throws -> EncodedPrompt {
        try decoder.prompt(for: samples, in: decoder.language, on: runner, listener: listener)
    }

    func transcribe(all samples: [Float], on runner: isolated Runner, found: (Transcript.Segment) -> Void) async throws
    {
        var rest = samples[...]
        while !rest.isEmpty {
            let piece = rest.piece(ofAtMost: packer.longest)
            let whole = Stretch(
                start: piece.startIndex, samples: Array(piece), onset: piece.startIndex, offset: piece.endIndex)
            try await transcribe([whole], in: decoder.language, checks: false, on: runner).forEach(found)
            rest = rest[piece.endIndex...]
        }
    }

    func transcribe(_ pack: [Stretch], on runner: isolated Runner) async throws -> [Transcript.Segment] {
        var runs: [LanguageTracker.Run] = [(decoder.language, pack)]
        if decoder.language == nil {
            runs = try await languages.runs(of: pack, on: runner) { index in
                try await decoder.guess(index.map { pack[$0].samples } ?? PackedWindow(pack).samples, on: runner)
            }
        }
        var found: [Transcript.Segment] = []
        for (language, run) in runs { found += try await transcribe(run, in: language, on: runner) }
        return found
    }

    /// Transcribes stretches as one segment, or in two parts if that fails.
    ///
    /// It fails if its text has no room, as that of fast speech may not. With `checks`, too little text fails too.
    fileprivate func transcribe(
        _ stretches: [Stretch], in language: String?, opening: [Int] = [], checks: Bool = true,
        on runner: isolated Runner
    ) async throws -> [Transcript.Segment] {
        let window = PackedWindow(stretches)
        let reply = try await decoder.reply(to: window.samples, in: language, opening: opening, on: runner)
        let hasRoom = try reply.stopReason != .context && aligner?.holds(window.samples, reply.text) != false
        let (tokens, duration) = (try decoder.tokenizer.encodeAsText(reply.text).count, stretches.map(\.duration))
        let skipped =
            checks && reply.stopReason == .endOfSequence && isSparse(tokens: tokens, seconds: duration.reduce(0, +))
        if skipped || !hasRoom, stretches.count > 1 || window.samples.count >= Self.shortestHalved {
            let parts = stretches.count > 1 ? stretches : stretches[0].halves
            let first = try await transcribe(
                Array(parts[..<(parts.count / 2)]), in: language, checks: checks, on: runner)
            return try await first
                + transcribe(Array(parts[(parts.count / 2)...]), in: language, checks: checks, on: runner)
        }
        guard !reply.text.isEmpty || reply.stopReason != .endOfSequence || !checks else { return [] }
        var segment = decoder.segment(of: reply, length: window.samples.count)
        segment.words = try await aligner?.words(of: reply.text, in: window.samples)
        return [window.placed(segment)]
    }
}

/// Hears all of an unfinished stretch every 2 s, and goes on from most of its last reply, as Qwen's code does.
private final class Qwen3ASRListener: Listener {
    /// The passes whose replies start empty, the tokens that are taken back, and those for each interval of new sound.
    private static let (freshPasses, rolledBack, newTokens) = (2, 5, 32)

    let interval = 2 * Transcript.sampleRate
    private let transcriber: Qwen3ASRTranscriber
    /// Of the stretch that the passes were over: its start, their count, and the samples in the last.
    private var (start, passes, heard) = (-1, 0, 0)
    private var reply: PieceDecoder.Reply?

    /// Each pass hears all of a stretch again.
    var longest: Int { min(transcriber.packer.longest, 30 * Transcript.sampleRate) }

    init(_ transcriber: Qwen3ASRTranscriber) { self.transcriber = transcriber }

    /// Returns the last reply without its final tokens, and with no part of a character at its end.
    private func opening(for stretch: Stretch) -> [Int] {
        guard let reply, start == stretch.start, passes >= Self.freshPasses else { return [] }
        var ids = Array(reply.ids.dropLast(Self.rolledBack))
        while transcriber.decoder.tokenizer.text(of: ids).unicodeScalars.last == "\u{fffd}" { ids.removeLast() }
        return ids
    }

    func revise(_ stretch: Stretch, on runner: isolated Runner) async throws -> LiveTranscription.Update {
        if start != stretch.start { (start, passes, heard) = (stretch.start, 0, 0) }
        let (decoder, opening) = (transcriber.decoder, opening(for: stretch))
        let most = Self.newTokens * max(1, (stretch.samples.count - (opening.isEmpty ? 0 : heard)) / interval)
        let new = try await decoder.reply(
            to: stretch.samples, in: decoder.language, opening: opening, most: most, on: runner)
        (reply, passes, heard) = (new, passes + 1, stretch.samples.count)
        return .init(segments: [], partial: new.text)
    }

    func close(_ stretch: Stretch, on runner: isolated Runner) async throws -> [Transcript.Segment]? {
        let opening = opening(for: stretch)
        guard !opening.isEmpty else { return nil }
        transcriber.languages.note(stretch, in: reply?.language)
        return try await transcriber.transcribe(
            [stretch], in: transcriber.decoder.language, opening: opening, on: runner)
    }
}
