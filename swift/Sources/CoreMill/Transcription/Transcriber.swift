import Compression
import Foundation

/// One pipeline's way from the sound of one recording to its text.
protocol Transcriber: AnyObject {
    var rules: SpeechRules { get }
    /// Gathers the stretches that it hears together.
    var packer: Packer { get }

    /// Transcribes all of the sound, and gives `found` each segment in order.
    func transcribe(all samples: [Float], on runner: isolated Runner, found: (Transcript.Segment) -> Void) async throws

    /// Transcribes the next stretches of speech, which `packer` gathered.
    func transcribe(_ pack: [Stretch], on runner: isolated Runner) async throws -> [Transcript.Segment]

    /// Makes what transcribes this recording live.
    func makeListener() -> any Listener

    /// Makes the prompt for one short clip, with no timestamps asked for.
    func prompt(for samples: [Float], on runner: isolated Runner, listener: Plan.Listener?) throws -> EncodedPrompt
}

extension Transcriber {
    /// Transcribes the speech that the detector finds, and gives `found` each segment in order.
    fileprivate func transcribe(
        speechIn samples: [Float], by detector: VoiceDetector, on runner: isolated Runner,
        found: (Transcript.Segment) -> Void
    ) async throws {
        var (packer, rest) = (packer, samples[...])
        var finder = StretchFinder(detector, rules, isLive: false, longest: packer.longest)
        while !rest.isEmpty {
            var ended = try await finder.read(rest.prefix(VoiceDetector.block))
            rest = rest.dropFirst(VoiceDetector.block)
            if rest.isEmpty, let last = finder.finish() { ended.append(last) }
            for pack in packer.add(ended, isLast: rest.isEmpty) {
                try await transcribe(pack, on: runner).forEach(found)
            }
        }
    }
}

extension ModelBundle {
    /// Transcribes a recording of any length.
    /// - Parameters:
    ///   - samples: One channel. If their peak passes 1, they are scaled by it.
    ///   - sampleRate: Their rate, in hertz.
    ///   - options: The language, and how to decode.
    ///   - onSegment: Gets each segment as soon as it is known, on any thread.
    /// - Returns: The segments, with their times.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func transcribe(
        _ samples: [Float], sampleRate: Int = Transcript.sampleRate, options: Transcript.Options = .init(),
        onSegment: @escaping @Sendable (Transcript.Segment) -> Void = { _ in }
    ) async throws -> Transcript {
        let samples = try samples.asSpeech(from: sampleRate)
        let (model, route) = try await chosenModel(for: samples, asked: options.route)
        var transcript = try await model.runner.perform { runner in
            let transcriber = try model.transcriber(options)
            var segments: [Transcript.Segment] = []
            func found(_ segment: Transcript.Segment) {
                segments.append(segment)
                onSegment(segment)
            }

            if options.detectsVoice {
                let detector = try await VoiceDetector(of: model, isOn: true)
                try await transcriber.transcribe(speechIn: samples, by: detector, on: runner, found: found)
            } else {
                try await transcriber.transcribe(all: samples, on: runner, found: found)
            }
            return Transcript(segments: segments, duration: seconds(samples.count))
        }
        transcript.route = route
        return transcript
    }

    func transcriber(_ options: Transcript.Options) throws -> any Transcriber {
        guard (0...1).contains(options.temperature), options.maxTokens ?? 1 >= 1 else {
            throw CoreMillError.invalidInput("The option temperature must be from 0 to 1, and maxTokens 1 or more.")
        }
        return try Pipelines.transcriber(for: self, options)
    }

    /// Returns the model for a recording, or for live sound if `samples` is nil, with the route that led to it.
    func chosenModel(for samples: [Float]?, asked: String?) async throws -> (ModelBundle, Transcript.Route?) {
        guard let routes = manifest.routes, let last = routes.last else {
            guard asked == nil else { throw manifest.cannot("take a route, as it has one model") }
            return (self, nil)
        }
        var route = Transcript.Route(name: asked ?? last, probability: nil)
        if asked == nil, let samples { route = try await Pipelines.route(for: samples, in: self) }
        guard routes.contains(route.name) else {
            throw CoreMillError.invalidInput("There is no route \(route.name). Choose from \(routes).")
        }
        return (try await model(of: route.name), route)
    }

    /// Transcribes a short clip greedily, and saves every call to Core ML for `coremill diagnose`.
    ///
    /// The clip is at ``Transcript/sampleRate``. No timestamps are asked for, and no token is suppressed.
    @discardableResult
    public func record(transcribing samples: [Float], language: String? = nil, to folder: URL, maxTokens: Int = 4)
        async throws -> Generation
    {
        guard manifest.routes?.isEmpty ?? true else { throw manifest.cannot("record its calls") }
        let samples = try samples.scaledAsSound()
        let options = Transcript.Options(language: language)
        _ = try transcriber(options)  // so that a refusal leaves no folder
        return try await record(to: folder, maxTokens: maxTokens, on: runner) { recorder, runner in
            try recorder.describe(samples, language: language)
            return try self.transcriber(options).prompt(for: samples, on: runner, listener: recorder.add)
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

extension String {
    /// How much zlib shrinks the text. Apple's encoder leaves out the six bytes of header and checksum.
    var compressionRatio: Double {
        let bytes = Array(utf8)
        guard !bytes.isEmpty else { return 0 }
        let room = 2 * bytes.count + 64
        var packed = [UInt8](repeating: 0, count: room)
        return Double(bytes.count)
            / Double(compression_encode_buffer(&packed, room, bytes, bytes.count, nil, COMPRESSION_ZLIB) + 6)
    }
}
