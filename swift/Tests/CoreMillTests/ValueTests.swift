import Foundation
import Testing

@testable import CoreMill

private struct Trip: Codable, Equatable {
    enum Way: String, Codable, CaseIterable {
        case train, boat
    }

    struct Days: Codable, Equatable, SchemaProviding {
        static let jsonSchema = JSONSchema.object(["count": .integer(minimum: 1, maximum: 7)])
        let count: Int
    }

    let to: String
    let way: Way
    let days: Days
    var stops: [String]?
}

private final class Chain: Decodable {
    struct Branch: Decodable {
        let size: UInt8
        let branches: [String: Branch]
    }

    let weight: Double?
    let next: Chain?
    let branch: Branch
}

private enum Plain: String, Decodable {
    case one
}

struct ValueTests {
    private static let text = #"{"to": "Å\n語", "way": "boat", "days": {"count": 3}, "stops": ["a"]}"#
    private static let trip = Trip(to: "Å\n語", way: .boat, days: .init(count: 3), stops: ["a"])

    @Test func aTypeGivesItsSchema() throws {
        let trip = JSONSchema.object(
            [
                "to": .string(), "way": .enumeration(["train", "boat"]), "days": Trip.Days.jsonSchema,
                "stops": .anyOf([.array(of: .string()), .null]),
            ], optional: ["stops"])
        #expect(try JSONSchema(for: Trip.self) == trip)
        let chain = JSONSchema.object(
            [
                "weight": .anyOf([.number(), .null]), "next": .anyOf([.reference(), .null]),
                "branch": .reference("Branch"),
            ],
            optional: ["weight", "next"])
        let branch = JSONSchema.object([
            "size": .integer(minimum: 0, maximum: 255), "branches": .dictionary(of: .reference("Branch")),
        ])
        #expect(try JSONSchema(for: Chain.self) == chain.defining(["Branch": branch]))
    }

    @Test func aStatedSchemasReferencesStillPointIntoIt() throws {
        struct Nest: SchemaProviding {
            static let jsonSchema = JSONSchema.object(["inner": .array(of: .reference())])
            let inner: [Nest]
        }
        let nest = JSONSchema.object(["inner": .array(of: .reference("Nest"))])
        #expect(try JSONSchema(for: [Nest].self) == .array(of: .reference("Nest")).defining(["Nest": nest]))
    }

    @Test func aTypeWithNoSchemaIsRefusedByName() async throws {
        await expectRefusal("Plain: make it CaseIterable") { try JSONSchema(for: [String: Plain].self) }
        await expectRefusal("for Date") { try await load("tools").generate("Hi", as: [Date].self) }
    }

