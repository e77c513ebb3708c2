/// Transcribes one recording with Whisper: all of it by a sliding window, or its speech in packed ones.
///
/// Its methods run on the runner, one at a time.
final class WhisperTranscriber: Transcriber, @unchecked Sendable {
    /// The most of one stretch's speech that may have no text.
    private static let mostUnheard = 2 * Transcript.sampleRate
    private static let (shortestHalved, longSegment, longestWord) = (8.0, 8.0, 1.5)  // seconds

    let reader: WindowReader
    let rules: SpeechRules
    let languages = LanguageTracker()

    private var recipe: WhisperRecipe { reader.recipe }
    var packer: Packer { Packer(longest: recipe.windowSamples, overLongPauses: reader.options.writesTimes) }

    init(_ bundle: ModelBundle, _ options: Transcript.Options) throws {
        reader = try WindowReader(bundle, options)
        rules = try (reader.recipe.speech ?? SpeechRules()).checked()
    }

    func makeListener() -> any Listener { WhisperListener(self) }

    func prompt(for samples: [Float], on runner: isolated Runner, listener: Plan.Listener?) throws -> EncodedPrompt {
        guard samples.count <= recipe.windowSamples else {
            throw CoreMillError.invalidInput(
                "One window holds \(seconds(recipe.windowSamples)) s. Give a shorter clip.")
        }
        let ids = recipe.opening(in: reader.language ?? "en", translating: false, withTimes: false)
        return EncodedPrompt(
            ids: ids, reply: .text, conditioning: try reader.encode(samples[...], on: runner, listener: listener))
    }

    func transcribe(all samples: [Float], on runner: isolated Runner, found: (Transcript.Segment) -> Void) async throws
    {
        var (rest, language) = (samples[...], reader.language)
        while !rest.isEmpty {
            // With no times to go back to, a window ends at a pause.
            let longest = recipe.windowSamples
            let window = reader.options.writesTimes ? rest.prefix(longest) : rest.piece(ofAtMost: longest)
            let prompt = try await reader.prompt(for: reader.encode(window, on: runner), in: language, on: runner)
            guard var heard = try await reader.hear(prompt, length: window.count, on: runner) else {
                rest = rest.dropFirst(window.count)
                continue
            }
            // The next window hears an unfinished last part again, and the sound after a reply that was cut short.
            if heard.parts.last?.isClosed == false, let before = heard.parts.dropLast().last {
                (heard.parts, heard.length) = (heard.parts.dropLast(), before.span.end)
            } else if let last = heard.parts.last, last.isClosed, heard.reply.stopReason != .endOfSequence {
                heard.length = last.span.end
            }
            heard.parts.removeAll { [length = heard.length] in $0.span.start >= length }
            for segment in try await reader.segments(of: heard, on: runner) {
                found(segment.shifted(by: rest.startIndex))
            }
            (rest, language) = (rest.dropFirst(max(1, heard.length)), prompt.language)
        }
    }

    func transcribe(_ pack: [Stretch], on runner: isolated Runner) async throws -> [Transcript.Segment] {
        let window = PackedWindow(pack)
        let encoded = try reader.encode(window.samples[...], on: runner)
        var runs: [LanguageTracker.Run] = [(reader.language, pack)]
        if reader.language == nil {
            // With the other stretches hidden, a guess costs one token and no pass of the encoder.
            runs = try await languages.runs(of: pack, on: runner) { index in
                let others = window.spans.indices.filter { $0 != index ?? $0 }.map { window.spans[$0] }
                return try await reader.decoder.guess(
                    others.isEmpty ? encoded : recipe.hiding(others, in: encoded), on: runner)
            }
        }
        var found: [Transcript.Segment] = []
        for (language, run) in runs {
            found += try await transcribe(run, in: language, encoded: runs.count == 1 ? encoded : nil, on: runner)
        }
        return found
    }

    /// Returns the spans of the window that have their text.
    private func written(in window: PackedWindow, _ heard: WindowReader.Heard, on runner: isolated Runner) async throws
        -> [SampleSpan]
    {
        var (spans, words) = ([SampleSpan](), [[Transcript.Word]]())
        for (index, part) in heard.parts.enumerated() {
            let duration = seconds(window.spans.reduce(0) { $0 + max(0, part.span.overlap($1)) })
            let tokens = reader.textIDs(of: part).count
            let isWhole = part.isClosed || heard.reply.stopReason == .endOfSequence
            guard tokens > 0, isWhole, !isSparse(tokens: tokens, seconds: duration) else { continue }
            guard duration >= Self.longSegment, reader.canTimeWords else {
                spans.append(part.span)
                continue
            }
            // A long segment can hide a lost sentence. The alignment then puts all of that on one word, or on none.
            if words.isEmpty { words = try await reader.words(in: heard, on: runner) }
            spans += words[index].map {
                SampleSpan(start: sampleCount(max($0.start, $0.end - Self.longestWord)), end: sampleCount($0.end))
            }
        }
        return spans
    }

