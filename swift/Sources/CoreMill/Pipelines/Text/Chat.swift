import Synchronization

/// A conversation that keeps its history and its KV cache, so that a turn feeds only what is new.
///
/// Turns run one at a time, in the order of the calls. One that fails leaves the history as it was, unless it has
/// started a tool. The options that are set for a turn replace the chat's own for that turn, and its others still apply.
public final class Chat: Sendable, CacheHolder {
    /// The prompt of the most recent turns that leave room for a reply.
    struct Window {
        let prompt: EncodedPrompt
        let turns: Int
        /// The messages that are left out.
        let dropped: Int
    }

    /// What came back from the file, if the chat was resumed from one.
    public let resumption: Resumption?
    let bundle: ModelBundle
    let options: GenerationOptions
    let history: Mutex<History>
    /// The options of the prompt that the KV cache holds, whose tools and template variables are part of it.
    let latestOptions: Mutex<GenerationOptions>
    let session: Session
    let turns = TaskQueue()

    init(
        _ bundle: ModelBundle, history: History, options: GenerationOptions, session: Session = Session(),
        resumption: Resumption? = nil
    ) {
        (self.bundle, self.options, self.session, self.resumption) = (bundle, options, session, resumption)
        self.history = Mutex(history)
        latestOptions = Mutex(options)
        bundle.register(self)
    }

    /// The whole history. When the context fills, the oldest turns leave only the prompt, and system messages stay.
    public var messages: [Message] { history.withLock { $0.messages } }

    /// Sends the user's text, and returns the whole reply.
    public func send(_ text: String, options: GenerationOptions? = nil) async throws -> Generation {
        try await send([.user(text)], options: options)
    }

    /// Sends any messages, such as the results of tool calls, and returns the whole reply.
    ///
    /// If the model calls tools that have bodies, they run, and the reply is the one that follows their results.
    /// - Throws: ``CoreMillError``, `CancellationError`, or what a tool's body throws.
    public func send(_ messages: [Message], options: GenerationOptions? = nil) async throws -> Generation {
        try await stream(messages, options: options).wholeResult()
    }

    /// Sends the user's text, and streams the reply. If it is cancelled, the history keeps what was said.
    public func stream(_ text: String, options: GenerationOptions? = nil) -> TextStream {
        stream([.user(text)], options: options)
    }

    /// Sends any messages, and streams the reply.
    public func stream(_ new: [Message], options given: GenerationOptions? = nil) -> TextStream {
        let options = given.map(options.overridden) ?? options
        return TextStream(after: turns, events: { [self] in try await takeTurn(new, options: options, emit: $0) })
    }

    /// Forgets all but the system messages, once the turns that were started have ended.
    public func reset() async {
        _ = await turns.add { [self] in
            history.withLock { $0 = History($0.messages.filter { $0.role == .system }) }
            latestOptions.withLock { $0 = options }
        }.result
    }

    /// Loads the model and reads the history, so that the next turn feeds only its own message.
    public func prewarm() async throws {
        try await turns.run { [self] in
            try await readHistory(on: bundle.runner)
            try await bundle.runner.perform { [self] runner in
                let length = runner.ladder.first { $0 > session.ids.count } ?? bundle.contextLength
                _ = try await runner.prefill(of: runner.step(for: length))
            }
        }
    }

    /// Frees the KV cache, once the turns that were started have ended. The next turn reads the history again.
    public func dropCache() {
        _ = turns.add { [self] in await bundle.runner.perform { _ in session.clear() } }
    }

    /// Replies, and goes on for as long as the model calls tools that can be run.
    private func takeTurn(
        _ new: [Message], options: GenerationOptions, emit: @escaping @Sendable (TextStream.Event) -> Void
    ) async throws -> Generation {
        var options = options
        let tools = Toolbox(options.shownTools)
        var reply = try await answer(new, options: options, emit: emit)
        for _ in 0..<options.maxToolRounds {
            guard reply.stopReason == .toolCalls, tools.canRun(reply.toolCalls) else { break }
            let (results, failure) = await tools.run(reply.toolCalls) { emit(.toolResult($0)) }
            history.withLock { $0.append(results) }
            reply.toolResults += results
            if let failure {
                guard Task.isCancelled else { throw failure }
                reply.stopReason = .cancelled
                break
            }
            if options.mustCall {
                let canChoose = try bundle.generator.choosesTools(with: options.templateVariables)
                options.toolChoice = canChoose ? .automatic : .never
            }
            let earlier = reply.toolResults
            reply = try await answer([], options: options, emit: emit)
            reply.toolResults = earlier
        }
        return reply
    }

    /// Generates one reply, and adds it to the history after `new`.
    private func answer(
        _ new: [Message], options: GenerationOptions, emit: @escaping @Sendable (TextStream.Event) -> Void
    ) async throws -> Generation {
        let window = try fit(new, options: options)
        var reply = try await bundle.generator.reply(
            to: window.prompt, options: options, in: session, on: bundle.runner, events: emit)
        guard !reply.tokens.isEmpty else { return reply }
        reply.droppedMessages = window.dropped
        latestOptions.withLock { $0 = options }
        history.withLock {
            $0.append(new + [reply.message])
            $0.keptTurns = window.turns
        }
        return reply
    }

    /// Feeds as much as every next prompt will start with.
    func readHistory(on runner: isolated Runner) async throws {
        let (history, options) = (history.withLock { $0 }, latestOptions.withLock { $0 })
        let window = try fit(history.sequel("a"), options: options)
        let other = try bundle.generator.encode(
            .messages(history.recent(window.turns, adding: history.sequel("1"))), options: options)
        // The last shared token may yet merge with the start of another text.
        let ids = Array(zip(window.prompt.ids, other.ids).prefix(while: ==).map(\.0).dropLast())
        let conditioning = try window.prompt.conditioning(for: session, on: runner)
        defer { session.rest() }
        try session.keepPrefix(of: window.prompt.ids[...], conditioning, on: runner)
        if session.ids.count < ids.count { try await session.start(ids, conditioning, on: runner) }
    }

    /// Encodes the most recent turns that leave room for a reply.
    func fit(_ new: [Message], options: GenerationOptions) throws -> Window {
        let history = history.withLock { $0 }
        let longest = bundle.contextLength - min(max(options.maxTokens ?? .max, 0), bundle.contextLength / 4)
        var prompts: [Int: EncodedPrompt] = [:]
        func prompt(of count: Int) throws -> EncodedPrompt {
            let prompt =
                try prompts[count]
                ?? bundle.generator.encode(.messages(history.recent(count, adding: new)), options: options)
            prompts[count] = prompt
            return prompt
        }
        let count = try history.turnCount(adding: new) { try prompt(of: $0).ids.count <= longest }
        let dropped = history.messages.count + new.count - history.recent(count, adding: new).count
        return Window(prompt: try prompt(of: count), turns: count, dropped: dropped)
    }
}
