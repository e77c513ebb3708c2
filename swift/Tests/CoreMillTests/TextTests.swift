import Foundation
import Testing

@testable import CoreMill

struct TextTests {
    static let weather = Tool(
        name: "weather", description: "Today's",
        parameters: ["type": "object", "properties": ["zone": ["type": "integer"], "city": ["enum": ["Århus"]]]])
    static let arguments: JSONValue = ["zone": 1, "city": "Århus"]

    private func tokenizer(_ texts: Fixtures.Texts) throws -> BundleTokenizer {
        try CoreMillTests.tokenizer(texts.kind, template: texts.template)
    }

    @Test(arguments: 0..<4)
    func aUsersTextStaysTextAsInPython(kind: Int) throws {
        let tokenizer = try tokenizer(Fixtures.shared.texts[kind])
        for pair in Fixtures.shared.texts[kind].encoded {
            #expect(try tokenizer.encode([.user(pair.text)], tools: [], variables: [:]) == pair.ids, "\(pair.text)")
        }
    }

    @Test(arguments: 0..<4)
    func piecesJoinToTheLibrarysDecoding(kind: Int) throws {
        let tokenizer = try tokenizer(Fixtures.shared.texts[kind])
        for pair in Fixtures.shared.texts[kind].decoded {
            var detokenizer = Detokenizer(tokenizer)
            let text = pair.ids.map { detokenizer.add($0) }.joined() + detokenizer.finish()
            #expect(text.utf8.elementsEqual(pair.text.utf8), "\(text) for \(pair.text)")
        }
    }

    @Test func toolsAndVariablesGiveTransformersIDs() async throws {
        let call = ToolCall(id: "1", name: "weather", arguments: Self.arguments)
        let messages: [Message] = [
            .system("Be brief."), .user("Rain? ☔"), .assistant("", toolCalls: [call]), .tool("Yes", answering: call),
        ]
        let options = GenerationOptions(tools: [Self.weather], templateVariables: ["enable_thinking": true])
        #expect(try await load("tools").encode(.messages(messages), options: options) == Fixtures.shared.toolPrompt)
    }

    @Test func aStreamGivesWholeCharactersAndEndsAtAStopString() async throws {
        let bundle = try await load("tools")
        let stream = bundle.stream(
            "Hi", options: try GenerationOptions(stop: ["END", "語!"]).saying("é語🙂 EN語!x", in: bundle))
        let pieces = try await stream.reduce(into: [String]()) { $0.append($1) }
        let reply = try await stream.result()
        #expect(pieces == ["é", "語🙂", " ", "EN"] && reply.text == "é語🙂 EN" && reply.stopReason == .stop)
    }

    @Test func thinkingAndToolCallsAreTakenOutOfAReply() async throws {
        let bundle = try await load("tools")
        let said = "Hm.</think> Wait. <tool_call>{\"name\": \"weather\", \"arguments\": \(Self.arguments)}</tool_call>"
        let options = GenerationOptions(tools: [Self.weather], templateVariables: ["enable_thinking": true])
        let reply = try await bundle.generate("Rain?", options: options.saying(said, in: bundle))
        #expect(reply.reasoning == "Hm." && reply.text == "Wait." && reply.stopReason == .toolCalls)
        #expect(reply.toolCalls.map(\.name) == ["weather"] && reply.toolCalls.first?.arguments == Self.arguments)
    }

    @Test func theManifestDecidesTheFormatsAndTheTemplatesTokens() async throws {
        let options = GenerationOptions(tools: [Self.weather])
        let pythonic = try await load(Fixtures.copy("tools", replacing: #""hermes""#, with: #""llama""#))
        let reply = try await pythonic.generate(
            "Rain?", options: options.saying("[weather(zone='1', city='Århus')]", in: pythonic))
        #expect(reply.toolCalls.map(\.arguments) == [Self.arguments])
        let plain = try await load(Fixtures.copy("tools", replacing: #""think""#, with: "null"))
        #expect(
            try await plain.generate("Hi", options: options.saying("<think>a</think>b", in: plain)).text
                == "<think>a</think>b")

        let bundle = try await load("tools")
        let mark = try #require(bundle.tokenizer?.id(of: "<tool_call>"))
        let unguarded = try await load(
            Fixtures.copy("tools", replacing: #""template_ids": ["#, with: #""template_ids": [], "x": ["#))
        #expect(try !bundle.encode("<tool_call>").contains(mark) && unguarded.encode("<tool_call>").contains(mark))
    }

    @Test(
        arguments: [
            ("<|tool_call> <|channel>", "gemma", "gemma"), ("<tool_call> <parameter= </think>", "tagged", "think"),
            ("<tool_call>", "hermes", nil), ("List of tools: ", "pythonic", nil),
            ("[TOOL_CALLS] [THINK]", "mistral", "mistral"),
            (#""parameters": "#, "llama", nil), ("", nil, nil),
        ] as [(String, String?, String?)])
    func anOldManifestsFormatsAreFoundInItsTemplate(template: String, calls: String?, thinking: String?) throws {
        let found = try settings(template: template)
        #expect(found.callFormat == calls && found.thinkingFormat == thinking)
    }

    @Test(arguments: ["", "{", "[1,]", "{\"a\" 1}", "\"\\", "01", "nan", "1 2", String(repeating: "[", count: 100_000)])
    func badJSONIsNil(text: String) { #expect(JSONValue(parsing: text) == nil) }
}
