import Foundation

/// Runs a reply's calls of the tools that have bodies.
struct Toolbox {
    private let tools: [Tool]

    init(_ tools: [Tool]) { self.tools = tools }

    /// Returns whether the calls can all be answered here. If one is the app's to run, it gets them all.
    func canRun(_ calls: [ToolCall]) -> Bool {
        let ownedByApp = tools.filter { $0.bind == nil }.map(\.name)
        return ownedByApp.count < tools.count && !calls.contains { ownedByApp.contains($0.name) }
    }

    /// Runs the calls in order, up to the first that throws or is cancelled. Each gets a result, whether it ran or not.
    func run(_ calls: [ToolCall], each: (Message) -> Void) async -> (results: [Message], failure: (any Error)?) {
        var (results, failure) = ([Message](), (any Error)?.none)
        for call in calls {
            var text = "Error: this call was not run."
            if failure == nil && Task.isCancelled { failure = CancellationError() }
            if failure == nil {
                do {
                    text = try await result(of: call)
                } catch {
                    failure = error
                    text =
                        "Error: "
                        + (error is CancellationError ? "this call was cancelled." : error.localizedDescription)
                }
            }
            results.append(.tool(text, answering: call))
            each(results[results.count - 1])
        }
        return (results, failure)
    }

    /// The model's own mistakes come back to it as results, so that it can try again.
    private func result(of call: ToolCall) async throws -> String {
        guard let bind = tools.first(where: { $0.name == call.name })?.bind else {
            return "Error: there is no tool \(call.name). The tools are \(tools.map(\.name).joined(separator: ", "))."
        }
        let work: @Sendable () async throws -> String
        do {
            work = try bind(call.arguments)
        } catch {
            return
                "Error: the arguments are not valid: \((error as? DecodingError)?.place ?? error.localizedDescription)."
        }
        return try await work()
    }
}
