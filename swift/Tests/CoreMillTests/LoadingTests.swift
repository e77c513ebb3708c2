import CoreML
import Foundation
import Testing

@testable import CoreMill

/// Downloads are tested from Python, which has the server.
struct LoadingTests {
    @Test func packagesAreCompiledOnceAndProgressRunsInOrder() async throws {
        let (storage, log) = (Fixtures.scratch(), Log<ModelBundle.Progress>())
        func compiled() async throws -> [String: Int?] {
            _ = try await ModelBundle.load(
                contentsOf: Fixtures.url("separate"), configuration: .testing(storage: storage), progress: log.add)
            let names = try FileManager.default.subpathsOfDirectory(atPath: storage.path).filter {
                $0.hasSuffix(".mlmodelc")
            }
            let inodes = try names.map {
                try FileManager.default.attributesOfItem(atPath: storage.path + "/" + $0)[.systemFileNumber]
                    as? NSNumber
            }
            return Dictionary(uniqueKeysWithValues: zip(names, inodes.map { $0?.intValue }))
        }
        let first = try await compiled()
        let places = log.values.map { ($0.stage == .loading ? 2 : 0) + $0.fraction }
        #expect(places == places.sorted() && places.first == 0 && places.last == 3)
        #expect(try await first == compiled() && first.count >= 4 && !first.values.contains(nil))
    }

