// The SDKs before 27 have FoundationModels, but not `LanguageModel`. With them this module is empty.
#if os(Linux) || canImport(FoundationModels, _version: 2)
    import CoreMill
    import FoundationModels

    /// A bundle as a model for Apple's `LanguageModelSession`.
    ///
    /// Each request brings the whole transcript, and the bundle feeds only what its last call's KV cache lacks.
    @available(iOS 27, macOS 27, visionOS 27, *)
    public struct CoreMillLanguageModel: LanguageModel {
        /// The bundle that answers.
        public let bundle: ModelBundle
        /// The options of every reply. What a session's own options set replaces them.
        public var options: CoreMill.GenerationOptions

        /// Wraps a loaded bundle.
        public init(_ bundle: ModelBundle, options: CoreMill.GenerationOptions = .init()) {
            (self.bundle, self.options) = (bundle, options)
        }

        /// What the bundle can do. A model that was not trained for tools calls one only when that is required.
        public var capabilities: LanguageModelCapabilities {
            let own = bundle.info.capabilities
            let all: [(capability: LanguageModelCapabilities.Capability, isThere: Bool)] = [
                (.guidedGeneration, own.contains(.schemas)), (.toolCalling, !own.isDisjoint(with: [.tools, .schemas])),
                (.reasoning, own.contains(.thinking)), (.vision, own.contains(.pictures)),
            ]
            return LanguageModelCapabilities(all.filter(\.isThere).map(\.capability))
        }

        /// The key of the session's executor. All models share one, as it holds nothing.
        public var executorConfiguration: Executor.Configuration { .init() }

        /// Answers a session's requests.
        public struct Executor: LanguageModelExecutor {
            /// The executor has nothing to configure.
            public struct Configuration: Hashable, Sendable {}

            /// Creates an executor.
            public init(configuration: Configuration) {}

            /// Starts to warm the bundle up. An error shows at the first request.
            public func prewarm(model: CoreMillLanguageModel, transcript: FoundationModels.Transcript) {
                Task { try? await model.bundle.prewarm() }
            }

            /// Generates one reply into the channel. The session runs any tools that it calls.
            public func respond(
                to request: LanguageModelExecutorGenerationRequest, model: CoreMillLanguageModel,
                streamingInto channel: LanguageModelExecutorGenerationChannel
            ) async throws {
                let (messages, options) = try model.translate(request)
                let stream = model.bundle.stream(.messages(messages), options: options)
                do {
                    for try await event in stream.events { await Self.send(event, to: channel) }
                } catch CoreMillError.contextFull(let needed, let context) {
                    let cause = CoreMillError.contextFull(needed: needed, context: context).errorDescription ?? ""
                    throw LanguageModelError.contextSizeExceeded(
                        .init(contextSize: context, tokenCount: needed, debugDescription: cause))
                }
                let reply = try await stream.result()
                if reply.stopReason == .cancelled { throw CancellationError() }
                // The session takes unfinished JSON too, so a cut value would pass for a whole one.
                if options.jsonSchema != nil || options.toolChoice == .required,
                    ![.endOfSequence, .toolCalls].contains(reply.stopReason)
                {
                    throw CoreMillError.incomplete(partial: JSONValue(partial: reply.text), reason: reply.stopReason)
                }
                let thought = try model.bundle.tokenizer?.count(reply.reasoning ?? "") ?? 0
                await channel.send(
                    .response(
                        action: .updateUsage(
                            input: .init(totalTokenCount: reply.promptTokens, cachedTokenCount: reply.cachedTokens),
                            output: .init(totalTokenCount: reply.tokens.count, reasoningTokenCount: thought))))
            }

            private static func send(_ event: TextStream.Event, to channel: LanguageModelExecutorGenerationChannel)
                async
            {
                switch event {
                case .text(let piece): await channel.send(.response(action: .appendText(piece, tokenCount: 1)))
                case .reasoning(let piece): await channel.send(.reasoning(action: .appendText(piece, tokenCount: 1)))
                case .toolCall(let call):
                    let json = call.arguments.description
                    await channel.send(
                        .toolCalls(
                            action: .toolCall(
                                id: call.id, name: call.name, action: .appendArguments(json, tokenCount: 1))))
                case .toolResult: break
                }
            }
        }
    }
#endif
