/// Apple's has associated types for its arguments and its output. These are the ones that need no macro.
public protocol Tool: Sendable {
    var name: String { get }
    var description: String { get }
    var parameters: GenerationSchema { get }

    func call(arguments: GeneratedContent) async throws -> String
}

/// Keeps a transcript, asks the model's executor, and runs the tools that it calls until it calls none.
public final class LanguageModelSession {
    public struct Response<Content> {
        public let content: Content
    }

    private typealias Channel = LanguageModelExecutorGenerationChannel

    public private(set) var transcript: Transcript
    /// Each usage that the executor reported.
    private(set) var usages: [LanguageModelExecutorGenerationChannel.Usage] = []
    private let tools: [any Tool]
    private let ask: (LanguageModelExecutorGenerationRequest, Channel) async throws -> Void

    public init<Model: LanguageModel>(model: Model, tools: [any Tool] = [], instructions: String? = nil) {
        self.tools = tools
        transcript = Transcript(entries: [.instructions(.init(segments: Self.segments(instructions ?? "")))])
        ask = { request, channel in
            let executor = try Model.Executor(configuration: model.executorConfiguration)
            try await executor.respond(to: request, model: model, streamingInto: channel)
        }
    }

    public func respond(to prompt: String, options: GenerationOptions = .init()) async throws -> Response<String> {
        Response(content: try await answer(prompt, schema: nil, options, ContextOptions()))
    }

    public func respond(
        to prompt: String, schema: GenerationSchema, includeSchemaInPrompt: Bool = true,
        options: GenerationOptions = .init()
    ) async throws -> Response<GeneratedContent> {
        let context = ContextOptions(includeSchemaInPrompt: includeSchemaInPrompt)
        return Response(content: .init(unchecked: try await answer(prompt, schema: schema, options, context)))
    }

    private static func segments(_ text: String) -> [Transcript.Segment] {
        text.isEmpty ? [] : [.text(.init(content: text))]
    }

    private func answer(
        _ prompt: String, schema: GenerationSchema?, _ options: GenerationOptions, _ context: ContextOptions
    )
        async throws -> String
    {
        var entries = transcript.entries + [.prompt(.init(segments: Self.segments(prompt)))]
        let definitions = tools.map {
            Transcript.ToolDefinition(name: $0.name, description: $0.description, parameters: $0.parameters)
        }
        while true {
            let channel = Channel()
            let request = LanguageModelExecutorGenerationRequest(
                transcript: Transcript(entries: entries), enabledToolDefinitions: definitions, schema: schema,
                generationOptions: options, contextOptions: context)
            try await ask(request, channel)
            let sent = channel.box.sent.withLock { $0 }
            usages += sent.usage
            if !sent.reasoning.isEmpty { entries.append(.reasoning(.init(segments: Self.segments(sent.reasoning)))) }
            let value = Transcript.Segment.structure(.init(content: .init(unchecked: sent.text)))
            if !sent.text.isEmpty {
                entries.append(.response(.init(segments: schema == nil ? Self.segments(sent.text) : [value])))
            }
            guard !sent.calls.isEmpty else {
                transcript = Transcript(entries: entries)
                return sent.text
            }
            entries.append(.toolCalls(.init(calls: sent.calls)))
            for call in sent.calls {
                let output = try await tools.first { $0.name == call.toolName }?.call(arguments: call.arguments)
                entries.append(
                    .toolOutput(.init(id: call.id, toolName: call.toolName, segments: Self.segments(output ?? ""))))
            }
        }
    }
}
