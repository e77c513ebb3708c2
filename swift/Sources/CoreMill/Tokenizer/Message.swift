/// What a model is asked to continue. A string literal is a user's message.
public enum Prompt: Sendable, ExpressibleByStringInterpolation {
    /// A conversation, through the model's chat template. What its messages say stays text.
    case messages([Message])
    /// A text with no template, in which a special token's text is that token.
    case raw(String)
    /// Token ids, as they are.
    case tokens([Int])

    /// Makes a prompt of one message from the user, after a system message if there is one.
    public static func message(_ text: String, system: String? = nil) -> Prompt {
        .messages((system.map { [.system($0)] } ?? []) + [.user(text)])
    }

    /// Creates a prompt of one message from the user.
    public init(stringLiteral text: String) { self = .message(text) }
}

/// One turn of a conversation.
public struct Message: Sendable, Equatable {
    /// Who speaks.
    public enum Role: String, Sendable {
        /// The app's instructions.
        case system
        /// The person who chats.
        case user
        /// The model.
        case assistant
        /// A tool, with the result of a call.
        case tool
    }

    /// Who speaks.
    public var role: Role
    /// What is said, without thinking or tool calls.
    public var content: String
    /// The pictures that the user shows. They come before the text.
    public var pictures: [RGBImage] = []
    /// What the assistant thought first. Most templates leave it out of earlier turns.
    public var reasoning: String?
    /// What the assistant asks the app to run.
    public var toolCalls: [ToolCall] = []
    /// The call that a tool's result answers.
    public var answeredCall: ToolCall?
    /// The order of the pictures and texts, if this message was joined from several.
    var joinedParts: [Part]?

    /// A piece of the content: a text, or the place of the next of `pictures`.
    enum Part: Sendable, Equatable {
        case picture
        case text(String)
    }

    /// The content in the order in which the model sees it.
    var parts: [Part] { joinedParts ?? pictures.map { _ in Part.picture } + [Part.text(content)] }

    /// Makes a system message: instructions for the whole conversation.
    public static func system(_ content: String) -> Message { Message(role: .system, content: content) }

    /// Makes a user's message, with any pictures.
    public static func user(_ content: String, pictures: [RGBImage] = []) -> Message {
        Message(role: .user, content: content, pictures: pictures)
    }

    /// Makes an earlier reply of the assistant.
    public static func assistant(_ content: String, reasoning: String? = nil, toolCalls: [ToolCall] = []) -> Message {
        Message(role: .assistant, content: content, reasoning: reasoning, toolCalls: toolCalls)
    }

    /// Makes the message with a tool's result for `call`.
    public static func tool(_ content: String, answering call: ToolCall) -> Message {
        Message(role: .tool, content: content, answeredCall: call)
    }

    /// This value in OpenAI's shape, as chat templates read it. Pictures are left out.
    public var json: JSONValue {
        var members: [(key: String, value: JSONValue)] = [
            ("role", .string(role.rawValue)), ("content", .string(content)),
        ]
        if let reasoning { members.append(("reasoning_content", .string(reasoning))) }
        if !toolCalls.isEmpty { members.append(("tool_calls", .array(toolCalls.map(\.json)))) }
        if let answeredCall {
            members += [("tool_call_id", .string(answeredCall.id)), ("name", .string(answeredCall.name))]
        }
        return .object(members)
    }
}

/// A function that the model may ask the app to run.
public struct Tool: Sendable, Equatable {
    /// What the model calls it.
    public var name: String
    /// The description that tells the model when to use it.
    public var description: String
    /// A JSON schema of its arguments.
    public var parameters: JSONValue

    /// Describes a function. With no `parameters` it takes no arguments.
    public init(name: String, description: String, parameters: JSONValue = ["type": "object", "properties": [:]]) {
        (self.name, self.description, self.parameters) = (name, description, parameters)
    }

    /// This value in OpenAI's shape, as chat templates read it. Pictures are left out.
    public var json: JSONValue {
        [
            "type": "function",
            "function": ["name": .string(name), "description": .string(description), "parameters": parameters],
        ]
    }
}

/// The model's request to run a tool. Its name and arguments are the model's words, so check them before use.
public struct ToolCall: Sendable, Equatable, Identifiable {
    /// The id that ties the tool's result to this call.
    public var id: String
    /// The tool's name.
    public var name: String
    /// The arguments: a JSON object, typed by the tool's schema. An integer that `Int` cannot hold is a string.
    public var arguments: JSONValue

    /// Makes a call, as for a conversation that an app has stored.
    public init(id: String, name: String, arguments: JSONValue) {
        (self.id, self.name, self.arguments) = (id, name, arguments)
    }

    var json: JSONValue {
        ["id": .string(id), "type": "function", "function": ["name": .string(name), "arguments": arguments]]
    }
}
