import Foundation
import Testing

@testable import CoreMill

/// Reading tool calls out of replies, and writing conversations back. Python's tests read the same vectors.
struct ToolCallTests {
    private static func vectors(_ name: String) -> JSONValue {
        let file = Fixtures.root.appendingPathComponent("tests/vectors/\(name).json")
        return (try? String(contentsOf: file, encoding: .utf8)).flatMap(JSONValue.init(parsing:)) ?? .null
    }

    static let replies = vectors("replies")
    static let conversations = vectors("conversations").items ?? []
    static let tools = (replies["tools"]?.members ?? []).map {
        Tool(name: $0.key, description: "", parameters: $0.value)
    }

    /// Returns the thinking, the answer and the calls, as JSON so that 1, 1.0 and true differ.
    private func read(_ pieces: [String], _ format: ReplyFormat, tools: [Tool] = tools, isCut: Bool = false)
        -> JSONValue
    {
        var parser = ReplyParser(stop: [], format: format, tools: tools)
        let text = pieces.map { parser.add($0) }.joined() + parser.finish(isCut: isCut)
        #expect(Set(parser.toolCalls.map(\.id)).count == parser.toolCalls.count)
        return [
            .string(parser.reasoning ?? ""), .string(text),
            .array(parser.toolCalls.map { [.string($0.name), $0.arguments] }),
        ]
    }

    private func randomPieces(of text: String, _ random: inout SeededGenerator) -> [String] {
        var (rest, pieces) = (text.scalars, [String]())
        while !rest.isEmpty {
            let piece = rest.prefix(.random(in: 0...12, using: &random))
            pieces.append(piece.string)
            rest = rest[piece.endIndex...]
        }
        return pieces
    }

    @Test func theVectorsAreThere() {
        #expect(Self.replies["cases"]?.items?.count ?? 0 > 60 && Self.conversations.count > 10)
    }

    @Test(arguments: replies["cases"]?.items ?? [])
    func eachFormReadsWhatItsModelsWrite(vector: JSONValue) throws {
        let reply = try #require(vector["reply"]?.stringValue)
        let format = ReplyFormat(
            thinking: ReplyFormat.Thinking.all[vector["thinking"]?.stringValue ?? ""],
            calls: CallFormat(rawValue: vector["form"]?.stringValue ?? ""))
        let expected: JSONValue = [vector["reasoning"] ?? "", vector["text"] ?? "", vector["calls"] ?? .null]
        var random = SeededGenerator(seed: 0)
        for pieces in [[reply], reply.unicodeScalars.map(String.init)]
            + (0..<4).map({ _ in randomPieces(of: reply, &random) })
        {
            #expect(read(pieces, format, isCut: vector["cut"] == .bool(true)) == expected)
        }
    }

    private func randomValue(_ random: inout SeededGenerator, isNested: Bool = false) -> (
        value: JSONValue, schema: JSONValue
    ) {
        let scraps = [
            "a", "é語🙂", " ", "\n", "\\", "\"", "'", ",", ":", "=", "(", ")]", "{", "}", "<", "7", "None", "true", "\0",
            "\u{301}", "</tool_call>", "<tool_call|>", "<|tool_call_end|>", "[TOOL_CALLS]", "; ", "\\n", "<think>",
        ]
        let leaves: [JSONValue] = [0, -7, .integer(.max), 0.5, -1e-9, 3.0, 1.5e300, true, false, .null]
        let value: JSONValue
        switch Int.random(in: 0..<(isNested ? 2 : 4), using: &random) {
        case 0: value = .string(scraps.shuffled(using: &random).prefix(.random(in: 0...5, using: &random)).joined())
        case 1: value = leaves.randomElement(using: &random) ?? .null
        case 2: return randomObject(&random, isNested: true)
        default:
            let items = (0..<Int.random(in: 0...3, using: &random)).map { _ in randomValue(&random, isNested: true) }
            return (.array(items.map(\.value)), ["type": "array", "prefixItems": .array(items.map(\.schema))])
        }
        let kind = JSONValue.string(JSONType(of: value).rawValue)
        let spellings: [JSONValue] = [["type": kind], ["type": [kind]], ["allOf": [["type": kind]]], ["enum": [value]]]
        return (value, spellings.randomElement(using: &random) ?? .null)
    }

    private func randomObject(_ random: inout SeededGenerator, isNested: Bool) -> (value: JSONValue, schema: JSONValue)
    {
        let keys = ["city", "from", "max-age", "é", "name", "arguments", "_1"].shuffled(using: &random)
        let members = keys.prefix(.random(in: 0...4, using: &random)).map {
            ($0, randomValue(&random, isNested: isNested))
        }
        return (
            .object(members.map { ($0, $1.value) }),
            ["type": "object", "properties": .object(members.map { ($0, $1.schema) })]
        )
    }

