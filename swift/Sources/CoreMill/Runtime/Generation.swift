/// A whole reply.
public struct Generation: Sendable {
    /// Why a reply ended.
    public enum StopReason: String, Sendable {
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
    public struct Logprob: Sendable {
        /// The token's id.
        public let id: Int
        /// The natural logarithm of its probability.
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
    /// The log-probability of each of `tokens`, if the options ask for them.
    public internal(set) var logprobs: [Logprob] = []
    /// Why it ended.
    public internal(set) var stopReason = StopReason.cancelled
    /// The number of tokens in the prompt.
    public internal(set) var promptTokens = 0
    /// How many of the prompt's tokens the KV cache already held.
    public internal(set) var cachedTokens = 0
    /// How many of a chat's messages were left out of this reply's prompt, to make room. They stay in its history.
    public internal(set) var droppedMessages = 0
    /// The time of the prefill, until the first token's logits.
    public internal(set) var promptDuration = Duration.zero
    /// The time of decoding, after the prefill.
    public internal(set) var decodeDuration = Duration.zero
}
