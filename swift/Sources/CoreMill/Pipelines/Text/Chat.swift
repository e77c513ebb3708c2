import Synchronization

/// A conversation that keeps its history and its KV cache, so that a turn feeds only what is new.
///
/// Turns run one at a time, in the order of the calls. One that fails leaves the history as it was.
public final class Chat: Sendable {
    private let bundle: ModelBundle
    private let options: GenerationOptions
    private let history: Mutex<[Message]>
    let session = Session()
    private let turns = TaskQueue()

    init(_ bundle: ModelBundle, messages: [Message], options: GenerationOptions) {
        (self.bundle, self.options) = (bundle, options)
        history = Mutex(messages)
    }

    /// What the model still sees. When the context fills, the oldest turns go, and system messages stay.
    public var messages: [Message] { history.withLock { $0 } }

    /// The whole reply to the user's text.
    public func send(_ text: String, options: GenerationOptions? = nil) async throws -> Generation {
        try await send([.user(text)], options: options)
    }

    /// The whole reply to any messages, such as the results of tool calls.
    public func send(_ messages: [Message], options: GenerationOptions? = nil) async throws -> Generation {
        try await stream(messages, options: options).wholeResult()
    }

    /// The reply to the user's text as it comes. If it is cancelled, the history keeps what was said.
    public func stream(_ text: String, options: GenerationOptions? = nil) -> TextStream {
        stream([.user(text)], options: options)
    }

    /// The reply to any messages as it comes.
    public func stream(_ new: [Message], options given: GenerationOptions? = nil) -> TextStream {
        let options = given ?? options
        return TextStream(after: turns) { [self] emit in
            let all = messages + new
            let (kept, prompt) = try fitting(all, options: options)
            var reply = try await bundle.generator.reply(
                to: prompt, options: options, in: session, on: bundle.generator.runner, emit: emit)
            if !reply.tokens.isEmpty {
                reply.droppedMessages = all.count - kept.count
                let answer = Message.assistant(reply.text, reasoning: reply.reasoning, toolCalls: reply.toolCalls)
                history.withLock { $0 = kept + [answer] }
            }
            return reply
        }
    }

    /// Forgets all but the system messages, once the turns that were started have ended.
    public func reset() async {
        _ = await turns.add { [self] in history.withLock { $0.removeAll { $0.role != .system } } }.result
    }

    /// Drops whole turns, oldest first, until the reply has room. The last turn always stays.
    private func fitting(_ messages: [Message], options: GenerationOptions) throws -> ([Message], EncodedPrompt) {
        let room = min(max(options.maxTokens ?? .max, 0), bundle.contextLength / 4)
        var kept = messages
        while true {
            let prompt = try bundle.generator.encode(.messages(kept), options: options)
            let first = kept.firstIndex { $0.role != .system } ?? kept.count
            guard prompt.ids.count + room > bundle.contextLength,
                let next = kept.indices.first(where: { $0 > first && kept[$0].role == .user })
            else { return (kept, prompt) }
            kept = kept[..<next].filter { $0.role == .system } + kept[next...]
        }
    }
}
