/// A whole reply.
public struct Generation: Sendable, Equatable, Codable {
    /// Why a reply ended.
    public enum StopReason: String, Sendable, Codable {
        /// The model ended it.
        case endOfSequence = "eos"
        /// The reply reached ``GenerationOptions/maxTokens``.
        case maxTokens = "max_tokens"
        /// The context is full.
        case context
        /// One of the options' stop strings came.
        case stop
        /// The model waits for the results of its tool calls.
        case toolCalls = "tool_calls"
        /// The task or the stream was cancelled.
        case cancelled
    }

    /// A token's log-probability, before any bias, penalty or temperature.
    public struct Logprob: Sendable, Equatable, Codable {
        /// The token's id.
        public let id: Int
        /// The natural logarithm of its probability.
        public let logprob: Double
        /// The best tokens in its place, best first.
        public let top: [Logprob]

        /// Creates a log-probability, as for a preview or a test.
        public init(id: Int, logprob: Double, top: [Logprob] = []) {
            (self.id, self.logprob, self.top) = (id, logprob, top)
        }
    }

    /// The answer, without thinking, tool calls or a stop string.
    public var text = ""
    /// What the model thought before it answered.
    public var reasoning: String?
    /// What the model asks the app to run.
    public var toolCalls: [ToolCall] = []
    /// The results of the tools that a chat ran in this turn, before this reply. Each has the call that it answers.
    public var toolResults: [Message] = []
    /// Every id that was chosen, with the end token if there was one.
    public var tokens: [Int] = []
    /// The decode steps that it took: one for each token, less one for each proposal that was right.
    public var steps = 0
    /// The log-probability of each of `tokens`, if the options ask for them.
    public var logprobs: [Logprob] = []
    /// Why it ended.
    public var stopReason = StopReason.cancelled
    /// The number of tokens in the prompt.
    public var promptTokens = 0
    /// How many of the prompt's tokens the KV cache already held.
    public var cachedTokens = 0
    /// How many of a chat's messages were left out of this reply's prompt, to make room. They stay in its history.
    public var droppedMessages = 0
    /// The time of the prefill, until the first token's logits.
    public var promptDuration = Duration.zero
    /// The time of decoding, after the prefill.
    public var decodeDuration = Duration.zero

    /// Creates a reply, as for a preview or a test. Set the other values as properties.
    public init(
        text: String = "", reasoning: String? = nil, toolCalls: [ToolCall] = [], tokens: [Int] = [],
        stopReason: StopReason = .endOfSequence
    ) {
        (self.text, self.reasoning, self.toolCalls) = (text, reasoning, toolCalls)
        (self.tokens, self.stopReason) = (tokens, stopReason)
    }

    /// The reply as a message, to add to a conversation.
    public var message: Message { .assistant(text, reasoning: reasoning, toolCalls: toolCalls) }
}
