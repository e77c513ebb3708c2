import Foundation

/// How near this device comes to the logits that the bundle's self-test expects.
public struct SelfTestResult: Sendable {
    /// For each probed token, the RMS error of its best logits. It is infinite where a logit is not finite.
    public let errors: [Double]
    /// The most that an error may be.
    public let tolerance: Double

    /// Whether every error is within the tolerance.
    public var passed: Bool { errors.allSatisfy { $0 <= tolerance } }
}

extension ModelBundle {
    /// Replays the probe that `coremill convert --self-test` stored, to show whether this device runs the model right.
    public func selfTest() async throws -> SelfTestResult {
        if let routes = try manifest.recipes.router?.result.get().routes {
            var results: [SelfTestResult] = []
            for route in routes { results.append(try await model(of: route).selfTest()) }
            if let result = results.first(where: { !$0.passed }) ?? results.last { return result }
        }
        guard let test = manifest.selfTest else {
            throw CoreMillError.unsupported("This bundle has no self-test. Convert it with --self-test.")
        }
        let known = 0..<manifest.vocabulary
        guard test.ids.indices.contains(test.start), test.topIDs.count == test.ids.count - test.start,
            test.topIDs.map(\.count) == test.topLogits.map(\.count),
            test.topIDs.allSatisfy({ !$0.isEmpty && $0.allSatisfy(known.contains) })
        else { throw CoreMillError.damagedBundle("The self-test's expected logits do not fit its ids.") }

        return try await generator.runner.perform { runner in
            var (session, errors) = (Session(), [Double]())
            try session.check(test.ids, on: runner)
            session.conditioning = try runner.silentEncoder()
            try await session.prefill(test.ids[..<test.start], on: runner)
            for (id, (best, expected)) in zip(test.ids[test.start...], zip(test.topIDs, test.topLogits)) {
                try session.decode(id, on: runner)
                let squares = zip(best, expected).map { pow(Double(session.logits[$0]) - Double($1), 2) }
                let isFinite = session.logits.areAllBelow(.infinity, inMagnitude: true)
                errors.append(isFinite ? (squares.reduce(0, +) / Double(squares.count)).squareRoot() : .infinity)
            }
            return SelfTestResult(errors: errors, tolerance: test.tolerance)
        }
    }

    /// Generates greedily from an empty cache, and saves every call to Core ML for `coremill diagnose`.
    /// - Parameters:
    ///   - prompt: Best longer than one prefill block.
    ///   - folder: A new or empty folder.
    ///   - maxTokens: Each token adds its logits to the recording, so keep it small.
    /// - Returns: The reply.
    /// - Throws: ``CoreMillError``, or `CancellationError`. If the logits are not finite, the recording is still whole.
    @discardableResult
    public func record(_ prompt: Prompt, to folder: URL, maxTokens: Int = 4) async throws -> Generation {
        let encoded = try generator.encode(prompt, options: .init())
        return try await record(to: folder, maxTokens: maxTokens, on: generator.runner) { recorder, _ in
            try recorder.describe(prompt)
            return encoded
        }
    }

    /// The same for a short clip at ``Transcript/sampleRate``. No times are asked for, and no token is suppressed.
    @discardableResult
    public func record(transcribing samples: [Float], language: String? = nil, to folder: URL, maxTokens: Int = 4)
        async throws -> Generation
    {
        let listener = try listener(for: samples, .init(language: language))
        return try await record(to: folder, maxTokens: maxTokens, on: generator.runner) { recorder, runner in
            try recorder.describe(samples, language: language)
            return try listener.prompt(for: samples, on: runner, listener: recorder.add)
        }
    }

    private func record(
        to folder: URL, maxTokens: Int, on runner: isolated Runner,
        prepare: @Sendable (Recorder, isolated Runner) throws -> EncodedPrompt
    ) async throws -> Generation {
        let (session, recorder) = (Session(), try Recorder(folder: folder, for: manifest))
        let prompt = try prepare(recorder, runner)
        (recorder.index.promptIDs, session.listener) = (prompt.ids, recorder.add)
        do {
            let reply = try await generator.reply(
                to: prompt, options: .init(maxTokens: maxTokens), in: session, on: runner, scored: recorder.add)
            try Task.checkCancellation()
            recorder.index.tokens = reply.tokens
            try recorder.finish()
            return reply
        } catch CoreMillError.notFinite {
            recorder.index.tokens = Array(session.ids.dropFirst(prompt.ids.count))
            try recorder.finish()
            throw CoreMillError.notFinite
        }
    }
}

extension Runner {
    /// A decoder that attends over an encoder is probed with that encoder's results for inputs of zero.
    fileprivate func silentEncoder() throws -> Conditioning {
        guard case .windowed? = try? manifest.recipes.audio?.result.get() else { return Conditioning() }
        var zeros: [String: [Float]] = [:]
        for port in try manifest.plan(named: "audio").calls.flatMap({ try manifest.function($0).inputs }) {
            if case .given(let key) = port.role {
                zeros[key] = Array(repeating: 0, count: elementCount(of: port.shape) ?? 0)
            }
        }
        return Conditioning(given: try run("audio", given: zeros).tensors)
    }
}
