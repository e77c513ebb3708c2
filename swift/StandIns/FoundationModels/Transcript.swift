// A stand-in for the part of Apple's FoundationModels that the bridge calls. Its declarations are those of Apple's
// reference for iOS 27, as apple/coreai-models (CoreAILanguageModel.swift) and ml-explore/mlx-swift-lm
// (Libraries/MLXFoundationModels) use them.

import Foundation

public struct GeneratedContent: Sendable, Equatable {
    public let jsonString: String

    init(unchecked json: String) { jsonString = json }
}

/// Apple's is made by `@Generable`, or decoded from its JSON schema.
public struct GenerationSchema: Sendable, Codable {
    private indirect enum Node: Sendable {
        case leaf(any Codable & Sendable)
        case array([GenerationSchema])
        case object([String: GenerationSchema])
    }

    private let node: Node

    public init(from decoder: any Decoder) throws {
        let leaves: [any (Codable & Sendable).Type] = [Bool.self, Int.self, Double.self, String.self]
        if let leaf = leaves.lazy.compactMap({ try? $0.init(from: decoder) }).first {
            node = .leaf(leaf)
        } else {
            node = try (try? [Self](from: decoder)).map(Node.array) ?? .object(.init(from: decoder))
        }
    }

    public func encode(to encoder: any Encoder) throws {
        switch node {
        case .leaf(let value): try value.encode(to: encoder)
        case .array(let items): try items.encode(to: encoder)
        case .object(let members): try members.encode(to: encoder)
        }
    }
}

public struct Transcript: Sendable, RandomAccessCollection {
    public enum Entry: Sendable {
        case instructions(Instructions)
        case prompt(Prompt)
        case toolCalls(ToolCalls)
        case toolOutput(ToolOutput)
        case response(Response)
        case reasoning(Reasoning)
    }

    public enum Segment: Sendable {
        case text(TextSegment)
        case structure(StructuredSegment)
        case attachment(AttachmentSegment)
    }

    public struct TextSegment: Sendable {
        public var content: String

        public init(id: String = UUID().uuidString, content: String) { self.content = content }
    }

    public struct StructuredSegment: Sendable {
        public var content: GeneratedContent
    }

    /// Apple's holds an image, which needs Core Image.
    public struct AttachmentSegment: Sendable {}

    public struct Instructions: Sendable {
        public var segments: [Segment]
    }

    public struct Prompt: Sendable {
        public var segments: [Segment]
    }

    public struct Response: Sendable {
        public var segments: [Segment]
    }

    public struct Reasoning: Sendable {
        public var segments: [Segment]
    }

    public struct ToolDefinition: Sendable {
        public var name, description: String
        public var parameters: GenerationSchema
    }

    public struct ToolCall: Sendable {
        public var id, toolName: String
        public var arguments: GeneratedContent
    }

    public struct ToolCalls: Sendable, RandomAccessCollection {
        let calls: [ToolCall]

        public var startIndex: Int { 0 }
        public var endIndex: Int { calls.count }
        public subscript(position: Int) -> ToolCall { calls[position] }
    }

    public struct ToolOutput: Sendable {
        public var id, toolName: String
        public var segments: [Segment]
    }

    var entries: [Entry]

    public init(entries: some Sequence<Entry> = []) { self.entries = Array(entries) }

    public var startIndex: Int { 0 }
    public var endIndex: Int { entries.count }
    public subscript(index: Int) -> Entry { entries[index] }
}