    /// Returns the first stretch that lacks its text, or that a segment reaches across a long pause.
    private func firstFault(in window: PackedWindow, _ heard: WindowReader.Heard, on runner: isolated Runner)
        async throws
        -> Int?
    {
        let written = try await written(in: window, heard, on: runner)
        let covered = window.spans.map { span in written.reduce(0) { $0 + max(0, $1.overlap(span)) } }
        let spoken = heard.parts.filter { !reader.textIDs(of: $0).isEmpty }
        let bridged = Set(spoken.flatMap { window.owners(of: $0.span).dropFirst() })
        let stretches = window.stretches
        return stretches.indices.first { index in
            let length = stretches[index].offset - stretches[index].onset
            let isApart =
                bridged.contains(index) && stretches[index].onset - stretches[index - 1].offset > Packer.longPause
            return isApart || length - covered[index] > min(Self.mostUnheard, length * 3 / 4)
        }
    }

    /// Transcribes stretches that fit one window. From the first fault on, they are heard again in smaller ones.
    func transcribe(
        _ stretches: [Stretch], in language: String?, encoded: Conditioning? = nil, on runner: isolated Runner
    )
        async throws -> [Transcript.Segment]
    {
        var (found, again, spoken) = try await hear(stretches, in: language, encoded: encoded, on: runner)
        for rest in again where !rest.isEmpty { found += try await transcribe(rest, in: spoken, on: runner) }
        return found
    }

    private func hear(_ stretches: [Stretch], in language: String?, encoded: Conditioning?, on runner: isolated Runner)
        async throws -> (found: [Transcript.Segment], again: [[Stretch]], language: String)
    {
        let window = PackedWindow(stretches)
        let encoded = try encoded ?? reader.encode(window.samples[...], on: runner)
        let prompt = try await reader.prompt(for: encoded, in: language, on: runner)
        var heard = try await reader.hear(prompt, length: window.samples.count, on: runner)
        let fault = if let heard { try await firstFault(in: window, heard, on: runner) } else { Int?.some(0) }
        heard?.parts.removeAll { $0.span.start >= window.samples.count }
        let owners = heard?.parts.map { window.owners(of: $0.span) } ?? []
        var (good, again) = (stretches.count, [[Stretch]]())
        if let fault, stretches.count > 1 {
            // Back to a pause that no segment runs across.
            good = owners.reversed().reduce(fault) { $1.contains($0) ? $1.lowerBound : $0 }
            again = [Array(stretches[good..<max(fault, 1)]), Array(stretches[max(fault, 1)...])]
        } else if fault != nil, heard != nil, stretches[0].duration >= Self.shortestHalved {
            (good, again) = (0, stretches[0].halves.map { [$0] })
        }
        guard let heard, good > 0 else { return ([], again, prompt.language) }
        let kept = 0..<owners.filter { $0.lowerBound < good }.count
        return (try await reader.segments(of: heard, kept: kept, on: runner).map(window.placed), again, prompt.language)
    }
}

extension WhisperRecipe {
    /// Leaves the vectors of some spans of samples out of the encoder's results. The rest repeat to fill the gap.
    fileprivate func hiding(_ spans: [SampleSpan], in encoded: Conditioning) throws -> Conditioning {
        let vectors = windowFrames / framesPerVector
        let starts = [0] + spans.map { $0.end / vectorSamples }
        let runs = zip(starts, spans.map { $0.start / vectorSamples } + [vectors]).filter { $0 < $1 }
        guard !runs.isEmpty else { return encoded }
        var given = encoded.given
        for (key, source) in encoded.given {
            let width = key == "encoded" ? 1 : source.shape.last ?? 1  // of one vector
            guard source.count.isMultiple(of: vectors * width) else {
                throw CoreMillError.damagedBundle("The result \(key) does not have the recipe's count of vectors.")
            }
            let target = try Tensor(shape: source.shape, scalar: source.scalar)
            target.write { writer in
                for base in stride(from: 0, to: source.count, by: vectors * width) {
                    var (filled, index) = (0, 0)
                    while filled < vectors {
                        let (start, stop) = runs[index % runs.count]
                        let count = min(stop - start, vectors - filled)
                        writer.copy(count * width, of: source, from: base + start * width, to: base + filled * width)
                        (filled, index) = (filled + count, index + 1)
                    }
                }
            }
            given[key] = target
        }
        return Conditioning(given: given)
    }
}
