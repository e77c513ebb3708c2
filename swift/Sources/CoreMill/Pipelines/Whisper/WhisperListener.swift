/// Transcribes live with Whisper: words become final when two passes agree on them, or at a pause.
///
/// It hears an unfinished stretch again and again, with its final words as the start of the reply.
final class WhisperListener: Listener {
    /// What the passes over one stretch have found.
    private struct Progress {
        /// The stretch's.
        var start = -1
        var language: String?
        /// The ids of its final text, and the last pass's ids after those.
        var settled: [Int] = [], draft: [Int] = []
        /// Where the final text ends, in its samples.
        var place = 0
    }

    /// The words after which a comma serves as well as the end of a sentence.
    private static let mostAgreed = 24
    /// More than any script takes, so that a pass which loops ends soon.
    private static let tokensPerSecond = 24

    let interval = 2 * VoiceDetector.block
    let endsSentences = true
    private let transcriber: WhisperTranscriber
    private var progress = Progress()

    private var reader: WindowReader { transcriber.reader }
    var longest: Int { reader.recipe.windowSamples }

    init(_ transcriber: WhisperTranscriber) { self.transcriber = transcriber }

    /// Returns how many ids become final, of those that the last pass wrote too.
    ///
    /// They are whole sentences, or a long one up to its last comma.
    private func agreedCount(of ids: [Int], _ words: [WordIDs]) -> Int {
        // The last word may be cut off, and tends to get a full stop in any case.
        let agreed = words.dropLast().filter { progress.draft.starts(with: ids[..<$0.stop]) }
        let comma = agreed.last { $0.text.unicodeScalars.last?.isOne(of: ",;:、，；") == true }
        return (agreed.last(where: \.endsSentence) ?? (agreed.count >= Self.mostAgreed ? comma : nil))?.stop ?? 0
    }

    /// Returns a prompt without times. Text that would be carried is left out, as the reply opens with it.
    private func prompt(for encoded: Conditioning, on runner: isolated Runner) async throws -> WhisperDecoder.Prompt {
        var prompt = try await reader.prompt(
            for: encoded, in: progress.language, carries: progress.settled.isEmpty, on: runner)
        (prompt.hasTimes, prompt.settled) = (false, progress.settled)
        return prompt
    }

    /// Returns the part of a stretch after its final text.
    private func rest(of stretch: Stretch) -> Stretch {
        stretch.after(min(stretch.start + progress.place, stretch.end))
    }

    /// Returns the segment of the first of `heard`'s parts, which follow the final text.
    private func segments(of heard: WindowReader.Heard, in stretch: Stretch, on runner: isolated Runner) async throws
        -> [Transcript.Segment]
    {
        var heard = heard
        heard.parts.insert(.init(progress.settled, from: 0, to: progress.place, isClosed: true), at: 0)
        return try await reader.segments(of: heard, kept: 1..<2, on: runner).map(PackedWindow([stretch]).placed)
    }

    /// Returns where the reply's first `count` ids end: by the alignment heads, or else by their share.
    private func place(after count: Int, of heard: WindowReader.Heard, in stretch: Stretch, on runner: isolated Runner)
        async throws -> Int
    {
        var heard = heard
        let (ids, offset) = (heard.reply.ids, stretch.offset - stretch.start)
        let first = max(progress.place, stretch.onset - stretch.start)
        guard count < ids.count else { return heard.length }
        guard reader.canTimeWords else { return first + max(0, offset - first) * count / ids.count }
        heard.parts = [progress.settled + ids[..<count], Array(ids[count...])].map {
            .init($0, from: 0, to: 0, isClosed: true)
        }
        let end = try await reader.words(in: heard, on: runner)[0].last?.end ?? 0
        // Words follow, so their speech is not all before this place.
        return max(first, min(sampleCount(end), offset - VoiceDetector.frame))
    }

    func revise(_ stretch: Stretch, atPause: Bool, on runner: isolated Runner) async throws -> LiveTranscription.Update
    {
        if progress.start != stretch.start { progress = Progress(start: stretch.start, language: reader.language) }
        let (decoder, limits, length) = (reader.decoder, reader.recipe.fallback, stretch.samples.count)
        let encoded = try reader.encode(stretch.samples[...], on: runner)
        if reader.language == nil, progress.settled.isEmpty {
            let guess = try await decoder.guess(encoded, on: runner)
            progress.language = transcriber.languages.choose(guess, for: stretch.duration)
        }
        let prompt = try await prompt(for: encoded, on: runner)
        let most = Self.tokensPerSecond * (1 + max(0, length - progress.place) / Transcript.sampleRate)
        let reply = try await decoder.attempt(prompt, at: reader.options.temperature, most: most, on: runner)
        guard reply.confidence.compressionRatio <= limits.compressionRatio else {
            return .init(segments: [], partial: decoder.text(of: progress.draft))
        }
        var (ids, final) = (reply.ids, [Transcript.Segment]())
        let words = reader.tokenizer.words(in: ids)
        let isWhole =
            reply.stopReason == .endOfSequence && !isSparse(tokens: ids.count, seconds: rest(of: stretch).duration)
        let stop = atPause && isWhole && words.last?.endsSentence == true ? ids.count : agreedCount(of: ids, words)
        // The rest of the stretch needs room for its text.
        let hasRoom = progress.settled.count + stop <= runner.manifest.context / 4
        if stop > 0, hasRoom, reply.confidence.meanLogprob >= limits.meanLogprob {
            var heard = WindowReader.Heard(prompt: prompt, reply: reply, parts: [], length: length)
            let place = try await place(after: stop, of: heard, in: stretch, on: runner)
            heard.parts = [
                .init(ids[..<stop], from: progress.place, to: place, isClosed: true),
                .init(ids[stop...], from: place, to: length, isClosed: false),
            ]
            final = try await segments(of: heard, in: stretch, on: runner)
            progress.settled += ids[..<stop]
            (progress.place, ids) = (place, Array(ids[stop...]))
        }
        progress.draft = ids
        return .init(segments: final, partial: decoder.text(of: ids))
    }

    func close(_ stretch: Stretch, on runner: isolated Runner) async throws -> [Transcript.Segment]? {
        guard progress.start == stretch.start, !progress.settled.isEmpty else { return nil }
        transcriber.languages.note(stretch, in: progress.language)
        let (rest, length) = (rest(of: stretch), stretch.samples.count)
        guard rest.offset > rest.onset else { return [] }
        let prompt = try await prompt(for: reader.encode(stretch.samples[...], on: runner), on: runner)
        if var heard = try await reader.hear(prompt, length: length, on: runner), !heard.reply.ids.isEmpty,
            heard.reply.stopReason == .endOfSequence, !isSparse(tokens: heard.reply.ids.count, seconds: rest.duration)
        {
            heard.parts = [.init(heard.reply.ids, from: progress.place, to: length, isClosed: false)]
            return try await segments(of: heard, in: stretch, on: runner)
        }
        // The model stopped at the final text.
        guard rest.offset - rest.onset >= transcriber.rules.shortest else { return [] }
        return try await transcriber.transcribe([rest], in: progress.language, on: runner)
    }
}

extension WordIDs {
    /// Mr., 3., p.m. and an ellipsis end none.
    fileprivate var endsSentence: Bool {
        text.hasMatch(of: #"[.?!。？！؟।]\W*$"#) && !text.hasMatch(of: #"^\W*([A-Z][a-z]{0,2}|\d+|.*\..*)\.$"#)
    }
}
