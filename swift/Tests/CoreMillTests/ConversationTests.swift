import Foundation
import Observation
import Testing

@testable import CoreMill

struct ConversationTests {
    static let kinds = [
        "llama-state", "gemma3-io", "lfm2-state", "qwen3_5-io", "gemma3-io-ladder", "llama-state-ladder",
    ]

    private func scores(_ bundle: ModelBundle, _ prompt: [Int]) async throws -> (Generation, [[Float]]) {
        let log = Log<[Float]>()
        return (try await bundle.generate(.tokens(prompt), options: .tokens(3).logging(to: log)), log.values)
    }

    @Test(arguments: kinds)
    func aReusedPrefixGivesAFreshRunsLogits(name: String) async throws {
        let (bundle, shared) = (try await load(name), Array(10..<36))
        _ = try await scores(bundle, shared + [50, 51, 52])
        let (reply, reused) = try await scores(bundle, shared + [60, 61])
        #expect(reply.cachedTokens >= 16)
        #expect(try await worstError(reused, scores(load(name), shared + [60, 61]).1) < 0.005)
    }

    private struct SnapshotVectors: Decodable {
        struct Rule: Decodable {
            let name: String
            let hasRings, isWholePrompt: Bool
            let block, length, shared, cached: Int
            let turns, held, positions: [Int]
        }

        struct Prompt: Decodable {
            let ids: [Int]
            let cached: [String: Int]
        }

        let rules: [Rule]
        let prompts: [Prompt]

        static func read() throws -> Self {
            let decoder = JSONDecoder()
            decoder.keyDecodingStrategy = .convertFromSnakeCase
            let file = Fixtures.root.appendingPathComponent("tests/vectors/snapshots.json")
            return try decoder.decode(Self.self, from: Data(contentsOf: file))
        }
    }

    @Test func snapshotsAreKeptWherePythonKeepsThem() throws {
        for vector in try SnapshotVectors.read().rules {
            let rule = SnapshotRule(
                hasRings: vector.hasRings, endIDs: [2], block: vector.block, isWholePrompt: vector.isWholePrompt)
            let prompt = (1...vector.length).map { vector.turns.contains($0) ? 2 : 5 }
            let found = rule.positions(for: prompt, shared: vector.shared, cached: vector.cached, held: vector.held)
            #expect(found == vector.positions, "\(vector.name)")
        }
    }

    @Test(arguments: [("recurrent", "lfm2-state"), ("recurrent", "lfm2-io-ladder"), ("rings", "gemma3-io-ladder")])
    func asMuchIsReusedAsInPython(kind: String, name: String) async throws {
        let (bundle, fresh) = (try await load(name), try await load(name))
        for prompt in try SnapshotVectors.read().prompts {
            let log = Log<[Float]>()
            let reply = try await bundle.generate(.tokens(prompt.ids), options: .tokens(1).logging(to: log))
            let expected = try await fresh.runner.perform { runner in
                let session = Session()
                try await session.prefill(prompt.ids.dropLast(), on: runner)
                try session.decode(prompt.ids[prompt.ids.count - 1], on: runner)
                return session.logits
            }
            #expect(reply.cachedTokens == prompt.cached[kind])
            #expect(worstError(log.values, [expected]) < 0.005)
        }
    }

    @Test func aChatEncodesEachPictureOnce() async throws {
        let (bundle, calls) = (try await load("v2/native-vision/bundle"), Log<String>())
        let pictures = try [3, 7].map { step in
            try RGBImage(width: 64, height: 64, rgb: (0..<64 * 64 * 3).map { UInt8($0 * step % 251) })
        }
        let (chat, reused, fresh) = (bundle.makeChat(options: .tokens(2)), Log<[Float]>(), Log<[Float]>())
        chat.session.listener = { call, _, _ in calls.add(call.package) }
        _ = try await chat.send([.user("A", pictures: [pictures[0]])])
        let messages = chat.messages + [.user("B", pictures: [pictures[1]])]
        let reply = try await chat.send([messages[2]], options: .tokens(2).logging(to: reused))
        #expect(reply.cachedTokens > 0 && calls.values.count { $0 == "vision.mlpackage" } == 2)
        _ = try await load("v2/native-vision/bundle").generate(
            .messages(messages), options: .tokens(2).logging(to: fresh))
        #expect(worstError(reused.values, fresh.values) < 0.005)
    }

