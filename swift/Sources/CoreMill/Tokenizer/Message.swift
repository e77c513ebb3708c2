/// What a model is asked to continue. A string literal is a user's message.
public enum Prompt: Sendable, Equatable, Codable, ExpressibleByStringInterpolation {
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
    public enum Role: String, Sendable, Codable {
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

    /// Creates a message. ``user(_:pictures:)`` and its like are shorter.
    public init(
        role: Role, content: String, pictures: [RGBImage] = [], reasoning: String? = nil, toolCalls: [ToolCall] = [],
        answeredCall: ToolCall? = nil
    ) {
        (self.role, self.content, self.pictures) = (role, content, pictures)
        (self.reasoning, self.toolCalls, self.answeredCall) = (reasoning, toolCalls, answeredCall)
    }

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

extension Message: Codable {
    private enum CodingKeys: CodingKey {
        case role, content, pictures, reasoning, toolCalls, answeredCall
    }

    /// Decodes a message. Only `role` and `content` are needed.
    public init(from decoder: any Decoder) throws {
        let fields = try decoder.container(keyedBy: CodingKeys.self)
        try self.init(
            role: fields.decode(Role.self, forKey: .role), content: fields.decode(String.self, forKey: .content),
            pictures: fields.decodeIfPresent([RGBImage].self, forKey: .pictures) ?? [],
            reasoning: fields.decodeIfPresent(String.self, forKey: .reasoning),
            toolCalls: fields.decodeIfPresent([ToolCall].self, forKey: .toolCalls) ?? [],
            answeredCall: fields.decodeIfPresent(ToolCall.self, forKey: .answeredCall))
    }
}
