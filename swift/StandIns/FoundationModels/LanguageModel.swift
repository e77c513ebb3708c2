// Apple's `respond` and `send` are also `nonisolated(nonsending)`, which Swift 6.0 cannot spell.

import Foundation
import Synchronization

public protocol LanguageModel: Sendable {
    associatedtype Executor: LanguageModelExecutor where Self == Executor.Model

    var capabilities: LanguageModelCapabilities { get }
    var executorConfiguration: Executor.Configuration { get }
}

/// Apple's `prewarm` has an empty default. This has none, so that a wrong signature does not compile.
public protocol LanguageModelExecutor: Sendable {
    associatedtype Model: LanguageModel
    associatedtype Configuration: Hashable, Sendable

    init(configuration: Configuration) throws
    func prewarm(model: Model, transcript: Transcript)
    func respond(
        to request: LanguageModelExecutorGenerationRequest, model: Model,
        streamingInto channel: LanguageModelExecutorGenerationChannel) async throws
}

public struct LanguageModelCapabilities: Sendable {
    public struct Capability: Sendable, Hashable {
        private let name: String

        public static var toolCalling: Self { Self(name: "toolCalling") }
        public static var reasoning: Self { Self(name: "reasoning") }
        public static var guidedGeneration: Self { Self(name: "guidedGeneration") }
        public static var vision: Self { Self(name: "vision") }
    }

    private let capabilities: [Capability]

    public init(_ capabilities: [Capability]) { self.capabilities = capabilities }

    public func contains(_ capability: Capability) -> Bool { capabilities.contains(capability) }
}

public struct GenerationOptions: Sendable {
    public struct SamplingMode: Sendable {
        public enum Kind: Sendable {
            case greedy
            case randomTopK(Int, seed: UInt64?)
            case randomProbabilityThreshold(Double, seed: UInt64?)
        }

        public let kind: Kind

        public static var greedy: Self { Self(kind: .greedy) }

        public static func random(top k: Int, seed: UInt64? = nil) -> Self { Self(kind: .randomTopK(k, seed: seed)) }

        public static func random(probabilityThreshold: Double, seed: UInt64? = nil) -> Self {
            Self(kind: .randomProbabilityThreshold(probabilityThreshold, seed: seed))
        }
    }

    public struct ToolCallingMode: Sendable, Equatable {
        private let name: String

        public static let allowed = Self(name: "allowed")
        public static let required = Self(name: "required")
        public static let disallowed = Self(name: "disallowed")
    }

    public var samplingMode: SamplingMode?
    public var temperature: Double?
    public var maximumResponseTokens: Int?
    public var toolCallingMode: ToolCallingMode?

    public init(samplingMode: SamplingMode? = nil, temperature: Double? = nil, maximumResponseTokens: Int? = nil) {
        (self.samplingMode, self.temperature) = (samplingMode, temperature)
        self.maximumResponseTokens = maximumResponseTokens
    }
}

public struct ContextOptions: Sendable {
    public enum ReasoningLevel: Sendable, Equatable {
        case light, moderate, deep
        case custom(String)
    }

    public var includeSchemaInPrompt: Bool?
    public var reasoningLevel: ReasoningLevel?
}

public struct LanguageModelExecutorGenerationRequest: Sendable {
    public var transcript: Transcript
    public var enabledToolDefinitions: [Transcript.ToolDefinition]
    public var schema: GenerationSchema?
    public var generationOptions: GenerationOptions
    public var contextOptions: ContextOptions
}

public struct LanguageModelExecutorGenerationChannel: Sendable {
    /// All that was sent for one request.
    struct Sent {
        var text = "", reasoning = ""
        var calls: [Transcript.ToolCall] = []
        var usage: [Usage] = []
    }

    final class Box: Sendable {
        let sent = Mutex(Sent())
    }

    typealias Change = @Sendable (inout Sent) -> Void

    public struct Usage: Sendable {
        public var input: Input
        public var output: Output

        public struct Input: Sendable {
            public var totalTokenCount, cachedTokenCount: Int

            public init(totalTokenCount: Int, cachedTokenCount: Int) {
                (self.totalTokenCount, self.cachedTokenCount) = (totalTokenCount, cachedTokenCount)
            }
        }

        public struct Output: Sendable {
            public var totalTokenCount, reasoningTokenCount: Int

            public init(totalTokenCount: Int, reasoningTokenCount: Int) {
                (self.totalTokenCount, self.reasoningTokenCount) = (totalTokenCount, reasoningTokenCount)
            }
        }
    }

    public struct Response: Sendable {
        public struct Action: Sendable {
            let change: Change

            public static func appendText(_ text: String, segmentID: String? = nil, tokenCount: Int) -> Self {
                Self { $0.text += text }
            }

            public static func updateUsage(input: Usage.Input, output: Usage.Output) -> Self {
                Self { $0.usage.append(Usage(input: input, output: output)) }
            }
        }
    }

    public struct Reasoning: Sendable {
        public struct Action: Sendable {
            let change: Change

            public static func appendText(_ text: String, segmentID: String? = nil, tokenCount: Int) -> Self {
                Self { $0.reasoning += text }
            }
        }
    }

    public struct ToolCalls: Sendable {
        public struct ToolCall: Sendable {
            public struct Action: Sendable {
                let json: String

                public static func appendArguments(_ content: String, tokenCount: Int) -> Self { Self(json: content) }
            }
        }

        public struct Action: Sendable {
            let change: Change

            public static func toolCall(id: String, name: String, action: ToolCall.Action) -> Self {
                Self { $0.calls.append(.init(id: id, toolName: name, arguments: .init(unchecked: action.json))) }
            }
        }
    }

    public struct Event: Sendable {
        let change: Change

        public static func response(entryID: String? = nil, action: Response.Action) -> Self {
            Self(change: action.change)
        }

        public static func reasoning(entryID: String? = nil, action: Reasoning.Action) -> Self {
            Self(change: action.change)
        }

        public static func toolCalls(entryID: String? = nil, action: ToolCalls.Action) -> Self {
            Self(change: action.change)
        }
    }

    let box = Box()

    public func send(_ event: Event) async { box.sent.withLock { event.change(&$0) } }
}

public enum LanguageModelError: LocalizedError {
    case contextSizeExceeded(ContextSizeExceeded)
    case unsupportedCapability(UnsupportedCapability)
    case unsupportedTranscriptContent(UnsupportedTranscriptContent)
    case unsupportedGenerationGuide(UnsupportedGenerationGuide)

    public struct ContextSizeExceeded: Sendable {
        public var contextSize, tokenCount: Int

        public init(contextSize: Int, tokenCount: Int, debugDescription: String, metadata: [String: any Sendable] = [:])
        {
            (self.contextSize, self.tokenCount) = (contextSize, tokenCount)
        }
    }

    public struct UnsupportedCapability: Sendable {
        public var capability: LanguageModelCapabilities.Capability

        public init(
            capability: LanguageModelCapabilities.Capability, debugDescription: String,
            metadata: [String: any Sendable] = [:]
        ) { self.capability = capability }
    }

    public struct UnsupportedTranscriptContent: Sendable {
        public var unsupportedContent: [Transcript.Entry]

        public init(
            unsupportedContent: [Transcript.Entry], debugDescription: String, metadata: [String: any Sendable] = [:]
        ) {
            self.unsupportedContent = unsupportedContent
        }
    }

    public struct UnsupportedGenerationGuide: Sendable {
        public var debugDescription: String

        public init(schemaName: String?, debugDescription: String, metadata: [String: any Sendable] = [:]) {
            self.debugDescription = debugDescription
        }
    }
}
