import Foundation
import Testing

@testable import CoreMill

struct TextTests {
    static let weather = Tool(
        name: "weather", description: "Today's",
        parameters: ["type": "object", "properties": ["zone": ["type": "integer"], "city": ["enum": ["Århus"]]]])
    static let arguments: JSONValue = ["zone": 1, "city": "Århus"]

    private func tokenizer(_ texts: Fixtures.Texts) throws -> BundleTokenizer {
        let settings = Manifest.Text(
            tokenizer: nil, chatTemplate: texts.template, specialTokens: nil, startID: nil, endIDs: nil, sampling: nil)
        return try BundleTokenizer(file: Fixtures.url("\(texts.kind)/tokenizer.json"), settings: settings)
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

    private func parse(_ reply: String, template: String) -> (text: String, parser: ReplyParser) {
        var parser = ReplyParser(stop: [], format: ReplyFormat(template: template), tools: [Self.weather])
        return (reply.unicodeScalars.map { parser.add(String($0)) }.joined() + parser.add("", isLast: true), parser)
    }

    @Test(arguments: [
        (
            "<tool_call>",
            #"<tool_call>\#n{"name": "weather", "arguments": {"zone": 1, "city": "Århus"}}\#n</tool_call>"#
        ),
        (
            "<tool_call>",
            "<tool_call>\n<function=weather>\n<parameter=zone>\n1\n</parameter>\n<parameter=city>\nÅrhus\n</parameter>\n"
                + "</function>\n</tool_call>"
        ),
        ("<|tool_call_start|>", "<|tool_call_start|>[weather(zone=1, city='Århus')]<|tool_call_end|>"),
        ("<|tool_call>", #"<|tool_call>call:weather{zone:1,city:<|"|>Århus<|"|>}<tool_call|>"#),
        ("[TOOL_CALLS]", #"[TOOL_CALLS]weather[ARGS]{"zone": 1, "city": "Århus"}"#),
        (#""parameters": "#, #" {"name": "weather", "parameters": {"zone": 1, "city": "\u00c5rhus"}}"#),
    ])
    func eachNotationOfACallIsRead(sign: String, reply: String) {
        let (text, parser) = parse(reply, template: sign)
        #expect(text.isEmpty && parser.toolCalls.map(\.name) == ["weather"])
        #expect(parser.toolCalls.first?.arguments == Self.arguments)

        // Cut anywhere within the call, it is text, and none of it is lost.
        for length in 0..<reply.count - 25 {
            let (text, parser) = parse(String(reply.prefix(length)), template: sign)
            #expect(text == reply.prefix(length) && parser.toolCalls.isEmpty)
        }
    }

    @Test func anArgumentMaySpellTheClosingMark() {
        let reply = #"<think> a </think>b<tool_call>{"name": "f", "arguments": {"x": "</tool_call>"}}</tool_call> c"#
        let (text, parser) = parse(reply, template: "<think><tool_call>")
        #expect(text == "bc" && parser.reasoning == "a" && parser.toolCalls.first?.arguments == ["x": "</tool_call>"])
    }

    @Test(arguments: ["", "{", "[1,]", "{\"a\" 1}", "\"\\", "01", "nan", "1 2", String(repeating: "[", count: 100_000)])
    func badJSONIsNil(text: String) { #expect(JSONValue(parsing: text) == nil) }
}
