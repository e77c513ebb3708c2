/// A whole reply.
public struct Generation: Sendable {
    /// Why a reply ended.
    public enum StopReason: String, Sendable {
        /// The model ended it.
        case endOfSequence = "eos"
        case maxTokens = "max_tokens"
        /// The context is full.
        case context
        /// One of the options' stop strings came.
        case stop
        /// The model waits for the results of its tool calls.
        case toolCalls = "tool_calls"
        case cancelled
    }

    /// A token's log-probability, before any bias, penalty or temperature.
    public struct Logprob: Sendable {
        /// The token.
        public let id: Int
        /// Its natural logarithm.
        public let logprob: Double
        /// The best tokens in its place, best first.
        public let top: [Logprob]
    }

    /// The answer, without thinking, tool calls or a stop string.
    public internal(set) var text = ""
    /// What the model thought before it answered.
    public internal(set) var reasoning: String?
    /// What the model asks the app to run.
    public internal(set) var toolCalls: [ToolCall] = []
    /// Every id that was chosen, with the end token if there was one.
    public internal(set) var tokens: [Int] = []
    /// One for each of `tokens`, if the options ask for them.
    public internal(set) var logprobs: [Logprob] = []
    /// Why it ended.
    public internal(set) var stopReason = StopReason.cancelled
    /// The prompt's length.
    public internal(set) var promptTokens = 0
    /// How many of the prompt's tokens the cache already held.
    public internal(set) var cachedTokens = 0
    /// How many old messages a chat dropped, to make room for this reply.
    public internal(set) var droppedMessages = 0
    /// Until the first token's scores.
    public internal(set) var promptDuration = Duration.zero
    /// From then on.
    public internal(set) var decodeDuration = Duration.zero
}

/// A reply's text as it comes. No piece ends within a character's bytes.
///
/// The work starts at once. It stops before the next step when the stream is cancelled or released, or when the task
/// that reads it is cancelled.
public struct TextStream: AsyncSequence, Sendable {
    private let pieces: AsyncThrowingStream<String, any Error>
    private let task: Task<Generation, any Error>

    /// `work` gets a function to which it gives each piece.
    init(
        after queue: TaskQueue = TaskQueue(),
        _ work: @escaping @Sendable (_ emit: @escaping @Sendable (String) -> Void) async throws -> Generation
    ) {
        let (pieces, continuation) = AsyncThrowingStream.makeStream(of: String.self)
        let task = queue.add {
            do {
                let generation = try await work { continuation.yield($0) }
                continuation.finish()
                return generation
            } catch {
                continuation.finish(throwing: error)
                throw error
            }
        }
        continuation.onTermination = { if case .cancelled = $0 { task.cancel() } }
        (self.pieces, self.task) = (pieces, task)
    }

    /// Only one task may read the pieces.
    public func makeAsyncIterator() -> AsyncThrowingStream<String, any Error>.Iterator { pieces.makeAsyncIterator() }

    /// Waits for the end. After a cancellation it gives what was made, with the stop reason `cancelled`.
    public func result() async throws -> Generation {
        defer { withExtendedLifetime(pieces) {} }
        return try await task.valuePassingOnCancellation
    }

    /// Stops before the next step.
    public func cancel() { task.cancel() }

    /// For a caller that gets no pieces, a cancellation is an error.
    func wholeResult() async throws -> Generation {
        let generation = try await result()
        if generation.stopReason == .cancelled { throw CancellationError() }
        return generation
    }
}
