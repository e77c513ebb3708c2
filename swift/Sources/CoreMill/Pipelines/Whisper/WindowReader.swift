/// Reads the windows of one recording into segments, in order.
final class WindowReader {
    /// A segment's ids, and its samples in the window. One that is not closed runs to the window's end.
    struct Part {
        let ids: [Int]
        let span: SampleSpan
        let isClosed: Bool

        init(_ ids: some Sequence<Int>, from start: Int, to end: Int, isClosed: Bool) {
            (self.ids, span, self.isClosed) = (Array(ids), SampleSpan(start: start, end: end), isClosed)
        }
    }

    /// A reply's parts, which account for the window's first `length` samples.
    struct Heard {
        let prompt: WhisperDecoder.Prompt
        let reply: WhisperDecoder.Reply
        var parts: [Part]
        var length: Int
    }

    let recipe: WhisperRecipe
    let tokenizer: any TextTokenizer
    let options: Transcript.Options
    let decoder: WhisperDecoder
    /// The code of the language that is known beforehand.
    let language: String?
    let canTimeWords: Bool
    private let promptRoom: Int
    private let contextIDs: [Int]
    private var earlier: [Int] = []

    init(_ bundle: ModelBundle, _ asked: Transcript.Options) throws {
        let manifest = bundle.manifest
        let recipe = try manifest.recipe(WhisperRecipe.self, to: "hear audio")
        var options = asked
        options.translates = asked.translates ?? recipe.translates
        guard recipe.fits(vocabulary: manifest.vocabulary) else {
            throw CoreMillError.damagedBundle("The Whisper recipe has ids or sizes that do not fit the model.")
        }
        guard manifest.context >= 16 else { throw CoreMillError.contextFull(needed: 16, context: manifest.context) }
        guard options.translates != true || recipe.tokens.translate != nil else {
            throw CoreMillError.invalidInput("This model knows only English, so it cannot translate.")
        }
        canTimeWords = try !WordTimer.keys(in: manifest).isEmpty
        guard !options.timesWords || canTimeWords else {
            throw CoreMillError.invalidInput("This bundle gives no word times, as it has no alignment heads.")
        }
        let tokenizer = try bundle.neededTokenizer()
        (self.recipe, self.tokenizer, self.options) = (recipe, tokenizer, options)
        decoder = WhisperDecoder(recipe: recipe, tokenizer: tokenizer, options: options)
        let own = recipe.languages.count == 1 ? recipe.languages.keys.first : recipe.language
        language = try options.languageCode(among: recipe.languages.mapValues(\.name)) ?? own
        promptRoom = manifest.context / 2 - 1
        let context = options.context?.trimmed ?? ""
        contextIDs = context.isEmpty ? [] : try tokenizer.encodeWithoutTags(" " + context)
        guard contextIDs.count <= promptRoom else {
            throw CoreMillError.invalidInput(
                "The context text has \(contextIDs.count) tokens, and this model takes \(promptRoom). Shorten it.")
        }
    }

    /// Runs the audio encoder on a window. It takes the log-mel features, or makes them from the samples.
    func encode(_ window: ArraySlice<Float>, on runner: isolated Runner, listener: Plan.Listener? = nil) throws
        -> Conditioning
    {
        let padded = window.window(from: 0, count: recipe.windowSamples)
        let features = recipe.features.features(of: padded[...], bands: recipe.melBands).flatMap(\.self)
        let results = try runner.run("audio", given: ["samples": padded, "features": features], listener: listener)
        // All are made from one tensor.
        guard results.tensors.values.first?.floats.areAllBelow(.infinity, inMagnitude: true) == true else {
            throw CoreMillError.overflow(in: "audio package")
        }
        return Conditioning(given: results.tensors)
    }

    /// Returns the prompt for the next window. With no `language`, it takes the likeliest.
    func prompt(for encoded: Conditioning, in language: String?, carries: Bool = true, on runner: isolated Runner)
        async throws -> WhisperDecoder.Prompt
    {
        let spoken = if let language { language } else { try await decoder.guess(encoded, on: runner).language ?? "" }
        let carried = earlier.suffix(carries && options.carriesText ? promptRoom - contextIDs.count : 0)
        return .init(encoded: encoded, earlier: contextIDs + carried, language: spoken, hasTimes: options.writesTimes)
    }

    /// Decodes a window that has `length` samples of sound. Returns nil if the model hears no speech.
    func hear(_ prompt: WhisperDecoder.Prompt, length: Int, on runner: isolated Runner) async throws -> Heard? {
        guard let reply = try await decoder.decode(prompt, on: runner) else { return nil }
        let parts =
            prompt.hasTimes ? parts(of: reply.ids, length) : [Part(reply.ids, from: 0, to: length, isClosed: false)]
        return Heard(prompt: prompt, reply: reply, parts: parts, length: length)
    }

    /// Splits a reply into segments at each pair of timestamps.
    private func parts(of ids: [Int], _ length: Int) -> [Part] {
        let (firstTime, step) = (recipe.tokens.firstTime, recipe.vectorSamples)
        let cuts = ids.indices.dropFirst().filter { min(ids[$0 - 1], ids[$0]) >= firstTime }
        return zip([0] + cuts, cuts + [ids.count]).filter { $0 < $1 }.map { start, stop in
            let isClosed = stop - start > 1 && ids[stop - 1] >= firstTime
            let end = isClosed ? min((ids[stop - 1] - firstTime) * step, length) : length
            return Part(ids[start..<stop], from: max(0, ids[start] - firstTime) * step, to: end, isClosed: isClosed)
        }
    }

    func textIDs(of part: Part) -> [Int] { part.ids.filter { $0 < recipe.tokens.end } }

    /// Times the words of each part, from the window's start.
    func words(in heard: Heard, on runner: isolated Runner) async throws -> [[Transcript.Word]] {
        let opening = recipe.opening(
            in: heard.prompt.language, translating: options.translates == true, withTimes: false)
        let spoken = heard.parts.map { (start: seconds($0.span.start), ids: textIDs(of: $0)) }
        return try await WordTimer(recipe: recipe, tokenizer: tokenizer, length: heard.length)
            .words(of: spoken, after: opening, heard.prompt.encoded, in: decoder.session, on: runner)
    }

    /// Returns the segments of the parts that are `kept`, in the window's time. Their text may prompt the next.
    func segments(of heard: Heard, kept: Range<Int>? = nil, on runner: isolated Runner) async throws
        -> [Transcript.Segment]
    {
        let (reply, kept) = (heard.reply, kept ?? heard.parts.indices)
        let words = options.timesWords && !kept.isEmpty ? try await words(in: heard, on: runner) : nil
        let all = kept.map { (index: Int) -> Transcript.Segment in
            let part = heard.parts[index]
            return Transcript.Segment(
                start: seconds(part.span.start), end: seconds(part.span.end), text: decoder.text(of: part.ids),
                language: recipe.languages[heard.prompt.language]?.name, tokens: part.ids,
                stopReason: part.isClosed ? .endOfSequence : reply.stopReason, confidence: reply.confidence
            ).with(words?[index])
        }
        let segments = all.filter { !$0.text.isEmpty || $0.stopReason != .endOfSequence }
        let isTrusted = reply.confidence.temperature <= recipe.fallback.promptTemperature
        earlier = isTrusted ? (earlier + segments.flatMap(\.tokens)).suffix(promptRoom) : []
        return segments
    }
}
