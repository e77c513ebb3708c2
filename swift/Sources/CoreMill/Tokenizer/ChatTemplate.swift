import Jinja

/// A model's chat template, rendered by swift-jinja with the settings that transformers gives it.
struct ChatTemplate {
    let source: String
    private let template: Template
    private let specialTokens: [String: String]

    init(_ source: String, specialTokens: [String: String]) throws {
        (self.source, self.specialTokens) = (source, specialTokens)
        template = try Self.failing { try Template(source, with: .init(lstripBlocks: true, trimBlocks: true)) }
    }

    private static func failing<Result>(_ work: () throws -> Result) throws -> Result {
        do { return try work() } catch {
            throw CoreMillError.chatTemplate("The model's chat template failed: \(error)")
        }
    }

    func render(messages: [JSONValue], tools: [JSONValue], variables: [String: JSONValue]) throws -> String {
        var context: [String: Value] = ["documents": .null, "add_generation_prompt": .boolean(true)]
        context.merge(specialTokens.mapValues(Value.string)) { $1 }
        context.merge(variables.mapValues(Value.init(json:))) { $1 }
        context["messages"] = .array(messages.map(Value.init(json:)))
        context["tools"] = tools.isEmpty ? Value.null : .array(tools.map(Value.init(json:)))
        // swift-jinja's own sorts the keys and leaves out the spaces, which is not what models were trained on.
        context["tojson"] = .function { values, keywords, _ in
            var indent: Int?
            if case .int(let spaces)? = keywords["indent"] { indent = min(max(spaces, 0), 16) }
            return .string((values.first?.json ?? .null).text(indent: indent, level: 0))
        }
        return try Self.failing { try template.render(context) }
    }
}

extension Value {
    fileprivate init(json: JSONValue) {
        switch json {
        case .null: self = .null
        case .bool(let value): self = .boolean(value)
        case .integer(let value): self = .int(value)
        case .number(let value): self = .double(value)
        case .string(let text): self = .string(text)
        case .array(let items): self = .array(items.map(Value.init(json:)))
        case .object(let members):
            let pairs = members.map { (ObjectKey.string($0.key), Value(json: $0.value)) }
            self = .object(OrderedDictionary<ObjectKey, Value>(pairs, uniquingKeysWith: { $1 }))
        }
    }

    fileprivate var json: JSONValue {
        switch self {
        case .boolean(let value): .bool(value)
        case .int(let value): .integer(value)
        case .double(let value): .number(value)
        case .string(let text): .string(text)
        case .array(let items): .array(items.map(\.json))
        case .object(let members): .object(members.map { ($0.key.stringValue, $0.value.json) })
        default: .null
        }
    }
}
