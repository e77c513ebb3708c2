import CoreML
import Foundation
import Testing

@testable import CoreMill

struct LifeCycleTests {
    private func expected(_ name: String) throws -> Fixtures.Reply { try #require(Fixtures.shared.replies[name]?[4]) }

    @Test(arguments: ["llama-state-ladder", "lfm2-io"])
    func anUnloadedBundleLoadsAgain(name: String) async throws {
        let (bundle, expected) = (try await load(name), try expected(name))
        for _ in 0..<2 {
            let reply = try await bundle.generate(.tokens(expected.prompt), options: .tokens(4))
            #expect(await bundle.isLoaded && reply.tokens == expected.tokens && reply.cachedTokens == 0)
            await bundle.unload()
            #expect(await !bundle.isLoaded)
        }
    }

    @Test(arguments: ["llama-state", "v2/native-vision/bundle", "v2/native-whisper/bundle", "v2/embedding/bundle"])
    func afterPrewarmingNoPackageIsLeftToLoad(name: String) async throws {
        let storage = Fixtures.scratch()
        let bundle = try await load(Fixtures.url(name), storage: storage)
        await bundle.unload()
        try await bundle.prewarm()
        try FileManager.default.moveItem(at: storage, to: Fixtures.scratch())
        try await bundle.prewarm()
        #expect(await bundle.isLoaded)
        await bundle.unload()
        await expectRefusal("could not load") { try await bundle.prewarm() }
    }

    @Test func aReplyGoesOnThroughCriticalPressure() async throws {
        let (bundle, expected) = (try await load("llama-state-ladder"), try expected("llama-state-ladder"))
        let stream = bundle.stream(.tokens(expected.prompt), options: .tokens(4))
        for _ in 0..<8 { await bundle.relieveMemoryPressure(.critical) }
        #expect(try await stream.result().tokens == expected.tokens)
    }

    @Test func aChatLosesItsCacheOnlyUnderCriticalPressure() async throws {
        let bundle = try await load("tools")
        let chat = bundle.makeChat(system: "Rules", options: .tokens(1))
        try await chat.prewarm()
        _ = try await bundle.generate("Hi", options: .tokens(1))
        await bundle.relieveMemoryPressure(.warning)
        #expect(try await bundle.generate("Hi", options: .tokens(1)).cachedTokens == 0)
        await bundle.unload()
        #expect(try await chat.send("Hi").cachedTokens > 10)
        await bundle.relieveMemoryPressure(.critical)
        #expect(await !bundle.isLoaded)
        #expect(try await chat.send("Hi").cachedTokens == 0 && chat.messages.count == 5)
    }

    #if os(Linux)
        /// Every other test uses the CPU alone, and so is not refused.
        @Test func aRefusedPredictionRunsOnTheCPU() async throws {
            var configuration = ModelBundle.Configuration(storage: Fixtures.scratch())
            let (folder, expected) = (Fixtures.url("qwen3_5-state"), try expected("qwen3_5-state"))
            let bundle = try await ModelBundle.load(contentsOf: folder, configuration: configuration)
            configuration.fallsBackToCPU = false
            let strict = try await ModelBundle.load(contentsOf: folder, configuration: configuration)
            var options = GenerationOptions.tokens(4)
            options.logitProcessors = [{ _, _ in StandInDevice.isInBackground.store(true, ordering: .relaxed) }]
            let reply = try await bundle.generate(.tokens(expected.prompt), options: options)
            await expectRefusal("refuses work") { try await strict.generate(.tokens([5]), options: .tokens(1)) }
            StandInDevice.isInBackground.store(false, ordering: .relaxed)
            #expect(reply.tokens == expected.tokens && bundle.cpuFallbacks > 0)

            _ = try await bundle.generate(.tokens([5]), options: .tokens(30))
            let before = bundle.cpuFallbacks
            _ = try await bundle.generate(.tokens([6]), options: .tokens(3))
            #expect(bundle.cpuFallbacks == before)
        }
    #endif

    @Test(
        arguments: [
            ("tools", [.generate, .chat, .schemas, .tools, .thinking]),
            ("v2/native-vision/bundle", [.generate, .chat, .schemas, .pictures]), ("v2/embedding/bundle", [.embed]),
            ("v2/native-whisper/bundle", [.transcribe]), ("v2/native-router/bundle", [.transcribe]),
        ] as [(String, Set<BundleInfo.Capability>)])
    func theManifestAloneDescribesABundle(name: String, capabilities: Set<BundleInfo.Capability>) throws {
        let (folder, whole) = (Fixtures.scratch(), Fixtures.url(name))
        try folder.makeLastingFolder()
        try FileManager.default.copyItem(
            at: whole.appending(path: "coremill.json"), to: folder.appending(path: "coremill.json"))
        let info = try BundleInfo(contentsOf: folder)
        let sizes = whole.filesWithin.filter { $0.path != "coremill.json" }.compactMap(\.url.size)
        #expect(info.capabilities == capabilities && info.downloadSize == sizes.reduce(0, +))
    }
}
