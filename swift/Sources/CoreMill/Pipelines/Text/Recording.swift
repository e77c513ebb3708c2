import Foundation

extension ModelBundle {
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
        return try await record(to: folder, maxTokens: maxTokens, on: runner) { recorder, _ in
            try recorder.describe(prompt)
            return encoded
        }
    }

    /// Records the reply to the prompt that `prepare` makes.
    func record(
        to folder: URL, maxTokens: Int, on runner: isolated Runner,
        prepare: @Sendable (Recorder, isolated Runner) throws -> EncodedPrompt
    ) async throws -> Generation {
        try manifest.requireLogits(for: "A recording")
        let (session, recorder) = (Session(), try Recorder(folder: folder, for: manifest))
        let prompt = try prepare(recorder, runner)
        (recorder.index.promptIDs, session.listener) = (prompt.ids, recorder.add)
        session.waitsForPrefill = true
        var options = GenerationOptions(maxTokens: maxTokens)
        options.speculates = false
        do {
            let reply = try await generator.reply(
                to: prompt, options: options, in: session, on: runner, scored: recorder.add)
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
