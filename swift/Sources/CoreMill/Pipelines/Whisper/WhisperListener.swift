/// Transcribes live with Whisper: a sentence becomes final once the sound after it bears out its end.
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

    /// With the time to the next pass, a sentence waits under 1.5 s.
    private static let lookAhead = sampleCount(0.75)
    private static let clausePause = sampleCount(0.25)
    /// More than any script takes, so that a pass which loops ends soon.
    private static let tokensPerSecond = 24

    let interval = 2 * VoiceDetector.block
    private let transcriber: WhisperTranscriber
    private var progress = Progress()

    private var reader: WindowReader { transcriber.reader }
    var longest: Int { reader.recipe.windowSamples }

    init(_ transcriber: WhisperTranscriber) { self.transcriber = transcriber }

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

    /// Returns where each word of a reply lies: by the alignment heads, or else by its share of the ids.
    private func spans(
        of words: [WordIDs], _ ids: [Int], _ heard: WindowReader.Heard, in stretch: Stretch, on runner: isolated Runner
    ) async throws -> [(start: Int, end: Int)] {
        guard reader.canTimeWords else {
            let first = max(progress.place, stretch.onset - stretch.start)
            let ends = words.map { first + max(0, stretch.offset - stretch.start - first) * $0.stop / ids.count }
            return zip([first] + ends, ends).map { ($0, $1) }
        }
        var heard = heard
        heard.parts = [progress.settled, ids].map { .init($0, from: 0, to: 0, isClosed: true) }
        return try await reader.words(in: heard, on: runner)[1].map { (sampleCount($0.start), sampleCount($0.end)) }
    }

    /// Returns how many ids of a reply become final and where they end, or nil if none does.
    ///
    /// Whisper puts a full stop wherever its sound ends, so a stop counts only with words or more speech after it.
    /// A comma at a pause may still turn into a stop, too late.
    private func final(of ids: [Int], _ heard: WindowReader.Heard, in stretch: Stretch, on runner: isolated Runner)
        async throws -> (stop: Int, place: Int)?
    {
        let (words, offset) = (reader.tokenizer.words(in: ids), stretch.offset - stretch.start)
        guard words.contains(where: { $0.endsSentence || $0.endsClause }) else { return nil }
        let spans = try await spans(of: words, ids, heard, in: stretch, on: runner)
        let last = words.indices.last { index in
            let (word, end) = (words[index], spans[index].end)
            let isAgreed = progress.draft.starts(with: ids[..<word.stop])
            let hasWaited = heard.length - end >= Self.lookAhead
            // The model often leaves out the start of the next sentence.
            if index == words.count - 1 { return word.endsSentence && isAgreed && offset - end >= Self.lookAhead }
            if word.endsSentence { return isAgreed || hasWaited }
            return word.endsClause && hasWaited && spans[index + 1].start - end >= Self.clausePause
        }
        let first = max(progress.place, stretch.onset - stretch.start)
        // More follows, so the speech is not all before this place.
        return last.map { (words[$0].stop, max(first, min(spans[$0].end, offset - VoiceDetector.frame))) }
    }

    func revise(_ stretch: Stretch, on runner: isolated Runner) async throws -> LiveTranscription.Update {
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
        var (ids, found) = (reply.ids.filter { $0 < reader.recipe.tokens.end }, [Transcript.Segment]())
        var heard = WindowReader.Heard(prompt: prompt, reply: reply, parts: [], length: length)
        if reply.confidence.meanLogprob >= limits.meanLogprob,
            let (stop, place) = try await final(of: ids, heard, in: stretch, on: runner),
            progress.settled.count + stop <= runner.manifest.context / 4  // the rest needs room for its text
        {
            heard.parts = [
                .init(ids[..<stop], from: progress.place, to: place, isClosed: true),
                .init(ids[stop...], from: place, to: length, isClosed: false),
            ]
            found = try await segments(of: heard, in: stretch, on: runner)
            progress.settled += ids[..<stop]
            (progress.place, ids) = (place, Array(ids[stop...]))
        }
        progress.draft = ids
        return .init(segments: found, partial: decoder.text(of: ids))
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
    fileprivate var endsClause: Bool { text.unicodeScalars.last?.isOne(of: ",;:、，；") == true }

    /// Mr., 3., p.m. and an ellipsis end none.
    fileprivate var endsSentence: Bool {
        text.hasMatch(of: #"[.?!。？！؟।]\W*$"#)
            && !text.hasMatch(of: #"^\W*([A-Z][b-df-hj-np-tv-xz]{0,2}|\d+|.*\..*)\.$"#)
    }
}
