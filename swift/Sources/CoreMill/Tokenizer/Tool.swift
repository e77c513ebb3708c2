/// A function that the model may ask for. A ``Chat`` runs one that has a body, and hands the calls of others to the app.
public struct Tool: Sendable {
    /// What the model calls it.
    public var name: String
    /// The description that tells the model when to use it.
    public var description: String
    /// A JSON schema of its arguments.
    public var parameters: JSONValue
    /// Decodes a call's arguments, and returns the work that gives its result.
    private(set) var bind: (@Sendable (JSONValue) throws -> @Sendable () async throws -> String)?

    /// Describes a function that the app runs itself. With no `parameters` it takes no arguments.
    public init(name: String, description: String, parameters: JSONValue = ["type": "object", "properties": [:]]) {
        (self.name, self.description, self.parameters) = (name, description, parameters)
    }

    /// Creates a tool that a chat runs.
    /// - Parameters:
    ///   - name: What the model calls it.
    ///   - description: When to use it.
    ///   - schema: That of the arguments. By default it is derived from their type.
    ///   - body: The work. The model reads a `String` as it is, and any other result as JSON.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` if there is no schema, and none can be derived.
    public init<Arguments: Decodable & Sendable>(
        name: String, description: String, schema: JSONSchema? = nil,
        body: @escaping @Sendable (Arguments) async throws -> some Encodable & Sendable
    ) throws {
        self.init(name: name, description: description, parameters: try (schema ?? .init(for: Arguments.self)).json)
        bind = { json in
            let arguments = try json.decode(as: Arguments.self)
            return {
                let result = try await body(arguments)
                return try result as? String ?? JSONValue(encoding: result).description
            }
        }
    }

    /// This value in OpenAI's shape, as chat templates read it.
    public var json: JSONValue {
        [
            "type": "function",
            "function": ["name": .string(name), "description": .string(description), "parameters": parameters],
        ]
    }
}

extension Tool: Equatable, Codable {
    private enum CodingKeys: CodingKey {
        case name, description, parameters
    }

    /// Compares what the model sees of two tools.
    public static func == (left: Tool, right: Tool) -> Bool { left.json == right.json }

    /// Decodes a tool, which has no body.
    public init(from decoder: any Decoder) throws {
        let fields = try decoder.container(keyedBy: CodingKeys.self)
        try self.init(
            name: fields.decode(String.self, forKey: .name),
            description: fields.decode(String.self, forKey: .description),
            parameters: fields.decode(JSONText.self, forKey: .parameters).value)
    }

    /// Encodes what the model sees of the tool.
    public func encode(to encoder: any Encoder) throws {
        var fields = encoder.container(keyedBy: CodingKeys.self)
        try fields.encode(name, forKey: .name)
        try fields.encode(description, forKey: .description)
        try fields.encode(JSONText(parameters), forKey: .parameters)
    }
}

/// Whether the model must call a tool.
public enum ToolChoice: Sendable, Equatable, Codable {
    /// The model decides.
    case automatic
    /// The model is not shown the tools.
    case never
    /// The reply is one call, which is held to its tool's schema.
    case required
    /// The reply is one call of this tool, which is held to its schema.
    case named(String)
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

extension ToolCall: Codable {
    private enum CodingKeys: CodingKey {
        case id, name, arguments
    }

    /// Decodes a call.
    public init(from decoder: any Decoder) throws {
        let fields = try decoder.container(keyedBy: CodingKeys.self)
        try self.init(
            id: fields.decode(String.self, forKey: .id), name: fields.decode(String.self, forKey: .name),
            arguments: fields.decode(JSONText.self, forKey: .arguments).value)
    }

    /// Encodes the call, with its arguments as JSON text.
    public func encode(to encoder: any Encoder) throws {
        var fields = encoder.container(keyedBy: CodingKeys.self)
        try fields.encode(id, forKey: .id)
        try fields.encode(name, forKey: .name)
        try fields.encode(JSONText(arguments), forKey: .arguments)
    }
}
