/// A reply's text as it comes. No piece ends within a character's bytes.
///
/// The work starts at once. It stops before the next step when the stream is cancelled or released, or when the task
/// that reads it is cancelled.
public struct TextStream: AsyncSequence, Sendable {
    /// Something that a reply adds.
    public enum Event: Sendable, Equatable {
        /// A piece of the answer.
        case text(String)
        /// A piece of the model's thinking.
        case reasoning(String)
        /// A call, once the reply that makes it has ended.
        case toolCall(ToolCall)
        /// The result of a tool that a chat ran. The events of the next reply follow the last one.
        case toolResult(Message)
    }

    /// Gives the pieces of the answer.
    public struct Iterator: AsyncIteratorProtocol {
        fileprivate var events: AsyncThrowingStream<Event, any Error>.Iterator

        /// Waits for the next piece.
        public mutating func next() async throws -> String? {
            while let event = try await events.next() {
                if case .text(let piece) = event { return piece }
            }
            return nil
        }
    }

    /// The text, with the thinking and the tools' calls and results. Read either these or the stream itself.
    public let events: AsyncThrowingStream<Event, any Error>
    private let task: Task<Generation, any Error>

    /// `work` gets a function to which it gives each event.
    init(
        after queue: TaskQueue,
        events work: @escaping @Sendable (_ emit: @escaping @Sendable (Event) -> Void) async throws -> Generation
    ) {
        let (events, continuation) = AsyncThrowingStream.makeStream(of: Event.self)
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
        (self.events, self.task) = (events, task)
    }

    /// `work` gets a function to which it gives each piece of text.
    init(_ work: @escaping @Sendable (_ emit: @escaping @Sendable (String) -> Void) async throws -> Generation) {
        self.init(after: TaskQueue(), events: { emit in try await work { emit(.text($0)) } })
    }

    /// Returns an iterator over the pieces. Only one task may read them.
    public func makeAsyncIterator() -> Iterator { Iterator(events: events.makeAsyncIterator()) }

    /// Waits for the end. After a cancellation it gives what was made, with the stop reason `cancelled`.
    public func result() async throws -> Generation {
        defer { withExtendedLifetime(events) {} }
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

extension Generator {
    /// Generates a reply in `session`, and gives each of its events to `emit`.
    func reply(
        to prompt: EncodedPrompt, options: GenerationOptions, in session: Session, on runner: Runner,
        events emit: @escaping @Sendable (TextStream.Event) -> Void
    ) async throws -> Generation {
        let reply = try await reply(
            to: prompt, options: options, in: session, on: runner, think: { emit(.reasoning($0)) },
            emit: { emit(.text($0)) })
        for call in reply.toolCalls { emit(.toolCall(call)) }
        return reply
    }
}
