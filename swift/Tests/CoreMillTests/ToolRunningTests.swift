import Foundation
import Testing

@testable import CoreMill

extension GenerationOptions {
    /// Makes a random model give these replies, one after another. The last is repeated.
    func saying(_ replies: [String], in bundle: ModelBundle) throws -> Self {
        let scripts = try replies.map { try GenerationOptions().saying($0, in: bundle).logitProcessors[0] }
        let started = Log<Int>()
        var scripted = self
        scripted.logitProcessors.append { scores, tokens in
            if tokens.isEmpty { started.add(1) }
            try scripts[min(started.values.count, scripts.count) - 1](&scores, tokens)
        }
        return scripted
    }
}

struct ToolRunningTests {
    private struct Sum: Codable, Equatable {
        let a: Int
    }

    private struct Broken: Error, Equatable {}

    private let seen = Log<Int>()

    private static func call(_ arguments: String, of name: String = "twice") -> String {
        #"<tool_call>{"name": "\#(name)", "arguments": \#(arguments)}</tool_call>"#
    }

    /// Doubles its argument. It throws for 0, and cancels its task for -1.
    private func twice(schema: JSONSchema? = nil) throws -> Tool {
        try Tool(name: "twice", description: "", schema: schema) { [seen] (sum: Sum) in
            seen.add(sum.a)
            if sum.a == 0 { throw Broken() }
            if sum.a == -1 { withUnsafeCurrentTask { $0?.cancel() } }
            return Sum(a: 2 * sum.a)
        }
    }

    private func chat(_ replies: [String], options: GenerationOptions? = nil) async throws -> Chat {
        let bundle = try await load("tools")
        var options = try options ?? GenerationOptions(tools: [twice()])
        options.maxTokens = 127
        return bundle.makeChat(options: try options.saying(replies, in: bundle))
    }

    @Test func aChatRunsItsToolsAndGoesOn() async throws {
        let chat = try await chat(["<think>Hm</think>So" + Self.call(#"{"a": "4"}"#), "8"])
        let stream = chat.stream("4?")
        let events = try await stream.events.reduce(into: [TextStream.Event]()) { $0.append($1) }
        let (reply, call) = (try await stream.result(), try #require(chat.messages[1].toolCalls.first))
        let result = Message.tool(#"{"a": 8}"#, answering: call)
        #expect(
            events == [
                .reasoning("H"), .reasoning("m"), .text("S"), .text("o"), .toolCall(call), .toolResult(result),
                .text("8"),
            ])
        #expect(reply.text == "8" && reply.stopReason == .endOfSequence && reply.toolResults == [result])
        #expect(
            chat.messages == [
                .user("4?"), .assistant("So", reasoning: "Hm", toolCalls: [call]), result, .assistant("8"),
            ])
        #expect(
            try chat.session.ids.starts(
                with: chat.bundle.encode(.messages(chat.messages.dropLast()), options: chat.options)))
    }

    @Test(arguments: [
        (call("{}"), "arguments are not valid: a is missing"), (call("{}", of: "other"), "no tool other"),
    ])
    func aModelsMistakeGoesBackToIt(said: String, phrase: String) async throws {
        let reply = try await chat([said, "Oh"]).send("4?")
        #expect(reply.text == "Oh" && reply.toolResults.first?.content.contains(phrase) == true && seen.values.isEmpty)
    }

    @Test func pastTheLimitOnRoundsTheCallsAreReturned() async throws {
        let chat = try await chat([Self.call(#"{"a": 1}"#)])
        var options = GenerationOptions()
        options.maxToolRounds = 2
        let reply = try await chat.send("1?", options: options)
        #expect(seen.values == [1, 1] && reply.stopReason == .toolCalls && reply.toolResults.count == 2)
        #expect(chat.messages.last == reply.message)
    }

    @Test func aToolWithNoBodyLeavesAllTheCallsToTheApp() async throws {
        let tools = [try twice(), Tool(name: "own", description: "")]
        let chat = try await chat([Self.call(#"{"a": 1}"#) + Self.call("{}", of: "own")], options: .init(tools: tools))
        #expect(try await chat.send("1?").toolCalls.count == 2 && seen.values.isEmpty)
    }

    @Test func aToolThatThrowsOrIsCancelledLeavesEveryCallAnswered() async throws {
        let failing = try await chat([Self.call(#"{"a": 0}"#) + Self.call(#"{"a": 5}"#), "Oh"])
        await #expect(throws: Broken()) { try await failing.send("0?") }
        #expect(failing.messages.map(\.role) == [.user, .assistant, .tool, .tool])
        #expect(failing.messages[3].content.contains("not run") && seen.values == [0])
        #expect(try await failing.send([]).text == "Oh")

        let stopped = try await chat([Self.call(#"{"a": -1}"#) + Self.call(#"{"a": 5}"#)])
        let reply = try await stopped.stream("1?").result()
        #expect(reply.stopReason == .cancelled && seen.values == [0, -1])
        #expect(stopped.messages.suffix(2).map(\.content) == [#"{"a": -2}"#, "Error: this call was not run."])
    }

    /// The model is random, so only the schema makes the call. The second template leaves tools out.
    @Test(arguments: ["", "if tools"])
    func aChosenToolIsHeldToItsSchema(old: String) async throws {
        let copy = try Fixtures.copy("tools", replacing: old, with: "if false")
        let tools = [
            Tool(name: "own", description: ""), try twice(schema: .object(["a": .integer(minimum: 3, maximum: 9)])),
        ]
        let options = GenerationOptions(
            temperature: 2, seed: 1, tools: tools, toolChoice: .named("twice"), jsonSchema: .null)
        let chat = try await load(copy).makeChat(options: options)
        let prompt = try #require(chat.bundle.tokenizer).decode(chat.bundle.encode("Hi", options: options))
        #expect(prompt.contains("You can call these tools") == !old.isEmpty && prompt.contains("twice"))
        var limited = GenerationOptions()
        limited.maxToolRounds = 1
        let reply = try await chat.send("Hi", options: limited)
        #expect(seen.values.count == 1 && (3...9).contains(seen.values[0]) && reply.toolResults.count == 1)
        #expect(reply.text == "null" || !reply.toolCalls.isEmpty && old.isEmpty)
    }

    @Test func aChoiceNeedsItsTool() async throws {
        let bundle = try await load("tools")
        await expectRefusal("toolChoice must have a tool") {
            try await bundle.generate("Hi", options: .init(tools: [twice()], toolChoice: .named("other")))
        }
        #expect(try bundle.encode("Hi", options: .init(tools: [twice()], toolChoice: .never)) == bundle.encode("Hi"))
    }

    @MainActor @Test func theViewModelShowsCallsResultsAndThinking() async throws {
        let model = ChatViewModel(
            try await chat(["<think>Hm</think>" + Self.call(#"{"a": 4}"#), "8", Self.call(#"{"a": 0}"#)]))
        for text in ["4?", "0?"] {
            model.draft = text
            await model.send()
        }
        #expect(model.errorMessage != nil && model.draft.isEmpty)
        for entries in [model.entries, ChatViewModel(model.chat).entries] {
            #expect(entries.dropLast().map(\.text) == ["4?", "twice(a: 4)", #"{"a": 8}"#, "8", "0?", "twice(a: 0)"])
            #expect(entries.map(\.role) == [.user, .assistant, .tool, .assistant, .user, .assistant, .tool])
            #expect(entries[1].reasoning == "Hm" && entries[2].toolCall == entries[1].toolCall)
        }
    }
}
