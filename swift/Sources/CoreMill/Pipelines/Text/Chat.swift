import Synchronization

/// A conversation that keeps its history and its KV cache, so that a turn feeds only what is new.
///
/// Turns run one at a time, in the order of the calls. One that fails leaves the history as it was.
/// The options that are set for a turn replace the chat's own for that turn, and the chat's others still apply.
public final class Chat: Sendable {
    private let bundle: ModelBundle
    private let options: GenerationOptions
    private let history: Mutex<History>
    let session = Session()
    private let turns = TaskQueue()

    init(_ bundle: ModelBundle, messages: [Message], options: GenerationOptions) {
        (self.bundle, self.options) = (bundle, options)
        history = Mutex(History(messages))
    }

    /// The whole history. When the context fills, the oldest turns leave only the prompt, and system messages stay.
    public var messages: [Message] { history.withLock { $0.messages } }

    /// Sends the user's text, and returns the whole reply.
    public func send(_ text: String, options: GenerationOptions? = nil) async throws -> Generation {
        try await send([.user(text)], options: options)
    }

    /// Sends any messages, such as the results of tool calls, and returns the whole reply.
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
        return TextStream(after: turns) { [self] emit in
            let (prompt, turnCount, dropped) = try fit(new, options: options)
            var reply = try await bundle.generator.reply(
                to: prompt, options: options, in: session, on: bundle.runner, emit: emit)
            if !reply.tokens.isEmpty {
                reply.droppedMessages = dropped
                let answer = Message.assistant(reply.text, reasoning: reply.reasoning, toolCalls: reply.toolCalls)
                history.withLock {
                    $0.append(new + [answer])
                    $0.keptTurns = turnCount
                }
            }
            return reply
        }
    }

    /// Forgets all but the system messages, once the turns that were started have ended.
    public func reset() async {
        _ = await turns.add { [self] in history.withLock { $0 = History($0.messages.filter { $0.role == .system }) } }
            .result
    }

    /// Encodes the most recent turns that leave room for a reply, and counts the messages that are left out.
    private func fit(_ new: [Message], options: GenerationOptions) throws -> (EncodedPrompt, turns: Int, dropped: Int) {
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
        return (
            try prompt(of: count), count, history.messages.count + new.count - history.recent(count, adding: new).count
        )
    }
}