    @Test(arguments: kinds)
    func repliesAtOnceEqualThoseAlone(name: String) async throws {
        let (bundle, cases) = (try await load(name), try #require(Fixtures.shared.replies[name]))
        _ = try await scores(bundle, [5])  // leaves a cache, which only one of them may take
        try await withThrowingDiscardingTaskGroup { group in
            for expected in cases {
                group.addTask {
                    let reply = try await bundle.generate(.tokens(expected.prompt), options: .tokens(4))
                    #expect(reply.tokens == expected.tokens)
                }
            }
        }
    }

    @Test func aChatsTurnsNeverOverlap() async throws {
        let bundle = try await load("tools")
        let (hurried, patient) = (bundle.makeChat(options: .tokens(5)), bundle.makeChat(options: .tokens(5)))
        for stream in ["one", "two", "three"].map({ hurried.stream($0) }) { _ = try await stream.result() }
        for text in ["one", "two", "three"] { _ = try await patient.send(text) }
        #expect(hurried.messages == patient.messages && hurried.messages.count == 6)
    }

    @Test func aChatFeedsOnlyWhatIsNew() async throws {
        let bundle = try await load("tools")
        let chat = bundle.makeChat(system: "Be brief.", options: try GenerationOptions().saying("Yes.", in: bundle))
        let (first, second) = (try await chat.send("Hi"), try await chat.send("Sure?"))
        #expect(second.cachedTokens == first.promptTokens + first.tokens.count - 1)
        #expect(
            chat.messages == [
                .system("Be brief."), .user("Hi"), .assistant("Yes."), .user("Sure?"), .assistant("Yes."),
            ])
        await chat.reset()
        #expect(chat.messages == [.system("Be brief.")])
    }

    private static let call = #"<tool_call>{"name": "weather", "arguments": {"zone": 1, "city": "Århus"}}</tool_call>"#

    @Test func aTurnsOptionsAddToTheChats() async throws {
        let bundle = try await load("tools")
        let chat = bundle.makeChat(
            options: try GenerationOptions(tools: [TextTests.weather]).saying(Self.call, in: bundle))
        let reply = try await chat.send("Rain?", options: .init(maxTokens: 200))
        #expect(reply.toolCalls.map(\.name) == ["weather"])
        await chat.reset()
        let without = try await chat.send("Rain?", options: .init(tools: []))
        #expect(without.toolCalls.isEmpty && without.promptTokens < reply.promptTokens)
    }

    @Test func everyOptionThatIsSetWinsEvenAtItsDefault() async throws {
        func values(_ options: GenerationOptions) -> [String] {
            Mirror(reflecting: options).children.filter { $0.label != "given" }.map { "\($0.value)" }
        }
        var own = GenerationOptions(
            maxTokens: 1, temperature: 1, topK: 1, topP: 0.5, seed: 1, stop: ["a"], tools: [TextTests.weather],
            templateVariables: ["a": 1])
        (own.minP, own.repetitionPenalty, own.presencePenalty, own.frequencyPenalty) = (0.5, 2, 1, 1)
        (own.logitBias, own.endIDs, own.logprobs) = ([1: 1], [1], 1)
        (own.toolChoice, own.maxToolRounds, own.jsonSchema) = (.required, 1, .null)
        own.logitProcessors.append { _, _ in }
        (own.speculates, own.draft) = (false, try await load("llama-state"))
        #expect(zip(values(own), values(.init())).allSatisfy(!=))  // so a new option must be added above
        #expect(values(GenerationOptions().overridden(by: own)) == values(own))
        #expect(values(own.overridden(by: .init())) == values(own))

        var turn = GenerationOptions(temperature: 0)
        turn.maxTokens = nil
        let merged = own.overridden(by: turn)
        #expect(merged.temperature == 0 && merged.maxTokens == nil && merged.topK == 1)
    }

    @MainActor @Test(arguments: [("", []), ("Wait.", ["Wait."]), ("<think>Hm.</think>", [])] as [(String, [String])])
    func theViewModelShowsACallAndNoEmptyBubble(before: String, shown: [String]) async throws {
        let bundle = try await load("tools")
        let options = try GenerationOptions(tools: [TextTests.weather]).saying(before + Self.call, in: bundle)
        let chat = bundle.makeChat(options: options)
        let model = ChatViewModel(chat)
        model.draft = "Rain?"
        await model.send()
        for entries in [model.entries, ChatViewModel(chat).entries] {
            #expect(entries.map(\.text) == ["Rain?"] + shown + [#"weather(zone: 1, city: "Århus")"#])
            #expect(entries.last?.toolCall?.arguments == TextTests.arguments)
        }
    }

