import Foundation
import Testing

@testable import CoreMill

/// `tests/swift/test_saved_chats.py` has each kind of cache, and the files that cross to Python and back.
struct SavedChatTests {
    private let file = Fixtures.scratch().appendingPathComponent("chat")

    private func next(in chat: Chat, _ message: Message = .user("More")) async throws -> (Generation, [[Float]]) {
        let log = Log<[Float]>()
        return (try await chat.send([message], options: .tokens(3).logging(to: log)), log.values)
    }

    @Test func aResumedChatIsOneThatNeverStopped() async throws {
        let bundle = try await load("tools")
        let call = ToolCall(id: "1", name: "weather", arguments: TextTests.arguments)
        let history: [Message] = [
            .user("\u{feff}é\0\n🙂\u{2028}"), .assistant("", reasoning: "Hm", toolCalls: [call]),
            .tool("9", answering: call),
        ]
        let options = try GenerationOptions(tools: [TextTests.weather]).saying("Yes", in: bundle)
        let chats = (0..<2).map { _ in bundle.makeChat(system: "Rules", history: history, options: options) }
        for chat in chats { _ = try await chat.send("Sure?") }
        try await chats[0].save(to: file)
        let resumed = try await load("tools").resumeChat(from: file, options: options)
        #expect(resumed.resumption == .whole && resumed.messages == chats[1].messages)
        #expect(
            try Chat.messages(savedIn: file).map { Array($0.content.utf8) }
                == chats[1].messages.map { Array($0.content.utf8) })
        let (ours, expected) = (try await next(in: resumed), try await next(in: chats[1]))
        #expect(ours.0.cachedTokens == expected.0.cachedTokens && ours.0.cachedTokens > 300)
        // The interpreter holds a state in fp32, and rounds it when it is read.
        #expect(ours.0.tokens == expected.0.tokens && worstError(ours.1, expected.1) < 0.005)
    }

    @Test(arguments: ["llama-io", "lfm2-state", "gemma3-io-ladder"])
    func aSystemPromptIsReadOnceForManyChats(name: String) async throws {
        let bundle = try await load(name)
        try await bundle.makeChat(system: "Rules").save(to: file)
        for text in ["a", "\n"] {
            let ours = try await next(in: bundle.resumeChat(from: file), .user(text))
            let fresh = try await next(in: bundle.makeChat(system: "Rules"), .user(text))
            #expect(ours.0.cachedTokens >= 20 && fresh.0.cachedTokens == 0 && worstError(ours.1, fresh.1) < 0.005)
        }
    }

    @Test func picturesComeBackWithTheirCache() async throws {
        let bundle = try await load("v2/native-vision/bundle")
        let picture = try RGBImage(width: 64, height: 64, rgb: (0..<64 * 64 * 3).map { UInt8($0 * 3 % 251) })
        let chat = bundle.makeChat(options: .tokens(2))
        let first = try await chat.send([.user("A", pictures: [picture])])
        try await chat.save(to: file)
        let resumed = try await bundle.resumeChat(from: file)
        #expect(resumed.messages == chat.messages)
        let (ours, expected) = (try await next(in: resumed), try await next(in: chat))
        #expect(ours.0.cachedTokens == expected.0.cachedTokens && ours.0.cachedTokens >= first.promptTokens - 1)
        #expect(ours.0.tokens == expected.0.tokens && worstError(ours.1, expected.1) < 0.005)
    }

    @Test func anyDamageIsNoticedAndTheHistoryIsKept() async throws {
        let bundle = try await load("tools")
        let chat = bundle.makeChat(options: .tokens(2))
        _ = try await chat.send("Hi")
        try await chat.save(to: file)
        let whole = try Data(contentsOf: file)
        let line = try #require(whole.dropFirst(14).firstIndex(of: 10))
        let places: [Int] = [
            0, 13, 14, 100, line, line + 1, whole.count / 2, whole.count - line + 12, whole.count - 9, whole.count - 1,
        ]
        let flipped = places.map { place in
            var copy = whole
            copy[place] = ~copy[place]
            return copy
        }
        let cuts: [Int] = [line, line + 1, whole.count / 2, whole.count - 1]
        for damaged in flipped + cuts.map({ whole[..<$0] }) {
            try damaged.write(to: file)
            let resumed = try await bundle.resumeChat(from: file)
            #expect(resumed.resumption == .damaged && resumed.messages == chat.messages && resumed.session.ids.isEmpty)
        }
        for lost in [Data(), whole.prefix(100)] {
            try lost.write(to: file)
            await expectRefusal("too damaged to read") { try await bundle.resumeChat(from: file) }
        }
    }

    @Test func anotherBundlesCacheIsLeftAlone() async throws {
        let chat = try await load("llama-state").makeChat(system: "Rules")
        try await chat.save(to: file)
        let resumed = try await load("compressed").resumeChat(from: file)
        #expect(resumed.resumption == .otherBundle && resumed.messages == chat.messages && resumed.session.ids.isEmpty)
        #expect(try await load(Fixtures.copy("llama-state")).resumeChat(from: file).resumption == .whole)
    }

    @Test func whatLeftTheHistoryIsNotInTheFile() async throws {
        let bundle = try await load("tools")
        let chat = bundle.makeChat(options: .tokens(2))
        _ = try await chat.send("A secret")
        await chat.reset()
        try await chat.save(to: file)
        let cache = try #require(ChatFile(contentsOf: file, bundle: bundle.contentHash).cache)
        #expect(bundle.tokenizer?.decode(cache.ids) == "<|im_start|>user:")
        #expect(cache.arrays.values.map { $0.shape.dropLast().last } == [cache.ids.count])
        chat.dropCache()
        try await chat.save(to: file)
        #expect(try await bundle.resumeChat(from: file).resumption == .noCache)
    }
}
