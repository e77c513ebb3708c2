import Foundation
import Jinja

/// A model's chat template, rendered by swift-jinja with the settings and helpers that transformers gives it.
struct ChatTemplate {
    private let template: Template
    private let specialTokens: [String: String]

    init(_ source: String, specialTokens: [String: String]) throws {
        self.specialTokens = specialTokens
        // Stripping lines also turns separators such as U+2028 into newlines. A normalised template has no line to strip.
        let hasLines = source.utf8.contains(UInt8(ascii: "\n")) || source.utf8.first != UInt8(ascii: "{")
        // A variable cannot replace one of swift-jinja's globals, but a statement can. Its newline is trimmed.
        let whole = "{% set strftime_now = coremill_strftime %}\n" + source
        template = try Self.failing { try Template(whole, with: .init(lstripBlocks: hasLines, trimBlocks: true)) }
    }

    private static func failing<Result>(_ work: () throws -> Result) throws -> Result {
        do { return try work() } catch {
            throw CoreMillError.chatTemplate("The model's chat template failed: \(error)")
        }
    }

    /// Renders a conversation. `date` is what the template takes for the present.
    func render(
        messages: [JSONValue], tools: [JSONValue], variables: [String: JSONValue], date: TemplateDate = .now
    ) throws -> String {
        var context = TemplateFunctions.all
        context["coremill_strftime"] = .function { values, _, _ in
            .string(date.formatted(values.first?.pythonText ?? ""))
        }
        context["documents"] = Value.null
        context["add_generation_prompt"] = .boolean(true)
        context.merge(specialTokens.mapValues(Value.string)) { $1 }
        context.merge(variables.mapValues(Value.init(json:))) { $1 }
        context["messages"] = .array(messages.map(Value.init(json:)))
        context["tools"] = tools.isEmpty ? Value.null : .array(tools.map(Value.init(json:)))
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
}
