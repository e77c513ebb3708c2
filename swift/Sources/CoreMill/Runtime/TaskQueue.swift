import Synchronization

/// Runs async work in the order that it was added, one at a time. An actor would let another call in at each `await`.
final class TaskQueue: Sendable {
    private let last = Mutex<Task<Void, Never>?>(nil)

    /// `work` runs even if its task is cancelled while it waits, and should check for that.
    func add<Result: Sendable>(_ work: @escaping @Sendable () async throws -> Result) -> Task<Result, any Error> {
        last.withLock { last in
            let task = Task { [before = last] in
                await before?.value
                return try await work()
            }
            last = Task { _ = await task.result }
            return task
        }
    }

    func run<Result: Sendable>(_ work: @escaping @Sendable () async throws -> Result) async throws -> Result {
        try await add(work).valuePassingOnCancellation
    }
}

extension Task where Failure == any Error {
    /// Its value. If the caller is cancelled while it waits, so is this task.
    var valuePassingOnCancellation: Success {
        get async throws {
            try await withTaskCancellationHandler {
                try await value
            } onCancel: {
                cancel()
            }
        }
    }
}