    @Test(arguments: [
        (#""format_version": 3"#, #""format_version": 99"#, "Upgrade CoreMill"),
        (#""kind": "write_index""#, #""kind": "novel""#, "the role novel"),
        (#""context": 44"#, #""context": 4400"#, "does not fit its role"),
        (#""context": 44"#, #""context": -1"#, "a size that no model has"),
        (#""vocabulary": 277"#, #""vocabulary": 300"#, "do not make up the vocabulary"),
        (#""vocabulary": 277"#, #""vocabulary": "many""#, "vocabulary"),
        (#""file": "embeddings.safetensors""#, #""file": "../embeddings.safetensors""#, "not a path inside"),
        (#""function": "decode""#, #""function": "other""#, "does not list it"),
    ])
    func aWrongManifestIsRefused(old: String, new: String, phrase: String) async throws {
        let folder = try Fixtures.copy("llama-state", replacing: old, with: new)
        await expectRefusal(phrase) { try await load(folder) }
    }

    @Test(arguments: ["embeddings.safetensors", "tokenizer.json", "weight.bin"])
    func aShortOrMissingFileIsNamed(name: String) async throws {
        let folder = try Fixtures.copy("llama-state")
        let path = try #require(
            FileManager.default.subpathsOfDirectory(atPath: folder.path).first { $0.hasSuffix(name) })
        try FileHandle(forWritingTo: folder.appendingPathComponent(path)).truncate(atOffset: 100)
        await expectRefusal(name) { try await load(folder) }
        try FileManager.default.removeItem(at: folder.appendingPathComponent(path))
        await expectRefusal(name) { try await load(folder) }
    }

    @Test func sharedEmbeddingsAreReadFromACompiledModelOnlyIfItsWeightsAreUnchanged() async throws {
        let (folder, files) = (try Fixtures.copy("shared-palettes"), FileManager.default)
        let expected = try await load(folder).generate("Hi", options: .tokens(8)).tokens
        let package = folder.appendingPathComponent("head_1.mlpackage")
        let compiled = folder.appendingPathComponent("head_1.mlmodelc")
        try files.moveItem(at: await MLModel.compileModel(at: package), to: compiled)
        try files.removeItem(at: package)
        #expect(try await load(folder).generate("Hi", options: .tokens(8)).tokens == expected)

        let weights = compiled.appendingPathComponent("weights/weight.bin")
        var bytes = try Data(contentsOf: weights)
        bytes[bytes.count / 2] ^= 1
        try bytes.write(to: weights, options: .atomic)
        await expectRefusal("holds other bytes") { try await load(folder) }
    }

    @Test func anAppReadsTheMemoryAndTheLossFromTheManifest() async throws {
        let bundle = try await load("shared-palettes")
        let need = try #require(bundle.memoryNeeds.last)
        #expect(need.context == bundle.contextLength && 0 < need.cache && need.cache < need.least)
        #expect(try #require(bundle.compressionLoss?.kl) > 0)
        #expect(try await load("llama-state").compressionLoss == nil)
    }

    @Test func aRefusedLoadNamesItsCausesAndACure() async throws {
        func failure(_ text: String, _ more: [String: Any] = [:]) -> NSError {
            NSError(domain: "CoreML", code: 0, userInfo: more.merging([NSLocalizedDescriptionKey: text]) { $1 })
        }
        let plan = failure("No plan.", ["NSMultipleUnderlyingErrorsKey": [failure("The compiler failed.")]])
        let error = failure(
            "`.functionName` must be nil unless the model type is ML Program.", [NSUnderlyingErrorKey: plan])
        let call = Manifest.Call(package: "chunk_1.mlpackage", function: "decode")
        let message = CoreMillError.loading(call, on: .cpuAndNeuralEngine, failedWith: error).localizedDescription
        for phrase in ["decode of chunk_1", "No plan.", "The compiler failed.", "refuses a function", ".cpuOnly"] {
            #expect(message.contains(phrase))
        }

        let folder = try Fixtures.copy("llama-state")
        try FileManager.default.moveItem(
            at: folder.appendingPathComponent("chunk_1.mlpackage"),
            to: folder.appendingPathComponent("chunk_1.mlmodelc"))
        await expectRefusal("Run `coremill doctor`") { try await load(folder) }
    }

    @Test func aLengthOfALadderIsUnloadedOnceNoSequenceUsesIt() async throws {
        let bundle = try await load("llama-state-ladder")
        let shortest = try await bundle.runner.perform { runner in
            weak var shortest = try runner.step(for: runner.ladder[0])
            let session = Session()
            try await session.start([5, 6], on: runner)
            let wasKept = shortest != nil
            try await session.start(Array(5..<25), on: runner)
            defer { shortest = nil }
            return (wasKept: wasKept, isKept: shortest != nil)
        }
        #expect(shortest.wasKept && !shortest.isKept)
    }

    @Test func whatIsNoTextBundleIsRefused() async {
        await expectRefusal("is not a bundle") { try await load("sources") }
        await expectRefusal("generates no tokens") { try await load("v1/pointer/bundle").generate(.tokens([5])) }
    }

    /// Whichever number of the manifest is wrong, the bundle runs or throws.
    @Test(arguments: ["lfm2-io", "v1/native-compressed/bundle", "shared-palettes"])
    func noWrongNumberTraps(name: String) async throws {
        let (folder, storage) = (try Fixtures.copy(name), Fixtures.scratch())
        let file = folder.appendingPathComponent("coremill.json")
        // The self-test's prompts are most of the numbers, and generating reads none of them.
        let whole = try #require(JSONValue(parsing: String(contentsOf: file, encoding: .utf8)))
        let text = try #require(whole["text"]).setting("prompt_test", to: .null)
        let json = whole.setting("text", to: text).description
        var (random, refused) = (SeededGenerator(seed: 0), 0)
        let numbers = json.ranges(of: /[ \[]\d+[,\]]/)
        for wrong in ["0", "-1", "1", "3", "100", "9223372036854775807"] {
            for _ in 0..<12 {
                let place = numbers[Int(random.uniform() * Double(numbers.count))]
                let digits = json.index(after: place.lowerBound)..<json.index(before: place.upperBound)
                try Data(json.replacingCharacters(in: digits, with: wrong).utf8).write(to: file)
                do {
                    let bundle = try await load(folder, storage: storage)
                    _ = try await bundle.generate(.tokens(Array(3..<14)), options: .tokens(2))
                } catch is CoreMillError {
                    refused += 1
                }
            }
        }
        #expect((10..<72).contains(refused))
    }

    @Test func badPromptsAndOptionsAreRefusedAndDisturbNothing() async throws {
        let bundle = try await load("llama-state")
        let prompts: [(Prompt, String)] = [
            (.tokens([]), "empty"), (.tokens([-1]), "no row"), (.tokens([277]), "no row"),
            (.messages([]), "no message"),
            (.tokens(Array(0..<45)), "has 45 tokens"),
        ]
        for (prompt, phrase) in prompts { await expectRefusal(phrase) { try await bundle.generate(prompt) } }
        let changes: [String: (inout GenerationOptions) -> Void] = [
            "maxTokens": { $0.maxTokens = 0 }, "temperature": { $0.temperature = .nan }, "topK": { $0.topK = -1 },
            "topP": { $0.topP = 0 }, "minP": { $0.minP = 2 }, "repetitionPenalty": { $0.repetitionPenalty = 0 },
            "logitBias": { $0.logitBias = [999: 1] }, "stop": { $0.stop = [""] }, "logprobs": { $0.logprobs = -1 },
            "leaves tools out": { $0.tools = [TextTests.weather] },
            "must keep": { $0.logitProcessors = [{ scores, _ in scores = [] }] },
            "leave no token": { $0.logitProcessors = [{ scores, _ in scores = scores.map { _ in -.infinity } }] },
        ]
        for (phrase, change) in changes {
            var options = GenerationOptions()
            change(&options)
            await expectRefusal(phrase) { try await bundle.generate("Hi", options: options) }
        }
        for temperature in [Double.leastNonzeroMagnitude, .greatestFiniteMagnitude] {
            for topK in [nil, 3, Int.max] {
                let options = GenerationOptions(maxTokens: 1, temperature: temperature, topK: topK, topP: 1e-300)
                #expect(try await bundle.generate("Hi", options: options).tokens.count == 1)
            }
        }
        let expected = try #require(Fixtures.shared.replies["llama-state"]?[3])
        #expect(try await bundle.generate(.tokens(expected.prompt), options: .tokens(4)).tokens == expected.tokens)
    }
}
