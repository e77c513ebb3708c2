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

    @Test func aChatEncodesEachPictureOnce() async throws {
        let (bundle, calls) = (try await load("v2/native-vision/bundle"), Log<String>())
        let pictures = try [3, 7].map { step in
            try Picture(width: 64, height: 64, rgb: (0..<64 * 64 * 3).map { UInt8($0 * step % 251) })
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