    @Test func aFullChatKeepsItsHistoryAndOldTurnsLeaveOnlyThePrompt() async throws {
        let bundle = try await load("tools")
        let chat = bundle.makeChat(system: "Rules", options: try GenerationOptions().saying("ok", in: bundle))
        let said = ["a", "b", "c"].map { String(repeating: $0, count: 140) }
        var dropped: [Int] = []
        for text in said { dropped.append(try await chat.send(text).droppedMessages) }
        let history: [Message] = [.system("Rules")] + said.flatMap { [.user($0), .assistant("ok")] }
        #expect(dropped == [0, 0, 2] && chat.messages == history)
        let prompt = try bundle.encode(.messages([history[0]] + history[3...5]))
        #expect(chat.session.ids.starts(with: prompt))
        await expectRefusal("context is 512") { try await chat.send(String(repeating: "d", count: 600)) }
        #expect(chat.messages == history)
    }

    @Test func findingTheTurnsThatFitCostsTheSameForAnyHistory() {
        let trials = [20, 20_000].map { turns in
            var history = History([.system("Rules")] + (0..<turns).flatMap { [.user("\($0)"), .assistant("ok")] })
            var sizes: [Int] = []
            for _ in 0..<2 {
                history.keptTurns = history.turnCount(adding: [.user("Now")]) { count in
                    sizes.append(history.recent(count, adding: [.user("Now")]).count)
                    return count <= 5
                }
                #expect(history.keptTurns == 5)
            }
            #expect(history.recent(2, adding: [.user("Now")]).map(\.content) == ["Rules", "\(turns - 1)", "ok", "Now"])
            return sizes
        }
        #expect(trials[0] == trials[1] && trials[0] == [4, 8, 16, 12, 10, 12, 6, 8, 10])

        let greeted = History([.assistant("Hi")])
        let new: [Message] = [.user("a"), .system("s"), .user("b")]
        #expect(
            greeted.recent(2, adding: new) == greeted.messages + new
                && greeted.recent(1, adding: new) == Array(new[1...]))
    }

    /// Options that call `action` as the third token is chosen.
    private func atThirdToken(_ action: @escaping @Sendable () -> Void) -> GenerationOptions {
        var options = GenerationOptions.tokens(30)
        options.logitProcessors = [{ _, tokens in if tokens.count == 2 { action() } }]
        return options
    }

    @Test(arguments: kinds)
    func cancellingEndsAReplyBeforeItsNextStep(name: String) async throws {
        let (bundle, expected) = (try await load(name), try #require(Fixtures.shared.replies[name]?[4]))
        let options = atThirdToken { withUnsafeCurrentTask { $0?.cancel() } }
        let reply = try await bundle.stream(.tokens(expected.prompt), options: options).result()
        #expect(reply.stopReason == .cancelled && reply.tokens == Array(expected.tokens.prefix(3)))
        await #expect(throws: CancellationError.self) { try await bundle.generate(.tokens([5]), options: options) }
        #expect(try await bundle.generate(.tokens(expected.prompt), options: .tokens(4)).tokens == expected.tokens)
    }

    @Test func aReaderThatLeavesStopsTheWork() async throws {
        let bundle = try await load("tools")
        let chat = bundle.makeChat(
            options: try GenerationOptions().saying(String(repeating: "a", count: 450), in: bundle))
        for try await _ in chat.stream("Hi") { break }
        _ = try await chat.send("Bye", options: .tokens(1))
        #expect(chat.messages.count == 4 && chat.messages[1].content.count < 450)
    }

    @MainActor @Test func theViewModelShowsATurnAndGivesBackOneThatFails() async throws {
        let bundle = try await load("tools")
        let model = ChatViewModel(bundle.makeChat(options: try GenerationOptions().saying("Hej ø", in: bundle)))
        let changes = Log<Int>()
        withObservationTracking {
            _ = model.entries
        } onChange: {
            changes.add(1)
        }
        #expect(!model.canSend)
        model.draft = "Hi"
        await model.send()
        #expect(model.entries.map(\.text) == ["Hi", "Hej ø"] && changes.values == [1])
        #expect(model.draft.isEmpty && !model.isReplying && model.lastGeneration?.stopReason == .endOfSequence)

        model.draft = String(repeating: "x", count: 600)
        await model.send()
        #expect(model.entries.count == 2 && model.draft.count == 600 && model.errorMessage?.contains("context") == true)
        await model.clear()
        #expect(model.entries.isEmpty)
    }
}