    @Test(
        arguments: [
            (#"{"a"#, "{}"), (#"{"a": "#, "{}"), (#"{"a": 12"#, "{}"), (#"{"a": 12,"#, #"{"a": 12}"#),
            (#"{"a": [true, nu"#, #"{"a": [true]}"#), (#"[{"a": "b\"#, #"[{"a": "b"}]"#), (#""b\ud83d\ude4"#, #""b""#),
            (#"["", ""#, #"["", ""]"#), ("1", nil), ("", nil), ("[1 2", nil),
        ] as [(String, String?)])
    func partialJSONIsClosed(text: String, closed: String?) { #expect(JSONValue(partial: text)?.description == closed) }

    @Test func aValueStreamsAndDecodes() async throws {
        let bundle = try await load("tools")
        let stream = bundle.stream("Hi", as: Trip.self, options: try GenerationOptions().saying(Self.text, in: bundle))
        let partials = try await stream.reduce(into: [JSONValue]()) { $0.append($1) }
        #expect(partials.prefix(5) == [[:], ["to": ""], ["to": "Å"], ["to": "Å\n"], ["to": "Å\n語"]])
        #expect(partials.last?.description == Self.text)
        #expect(try await stream.result() == Self.trip)
    }

    @Test func aRandomModelGivesAValue() async throws {
        let chat = try await load("tools").makeChat()
        for seed in UInt64(0)..<4 {
            let days = try await chat.send("How long?", as: Trip.Days.self, options: .init(temperature: 2, seed: seed))
            #expect((1...7).contains(days.count) && chat.messages.last?.content == #"{"count": \#(days.count)}"#)
        }
    }

    @Test func aCutValueThrowsWithWhatThereIs() async throws {
        let bundle = try await load("tools")
        let options = try GenerationOptions(maxTokens: 10).saying(Self.text, in: bundle)
        let cut = CoreMillError.incomplete(partial: ["to": "Å"], reason: .maxTokens)
        await #expect(throws: cut) { try await bundle.generate("Hi", as: Trip.self, options: options) }
        await #expect(throws: cut) { for try await _ in bundle.stream("Hi", as: Trip.self, options: options) {} }
        let digits = try GenerationOptions(maxTokens: 2).saying("125", in: bundle)
        await #expect(throws: CoreMillError.incomplete(partial: nil, reason: .maxTokens)) {
            try await bundle.generate("Hi", as: Int.self, options: digits)
        }
        await expectRefusal("is no Int") {
            try await bundle.generate("Hi", as: Int.self, options: .init(jsonSchema: .null))
        }
    }

    @Test func theSchemaAppliesAfterThinkingAndAMarkInAStringStaysThere() async throws {
        let bundle = try await load("tools")
        let said = #"a <tool_call>{'name': 'weather', 'arguments': {}}</tool_call> b"#
        let options = GenerationOptions(tools: [TextTests.weather], templateVariables: ["enable_thinking": true])
        let stream = bundle.stream(
            "Hi", as: String.self, options: try options.saying("Hm</think>\n\"\(said)\"", in: bundle))
        #expect(try await stream.result() == said)
        #expect(try await stream.generation().reasoning == "Hm")
    }

    @Test func messagesOptionsAndResultsComeBackFromJSON() throws {
        func copy<Value: Codable>(_ value: Value) throws -> Value {
            try JSONDecoder().decode(Value.self, from: JSONEncoder().encode(value))
        }
        let call = ToolCall(id: "1", name: "weather", arguments: ["zone": 1.0, "city": "Århus", "all": [.null, true]])
        let picture = try RGBImage(width: 2, height: 1, rgb: [1, 2, 3, 4, 5, 6])
        let prompt = Prompt.messages([
            .user("Hi", pictures: [picture]), .assistant("", reasoning: "Hm", toolCalls: [call]),
            .tool("9", answering: call),
        ])
        var reply = Generation(text: "Yes", toolCalls: [call], tokens: [1, 2], stopReason: .toolCalls)
        (reply.logprobs, reply.decodeDuration) = ([.init(id: 1, logprob: -0.5)], .milliseconds(7))
        #expect(try copy(prompt) == prompt && copy(reply) == reply)

        var options = GenerationOptions(
            temperature: 0, seed: .max, tools: [TextTests.weather], toolChoice: .named("weather"),
            jsonSchema: try JSONSchema(for: Trip.self), templateVariables: ["a": ["b": 1.5]])
        (options.maxTokens, options.logitBias) = (nil, [3: -2])
        let merged = try GenerationOptions(maxTokens: 5, temperature: 1, topK: 9).overridden(by: copy(options))
        #expect(merged.maxTokens == nil && merged.temperature == 0 && merged.topK == 9 && merged.seed == .max)
        #expect(merged.tools == options.tools && merged.toolChoice == options.toolChoice && merged.logitBias == [3: -2])
        #expect(merged.jsonSchema == options.jsonSchema && merged.templateVariables == options.templateVariables)
        options.logitProcessors = [{ _, _ in }]
        #expect(throws: EncodingError.self) { try copy(options) }
    }

    @Test func anotherTasksResultComesBackFromJSON() throws {
        let box = OCRPage.Box(left: 0, top: 1, right: 2, bottom: 3)
        let page = OCRPage(text: "Total", bounds: box, table: .init(rows: [box], columns: [box]), stopReason: .context)
        let copy = try JSONValue(encoding: page).decode(as: OCRPage.self)
        #expect(copy.generation == page.generation && copy.table == page.table && copy.markdown == "Total")
        let heard = Transcript(segments: [.init(start: 0, end: 1.5, text: "Hej", language: "Danish")], duration: 2)
        let again = try JSONValue(encoding: heard).decode(as: Transcript.self)
        #expect(again.text == "Hej" && again.language == "Danish" && again.segments.map(\.end) == [1.5])
    }

    @Test(arguments: ["byte-level", "byte-fallback", "unigram"])
    func textIsCutByTokens(kind: String) async throws {
        let tokenizer = try tokenizer(kind, template: "")
        let text = String(repeating: "the cat sat on the mat, and e\u{301} or 語語語 too.\n", count: 5)
        for limit in [9, 20] {
            let start = try tokenizer.prefix(of: text, maxTokens: limit)
            #expect(try text.hasPrefix(start) && tokenizer.count(start) <= limit)
            #expect(try tokenizer.count(String(text.prefix(start.count + 1))) > limit)
            let pieces = try tokenizer.split(text, maxTokens: limit)
            #expect(try pieces.joined() == text && pieces.allSatisfy { try tokenizer.count($0) <= limit })
        }
        #expect(try tokenizer.split(text, maxTokens: 20).dropFirst().allSatisfy { $0.first?.isWhitespace == true })
        #expect(try tokenizer.prefix(of: text, maxTokens: .max) == text)
        await expectRefusal("alone has more than 0") { try tokenizer.split(text, maxTokens: 0) }
    }
}
