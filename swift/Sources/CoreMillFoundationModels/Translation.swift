#if os(Linux) || canImport(FoundationModels, _version: 2)
    import CoreMill
    import Foundation
    import FoundationModels

    @available(iOS 27, macOS 27, visionOS 27, *)
    extension CoreMillLanguageModel {
        /// Turns a request into messages and options, or refuses it with one of Apple's errors.
        func translate(_ request: LanguageModelExecutorGenerationRequest) throws -> (
            [Message], CoreMill.GenerationOptions
        ) {
            var messages = try Self.messages(in: request.transcript)
            var options = sampling(request.generationOptions)
            let own = bundle.info.capabilities
            if messages.contains(where: { !$0.pictures.isEmpty }), !own.contains(.pictures) {
                throw Self.lacking(.vision, "This bundle does not read pictures.")
            }
            if request.contextOptions.reasoningLevel != nil { options.templateVariables["enable_thinking"] = true }

            options.tools = try request.enabledToolDefinitions.map {
                CoreMill.Tool(name: $0.name, description: $0.description, parameters: try Self.json(of: $0.parameters))
            }
            let mode = request.generationOptions.toolCallingMode ?? .allowed
            options.toolChoice = mode == .required ? .required : mode == .disallowed ? .never : .automatic
            if !options.tools.isEmpty, options.toolChoice == .automatic, !own.contains(.tools) {
                throw Self.lacking(.toolCalling, "This model calls a tool only if the toolCallingMode is .required.")
            }

            guard let schema = try request.schema.map({ JSONSchema(try Self.json(of: $0)) }) else {
                return (messages, options)
            }
            do {
                try schema.check()
            } catch {
                throw LanguageModelError.unsupportedGenerationGuide(
                    .init(schemaName: schema.json["title"]?.stringValue, debugDescription: error.localizedDescription))
            }
            options.jsonSchema = schema
            if request.contextOptions.includeSchemaInPrompt ?? true,
                let last = messages.lastIndex(where: { $0.role == .user })
            {
                messages[last].content += "\n\nAnswer in JSON that follows this schema: \(schema.json)"
            }
            return (messages, options)
        }

        private func sampling(_ given: FoundationModels.GenerationOptions) -> CoreMill.GenerationOptions {
            var options = options
            options.maxTokens = given.maximumResponseTokens ?? options.maxTokens
            options.temperature = given.temperature ?? options.temperature
            guard let kind = given.samplingMode?.kind else { return options }
            if given.temperature == nil && options.temperature == 0 { options.temperature = 1 }
            if case .randomTopK(let count, let seed) = kind {
                (options.topK, options.topP, options.seed) = (count, 1, seed)
            } else if case .randomProbabilityThreshold(let share, let seed) = kind {
                (options.topK, options.topP, options.seed) = (nil, share, seed)
            } else {
                options.temperature = 0
            }
            return options
        }

        /// Keys are sorted, so that a schema gives the same prompt each time. Its `x-order` has the properties' order.
        private static func json(of schema: GenerationSchema) throws -> JSONValue { try JSONValue(encoding: schema) }

        private static func lacking(_ capability: LanguageModelCapabilities.Capability, _ cause: String) -> any Error {
            LanguageModelError.unsupportedCapability(.init(capability: capability, debugDescription: cause))
        }

        private static func messages(in transcript: FoundationModels.Transcript) throws -> [Message] {
            var messages: [Message] = []
            for entry in transcript {
                let next = try message(for: entry, after: messages)
                if next.role == .system && next.content.isEmpty { continue }  // instructions that only list tools
                guard next.role == .assistant, var reply = messages.last, reply.role == .assistant else {
                    messages.append(next)
                    continue
                }
                // One reply's thinking, text and calls are entries of their own.
                reply.content += next.content
                reply.reasoning = next.reasoning.map { (reply.reasoning ?? "") + $0 } ?? reply.reasoning
                reply.toolCalls += next.toolCalls
                messages[messages.count - 1] = reply
            }
            return messages
        }

        private static func message(for entry: FoundationModels.Transcript.Entry, after earlier: [Message]) throws
            -> Message
        {
            let unknown = LanguageModelError.unsupportedTranscriptContent(
                .init(unsupportedContent: [entry], debugDescription: "CoreMill cannot show this entry to a model."))
            func said(by role: Message.Role, _ segments: [FoundationModels.Transcript.Segment]) throws -> Message {
                var (message, texts) = (Message(role: role, content: ""), [String]())
                for segment in segments {
                    if case .text(let text) = segment {
                        texts.append(text.content)
                    } else if case .structure(let structure) = segment {
                        texts.append(structure.content.jsonString)
                    } else if role == .user, let picture = try picture(in: segment) {
                        message.pictures.append(picture)
                    } else {
                        throw unknown
                    }
                }
                message.content = texts.joined(separator: "\n")
                return message
            }

            switch entry {
            case .instructions(let instructions): return try said(by: .system, instructions.segments)
            case .prompt(let prompt): return try said(by: .user, prompt.segments)
            case .response(let response): return try said(by: .assistant, response.segments)
            case .reasoning(let thought):
                return .assistant("", reasoning: try said(by: .assistant, thought.segments).content)
            case .toolCalls(let calls):
                let made = try calls.map { call in
                    guard let arguments = JSONValue(parsing: call.arguments.jsonString) else { throw unknown }
                    return CoreMill.ToolCall(id: call.id, name: call.toolName, arguments: arguments)
                }
                return .assistant("", toolCalls: made)
            case .toolOutput(let output):
                let call = earlier.last { !$0.toolCalls.isEmpty }?.toolCalls.first { $0.id == output.id }
                return .tool(
                    try said(by: .tool, output.segments).content,
                    answering: call ?? CoreMill.ToolCall(id: output.id, name: output.toolName, arguments: [:]))
            @unknown default: throw unknown
            }
        }

        private static func picture(in segment: FoundationModels.Transcript.Segment) throws -> RGBImage? {
            #if canImport(CoreImage)
                if case .attachment(let attachment) = segment, case .image(let image) = attachment.content {
                    return try RGBImage(image.ciImage)
                }
            #endif
            return nil
        }
    }
#endif
