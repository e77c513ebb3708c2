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

    /// Returns an iterator over the pieces. Only one task may read them.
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