    @Test(arguments: CallFormat.allCases)
    func anyCallStreamedInAnyPiecesIsReadBackEqual(form: CallFormat) {
        for seed in 0..<UInt64(60) {
            var random = SeededGenerator(seed: seed)
            let drawn = ["f", "tide-table", "a.b"].prefix(.random(in: 1...3, using: &random)).map {
                ($0, randomObject(&random, isNested: false))
            }
            let written = form.write(drawn.map { ToolCall(id: "", name: $0, arguments: $1.value) })
            let tools = drawn.map { Tool(name: $0, description: "", parameters: $1.schema) }
            let found = read(randomPieces(of: written, &random), ReplyFormat(calls: form), tools: tools)
            #expect(found == ["", "", .array(drawn.map { [.string($0), $1.value] })], "\(written)")
        }
    }

    @Test(arguments: CallFormat.allCases)
    func aCallThatIsCutShortStaysText(form: CallFormat) {
        let reply = form.write([ToolCall(id: "", name: "f", arguments: ["n": 1, "text": "Århus"])])
        for length in 0..<reply.count - 25 {
            let start = String(reply.prefix(length))
            #expect(read(start.map(String.init), ReplyFormat(calls: form), isCut: true) == ["", .string(start), []])
        }
    }

    @Test func anIntegerThatIntCannotHoldStaysText() {
        let reply = #"<tool_call>{"name": "f", "arguments": {"n": 9223372036854775809, "x": -9223372036854775808}}"#
        let arguments: JSONValue = ["n": "9223372036854775809", "x": .integer(.min)]
        #expect(read([reply], ReplyFormat(calls: .hermes)) == ["", "", [["f", arguments]]])
    }

    @Test func deepNestingAndCircularReferencesEnd() {
        let deep = "<tool_call>" + String(repeating: "[", count: 20_000)
        #expect(read([deep], ReplyFormat(calls: .hermes)) == ["", .string(deep), []])
        let circular: JSONValue = ["properties": ["n": ["$ref": "#/properties/n", "type": "integer"]]]
        let found = read(
            ["[f(n='1')]"], ReplyFormat(calls: .llama), tools: [Tool(name: "f", description: "", parameters: circular)])
        #expect(found == ["", "", [["f", ["n": 1]]]])
    }

    @Test(arguments: conversations)
    func everyMessageCallAndResultReachesThePrompt(vector: JSONValue) throws {
        var calls: [ToolCall] = []
        let messages = try (vector["messages"]?.items ?? []).map { json in
            let own = (json["tool_calls"]?.items ?? []).map {
                ToolCall(
                    id: $0["id"]?.stringValue ?? "", name: $0["function"]?["name"]?.stringValue ?? "",
                    arguments: $0["function"]?["arguments"] ?? .null)
            }
            calls += own
            return Message(
                role: try #require(Message.Role(rawValue: json["role"]?.stringValue ?? "")),
                content: json["content"]?.stringValue ?? "",
                toolCalls: own, answeredCall: calls.first { $0.id == json["tool_call_id"]?.stringValue })
        }
        let tokenizer = try tokenizer("tools", template: vector["template"]?.stringValue ?? "")
        let form = ReplyFormat(try settings(template: vector["template"]?.stringValue ?? "")).calls ?? .llama
        func render(_ messages: [Message]) throws -> String {
            try tokenizer.render(messages, tools: [], variables: [:])
        }

        guard let prompt = vector["prompt"]?.stringValue else {
            let refusal = "This model's chat template leaves messages[0] out, so the model would not see it."
            #expect(throws: CoreMillError.chatTemplate(refusal)) {
                try Conversation.fit(messages, form: form, render: render)
            }
            return
        }
        #expect(try render(Conversation.fit(messages, form: form, render: render)) == prompt)
    }

    @Test func joinedMessagesKeepTheirPicturesInPlace() throws {
        let template =
            "{% for m in messages %}{% if loop.first %}{% if m.content is string %}{{ m.content }}{% else %}"
            + "{% for p in m.content %}{{ p.text if p.type == 'text' else '[picture]' }}{% endfor %}"
            + "{% endif %}{% endif %}{% endfor %}"
        let (tokenizer, dot) = (
            try tokenizer("tools", template: template), try RGBImage(width: 1, height: 1, rgb: [0, 0, 0])
        )
        func render(_ messages: [Message]) throws -> String {
            try tokenizer.render(messages, tools: [], variables: [:])
        }
        let messages: [Message] = [
            .user("A", pictures: [dot]), .user("B"), .user("", pictures: [dot]), .user("C", pictures: [dot]),
        ]
        let joined = try Conversation.fit(messages, form: .llama, render: render)
        #expect(try render(joined) == "[picture]A\n\nB[picture][picture]C" && joined.map(\.pictures.count) == [3])
    }

    @Test func aBundleReshapesAConversationAndRefusesToolsThatItsTemplateLeavesOut() async throws {
        let bundle = try await load(Fixtures.copy("tools", replacing: "m.tool_calls or []", with: "[]"))
        let call = ToolCall(id: "1", name: "f", arguments: ["n": 1])
        let written = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>"
        let ids = try [Message.assistant("", toolCalls: [call]), .assistant(written)].map {
            try bundle.encode(.messages([.user("Hi"), $0, .tool("Yes", answering: call)]))
        }
        #expect(ids[0] == ids[1])
        let blind = try await load(Fixtures.copy("tools", replacing: "if tools", with: "if false"))
        await expectRefusal("leaves tools out") { try await blind.generate("Hi", options: .init(tools: Self.tools)) }
    }
}
