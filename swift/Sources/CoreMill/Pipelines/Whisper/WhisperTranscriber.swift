/// Transcribes with Whisper, moving its window over a recording by the timestamps that it writes.
struct WhisperTranscriber: Transcriber {
    /// A segment's ids, and its samples in the window.
    private struct Stretch {
        let ids: [Int]
        var span: SampleSpan
        let isClosed: Bool
    }

    private let recipe: WhisperRecipe
    private let tokenizer: any TextTokenizer
    private let options: Transcript.Options
    private let language: String?
    private let promptRoom: Int
    private let contextIDs: [Int]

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
        guard try !options.timesWords || !WordTimer.keys(in: manifest).isEmpty else {
            throw CoreMillError.invalidInput("This bundle gives no word times, as it has no alignment heads.")
        }
        (self.recipe, tokenizer, self.options) = (recipe, try bundle.neededTokenizer(), options)
        language = try options.languageCode(among: recipe.languages.mapValues(\.name)) ?? recipe.language
        promptRoom = manifest.context / 2 - 1
        let context = options.context?.trimmed ?? ""
        contextIDs = context.isEmpty ? [] : try tokenizer.encodeWithoutTags(" " + context)
        guard contextIDs.count <= promptRoom else {
            throw CoreMillError.invalidInput(
                "The context text has \(contextIDs.count) tokens, and this model takes \(promptRoom). Shorten it.")
        }
    }

    /// Runs the audio encoder on a window. It takes the log-mel features, or makes them from the samples.
    private func encode(_ window: ArraySlice<Float>, on runner: isolated Runner, listener: Plan.Listener? = nil) throws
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

    func prompt(for samples: [Float], on runner: isolated Runner, listener: Plan.Listener?) throws -> EncodedPrompt {
        guard samples.count <= recipe.windowSamples else {
            throw CoreMillError.invalidInput(
                "One window holds \(seconds(recipe.windowSamples)) s. Give a shorter clip.")
        }
        let ids = recipe.opening(in: language ?? "en", translating: false, withTimes: false)
        return EncodedPrompt(
            ids: ids, reply: .text, conditioning: try encode(samples[...], on: runner, listener: listener))
    }

    func transcribe(_ samples: [Float], on runner: isolated Runner, found: (Transcript.Segment) -> Void) async throws {
        var decoder = WhisperDecoder(recipe: recipe, tokenizer: tokenizer, options: options)
        var (rest, language, earlier, saferEnd) = (samples[...], language, [Int](), Int?.none)
        while !rest.isEmpty {
            // With no times to go back to, a window ends at a pause.
            let longest = saferEnd ?? recipe.windowSamples
            let window = options.writesTimes ? rest.prefix(longest) : rest.piece(ofAtMost: longest)
            let sounds = window.sounds(by: recipe.silence)
            if saferEnd.take() == nil, let silence = silence(before: sounds, in: window) {
                rest = rest.dropFirst(silence)
                continue
            }
            let encoded = try encode(window, on: runner)
            let spoken = if let language { language } else { try await decoder.language(of: encoded, on: runner) }
            let prompt = contextIDs + earlier.suffix(options.carriesText ? promptRoom - contextIDs.count : 0)
            guard let reply = try await decoder.decode(encoded, after: prompt, in: spoken, on: runner) else {
                rest = rest.dropFirst(window.count)
                continue
            }
            var (stretches, length) = finished(in: reply, length: window.count)
            if options.writesTimes {
                saferEnd = SampleSpan.saferEnd(
                    for: stretches.map(\.span), among: sounds, accounted: length, slip: recipe.silence.slip)
                if saferEnd != nil { continue }
                stretches.removeAll { $0.span.start >= length }
                for index in stretches.indices {
                    stretches[index].span = stretches[index].span.tightened(to: sounds, slip: recipe.silence.slip)
                }
            }

            var segments = stretches.map {
                Transcript.Segment(
                    start: seconds(rest.startIndex + $0.span.start), end: seconds(rest.startIndex + $0.span.end),
                    text: decoder.text(of: $0.ids), language: recipe.languages[spoken]?.name, tokens: $0.ids,
                    stopReason: $0.isClosed ? .endOfSequence : reply.stopReason, confidence: reply.confidence)
            }.filter { !$0.text.isEmpty || $0.stopReason != .endOfSequence }
            if options.timesWords, !segments.isEmpty {
                let opening = recipe.opening(in: spoken, translating: options.translates == true, withTimes: false)
                let timer = WordTimer(recipe: recipe, tokenizer: tokenizer, samples: window.prefix(length).indices)
                segments = try await timer.timed(segments, after: opening, encoded, in: decoder.session, on: runner)
            }
            segments.forEach(found)
            let isTrusted = reply.confidence.temperature <= recipe.fallback.promptTemperature
            earlier = isTrusted ? (earlier + segments.flatMap(\.tokens)).suffix(promptRoom) : []
            (rest, language) = (rest.dropFirst(max(1, length)), spoken)
        }
    }

    /// Returns the samples to skip: a silent window, or an opening silence longer than the first timestamp can tell.
    private func silence(before sounds: [SampleSpan], in window: ArraySlice<Float>) -> Int? {
        guard let first = sounds.first?.start else { return window.count }
        return options.writesTimes && first > recipe.latestFirstTime * recipe.vectorSamples ? first : nil
    }

    /// Splits a reply at pairs of timestamps, and returns how many of the window's samples the parts account for.
    private func finished(in reply: WhisperDecoder.Reply, length: Int) -> ([Stretch], Int) {
        let (ids, firstTime) = (reply.ids, recipe.tokens.firstTime)
        guard options.writesTimes else {
            return ([Stretch(ids: ids, span: SampleSpan(start: 0, end: length), isClosed: false)], length)
        }
        let cuts = ids.indices.dropFirst().filter { min(ids[$0 - 1], ids[$0]) >= firstTime }
        let stretches = zip([0] + cuts, cuts + [ids.count]).filter { $0 < $1 }.map { start, stop in
            let isClosed = stop - start > 1 && ids[stop - 1] >= firstTime
            let end = isClosed ? min((ids[stop - 1] - firstTime) * recipe.vectorSamples, length) : length
            let span = SampleSpan(start: max(0, ids[start] - firstTime) * recipe.vectorSamples, end: end)
            return Stretch(ids: Array(ids[start..<stop]), span: span, isClosed: isClosed)
        }
        guard let last = stretches.last else { return ([], length) }
        if !last.isClosed, let before = stretches.dropLast().last {
            return (stretches.dropLast(), before.span.end)  // the last is heard again, in the next window
        }
        return (stretches, last.isClosed && reply.stopReason != .endOfSequence ? last.span.end : length)
    }
}
