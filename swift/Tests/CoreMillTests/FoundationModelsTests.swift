#if os(Linux)
    import CoreMillFoundationModels
    import Foundation
    import Testing

    @testable import CoreMill
    @testable import FoundationModels

    /// The bridge, under a stand-in for Apple's session.
    struct FoundationModelsTests {
        private struct Weather: FoundationModels.Tool {
            let name = "weather", description = "Today's"
            let parameters: GenerationSchema
            let seen = Log<String>()

            func call(arguments: GeneratedContent) -> String {
                seen.add(arguments.jsonString)
                return "Rain"
            }
        }

        private static let trip = """
            {"type": "object", "title": "T", "additionalProperties": false, "required": ["to", "days"],
             "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 7}, "to": {"enum": ["Oslo"]}},
             "x-order": ["to", "days"]}
            """

        private func schema(_ json: String = trip) throws -> GenerationSchema {
            try JSONDecoder().decode(GenerationSchema.self, from: Data(json.utf8))
        }

        private func refusal(_ work: () async throws -> Any) async -> LanguageModelError? {
            await #expect(throws: LanguageModelError.self) { _ = try await work() }
        }

        @Test func aSessionGetsTheBundlesReplyAndReusesItsCache() async throws {
            let bundle = try await load("tools")
            let session = LanguageModelSession(model: CoreMillLanguageModel(bundle), instructions: "Rules")
            let chat = bundle.makeChat(system: "Rules")
            let modes: [(FoundationModels.GenerationOptions, CoreMill.GenerationOptions)] = [
                (.init(samplingMode: .greedy, temperature: 2), .init()),
                (.init(samplingMode: .random(top: 40, seed: 3)), .init(temperature: 1, topK: 40, seed: 3)),
                (
                    .init(samplingMode: .random(probabilityThreshold: 0.9, seed: 4), temperature: 2),
                    .init(temperature: 2, topP: 0.9, seed: 4)
                ),
            ]
            for (var apples, var ours) in modes {
                (apples.maximumResponseTokens, ours.maxTokens) = (6, 6)
                let (text, expected) = (
                    try await session.respond(to: "Hi", options: apples).content,
                    try await chat.send("Hi", options: ours)
                )
                let usage = try #require(session.usages.last)
                #expect(text == expected.text && usage.output.totalTokenCount == expected.tokens.count)
                #expect(
                    usage.input.totalTokenCount == expected.promptTokens
                        && usage.input.cachedTokenCount == expected.cachedTokens)
            }
            #expect(session.usages.count == 3)
        }

        @Test func aSessionRunsAToolAndTheModelSeesItsResult() async throws {
            let (bundle, tool) = (try await load("tools"), Weather(parameters: try schema(#"{"type": "object"}"#)))
            let said = #"<think>Hm</think>So<tool_call>{"name": "weather", "arguments": {"to": "Oslo"}}</tool_call>"#
            let model = CoreMillLanguageModel(
                bundle, options: try CoreMill.GenerationOptions().saying([said, "Wet"], in: bundle))
            #expect(
                [.toolCalling, .reasoning, .guidedGeneration, .vision].map(model.capabilities.contains) == [
                    true, true, true, false,
                ])
            let session = LanguageModelSession(model: model, tools: [tool])
            #expect(try await session.respond(to: "Rain?").content == "Wet" && tool.seen.values == [#"{"to": "Oslo"}"#])
            let call = ToolCall(id: "", name: "weather", arguments: ["to": "Oslo"])
            let prompt = try bundle.encode(
                .messages([.user("Rain?"), .assistant("So", toolCalls: [call]), .tool("Rain", answering: call)]),
                options: .init(tools: [.init(name: "weather", description: "Today's", parameters: ["type": "object"])]))
            #expect(await bundle.withSession { $0.ids }.starts(with: prompt))
            #expect(session.usages[0].output.reasoningTokenCount == 2)
        }

        @Test func aGenerablesSchemaHoldsARandomModel() async throws {
            let model = CoreMillLanguageModel(try await load("tools"))
            let sessions = [true, false].map { _ in LanguageModelSession(model: model) }
            for (session, isShown) in zip(sessions, [true, false]) {
                let json = try await session.respond(to: "Go", schema: schema(), includeSchemaInPrompt: isShown).content
                    .jsonString
                #expect(json.hasMatch(of: #"\A\{"to": "Oslo", "days": [1-7]\}\z"#))
            }
            #expect(sessions[0].usages[0].input.totalTokenCount > sessions[1].usages[0].input.totalTokenCount + 100)
            await #expect(throws: CoreMillError.incomplete(partial: ["to": "O"], reason: .maxTokens)) {
                _ = try await sessions[1].respond(to: "Go", schema: schema(), options: .init(maximumResponseTokens: 9))
            }
        }

        @Test func whatCannotBeDoneGetsApplesErrors() async throws {
            let model = CoreMillLanguageModel(try await load("llama-state"))
            let (session, weather) = (LanguageModelSession(model: model), Weather(parameters: try schema()))
            let attached = FoundationModels.Transcript(entries: [.prompt(.init(segments: [.attachment(.init())]))])
            let request = LanguageModelExecutorGenerationRequest(
                transcript: attached, enabledToolDefinitions: [], generationOptions: .init(), contextOptions: .init())
            guard
                case .contextSizeExceeded(let size) = await refusal({
                    try await session.respond(to: String(repeating: "a", count: 50))
                }),
                case .unsupportedGenerationGuide(let guide) = await refusal({
                    try await session.respond(to: "a", schema: schema(#"{"pattern": "a"}"#))
                }),
                case .unsupportedCapability(let lack) = await refusal({
                    try await LanguageModelSession(model: model, tools: [weather]).respond(to: "a")
                }),
                case .unsupportedTranscriptContent = await refusal({
                    try await CoreMillLanguageModel.Executor(configuration: model.executorConfiguration)
                        .respond(to: request, model: model, streamingInto: .init())
                })
            else { throw CoreMillError.invalidInput("Another error was thrown.") }
            #expect(size.contextSize == 44 && size.tokenCount > 50)
            #expect(guide.debugDescription.contains("pattern") && lack.capability == .toolCalling)
        }
    }
#endif
