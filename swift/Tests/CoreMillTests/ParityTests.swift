import Foundation
import Testing

@testable import CoreMill

/// The Swift host against Python's, on the same saved bundles.
struct ParityTests {
    /// One loaded bundle takes the prompts from the longest down and up again, so that stale masks and rows show.
    @Test(arguments: Fixtures.shared.replies.keys.sorted())
    func greedyRepliesEqualPythons(name: String) async throws {
        let (bundle, cases) = (try await load(name), try #require(Fixtures.shared.replies[name]))
        for expected in cases.reversed() + cases.suffix(2) {
            let log = Log<[Float]>()
            let reply = try await bundle.generate(.tokens(expected.prompt), options: .tokens(4).logging(to: log))
            #expect(reply.tokens == expected.tokens && reply.stopReason.rawValue == expected.stop)
            let kept = log.values.map { row in stride(from: 0, to: row.count, by: expected.step).map { row[$0] } }
            #expect(worstError(kept, expected.logits) < 0.02, "a prompt of \(expected.prompt.count)")
        }
    }

    @Test func seededSamplesEqualPythons() async throws {
        let bundle = try await load("fp32")
        for sample in Fixtures.shared.samples {
            var options = GenerationOptions.tokens(20)
            (options.seed, options.temperature, options.topK) = (sample.seed, sample.temperature ?? 0, sample.topK)
            (options.topP, options.minP, options.logitBias) = (
                sample.topP ?? 1, sample.minP ?? 0, sample.logitBias ?? [:]
            )
            options.repetitionPenalty = sample.repetitionPenalty ?? 1
            (options.presencePenalty, options.frequencyPenalty) = (
                sample.presencePenalty ?? 0, sample.frequencyPenalty ?? 0
            )
            let reply = try await bundle.generate(.tokens([5, 6, 7]), options: options)
            #expect(reply.tokens == sample.tokens, "seed \(sample.seed)")
            #expect(Array(reply.text.utf8) == Array(sample.text.utf8))
        }
    }

    @Test func logprobsAreThoseOfTheUnchangedLogits() async throws {
        let expected = try #require(Fixtures.shared.replies["fp32"]?.first)
        var options = GenerationOptions.tokens(1)
        (options.logprobs, options.logitBias) = (2, [9: 50])
        let made = try #require(await load("fp32").generate(.tokens(expected.prompt), options: options).logprobs.first)
        let logits = expected.logits[0].map(Double.init)
        let total = log(logits.map(exp).reduce(0, +))
        #expect(made.id == 9 && abs(made.logprob - (logits[9] - total)) < 0.01)
        #expect(made.top.map(\.id) == Array(logits.indices.sorted { logits[$0] > logits[$1] }.prefix(2)))
    }

    @Test func outputsNeedNoBackings() async throws {
        var configuration = ModelBundle.Configuration.testing()
        configuration.reusesOutputArrays = false
        let bundle = try await ModelBundle.load(contentsOf: Fixtures.url("lfm2-io"), configuration: configuration)
        let expected = try #require(Fixtures.shared.replies["lfm2-io"]?[4])
        #expect(try await bundle.generate(.tokens(expected.prompt), options: .tokens(4)).tokens == expected.tokens)
    }

    @Test(arguments: ["llama-state", "gemma4-io-ladder", "qwen3_5-state-ladder"])
    func selfTestPasses(name: String) async throws {
        let result = try await load(name).selfTest()
        #expect(result.passed && result.errors.count == 8)
    }

    @Test func selfTestFailsOnAWrongTable() async throws {
        let folder = try Fixtures.copy("llama-state")
        let table = try FileHandle(forWritingTo: folder.appendingPathComponent("embeddings.safetensors"))
        try table.seek(toOffset: 1000)
        try table.write(contentsOf: Data(count: 15_000))
        #expect(try await !load(folder).selfTest().passed)
    }

    @Test func selfTestIsRefusedWhereNoneIsStored() async throws {
        let folder = try Fixtures.copy("anemll", replacing: #"_test":"#, with: #"_unused":"#)
        await expectRefusal("no self-test") { try await load(folder).selfTest() }
    }

    #if !(os(macOS) && arch(x86_64))
        @Test func halvesConvertAsFloat16Does() {
            let halves = (0...UInt16.max).filter { !Float16(bitPattern: $0).isNaN }
            #expect(halves.allSatisfy { Float(half: $0).bitPattern == Float(Float16(bitPattern: $0)).bitPattern })
            let floats = stride(from: 0, to: UInt32.max, by: 0x1000 * 3).map(Float.init(bitPattern:)).filter {
                !$0.isNaN
            }
            #expect(floats.allSatisfy { $0.half == Float16($0).bitPattern })
            #expect(Float(half: Float.nan.half).isNaN)
        }
    #endif
}
