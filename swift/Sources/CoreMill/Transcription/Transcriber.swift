import Compression
import Foundation

/// One pipeline's way from sound to text.
protocol Transcriber: Sendable {
    /// Transcribes a recording, and gives `found` each segment in order.
    func transcribe(_ samples: [Float], on runner: isolated Runner, found: (Transcript.Segment) -> Void) async throws

    /// Makes the prompt for one short clip, with no timestamps asked for.
    func prompt(for samples: [Float], on runner: isolated Runner, listener: Plan.Listener?) throws -> EncodedPrompt
}

extension ModelBundle {
    /// Transcribes a recording of any length.
    /// - Parameters:
    ///   - samples: One channel at ``Transcript/sampleRate``. If their peak passes 1, they are scaled by it.
    ///   - options: The language, and how to decode.
    ///   - onSegment: Gets each segment as soon as it is known, on any thread.
    /// - Returns: The segments, with their times.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func transcribe(
        _ samples: [Float], options: Transcript.Options = .init(),
        onSegment: @escaping @Sendable (Transcript.Segment) -> Void = { _ in }
    ) async throws -> Transcript {
        let samples = try samples.scaledAsSound()
        if manifest.routes?.isEmpty == false || options.route != nil {
            var rest = options
            let route = try await route(for: samples, asked: rest.route.take())
            var transcript = try await model(of: route.name).transcribe(samples, options: rest, onSegment: onSegment)
            transcript.route = route
            return transcript
        }
        guard (0...1).contains(options.temperature), options.maxTokens ?? 1 >= 1 else {
            throw CoreMillError.invalidInput("The option temperature must be from 0 to 1, and maxTokens 1 or more.")
        }
        let transcriber = try Pipelines.transcriber(for: self, options)
        return try await runner.perform { runner in
            var segments: [Transcript.Segment] = []
            try await transcriber.transcribe(samples, on: runner) {
                segments.append($0)
                onSegment($0)
            }
            return Transcript(segments: segments, duration: seconds(samples.count))
        }
    }

    private func route(for samples: [Float], asked: String?) async throws -> Transcript.Route {
        guard let routes = manifest.routes, !routes.isEmpty else {
            throw manifest.cannot("take a route, as it has one model")
        }
        guard let asked else { return try await Pipelines.route(for: samples, in: self) }
        guard routes.contains(asked) else {
            throw CoreMillError.invalidInput("There is no route \(asked). Choose from \(routes).")
        }
        return Transcript.Route(name: asked, probability: nil)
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
        let transcriber = try Pipelines.transcriber(for: self, .init(language: language))
        return try await record(to: folder, maxTokens: maxTokens, on: runner) { recorder, runner in
            try recorder.describe(samples, language: language)
            return try transcriber.prompt(for: samples, on: runner, listener: recorder.add)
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
