import CoreML
import Foundation
import Synchronization

/// A loaded bundle. Load it once and share it: any task may call it at any time.
public final class ModelBundle: Sendable {
    /// How a bundle is loaded.
    public struct Configuration: Sendable {
        /// Where Core ML may run the models. It decides for each op.
        public var computeUnits: MLComputeUnits
        /// Where downloads and compiled models are kept.
        public var storage: URL
        /// In place of the bundle's own.
        public var tokenizer: (any TextTokenizer)?
        /// Whether Core ML is asked to write its outputs into the same arrays at each step.
        public var reusesOutputArrays = true

        /// The defaults suit an app on an iPhone.
        public init(
            computeUnits: MLComputeUnits = .cpuAndNeuralEngine, storage: URL = .coreMillStorage,
            tokenizer: (any TextTokenizer)? = nil
        ) {
            (self.computeUnits, self.storage, self.tokenizer) = (computeUnits, storage, tokenizer)
        }
    }

    /// How far loading has come.
    public struct Progress: Sendable, Equatable {
        /// What is being done. The stages come in this order.
        public enum Stage: Sendable {
            case downloading, compiling, loading
        }

        /// What is being done.
        public let stage: Stage
        /// The share of that stage that is done, from 0 to 1.
        public let fraction: Double
    }

    /// How many tokens a prompt and its reply may have together.
    public let contextLength: Int
    let generator: Generator
    let folder: BundleFolder
    let configuration: Configuration
    /// In a bundle with a router, the model that was chosen last.
    let routed = Mutex<(route: String, model: ModelBundle)?>(nil)
    /// The cache of the last call, whose prompt the next may start with. A call that finds none makes its own.
    private let idle = Mutex<Session?>(nil)

    var manifest: Manifest { generator.runner.manifest }

    private init(generator: Generator, folder: BundleFolder, configuration: Configuration) {
        (self.generator, self.folder, self.configuration) = (generator, folder, configuration)
        contextLength = generator.runner.ladder.last ?? folder.manifest.context
    }

    /// Loads the bundle in a folder. Its packages are compiled on the first load only.
    /// - Parameters:
    ///   - folder: What `coremill convert` wrote.
    ///   - configuration: How to load it.
    ///   - progress: Called on any thread.
    /// - Returns: The bundle. Its decoder is loaded now, and each other package at its first use.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public static func load(
        contentsOf folder: URL, configuration: Configuration = .init(),
        progress: @escaping @Sendable (Progress) -> Void = { _ in }
    ) async throws -> ModelBundle {
        let bundle = try BundleFolder(folder)
        let manifest = bundle.manifest
        let calls = manifest.plans.filter { $0.value.phase ?? $0.key != "score" }.flatMap(\.value.calls)
        for call in calls { _ = try manifest.function(call) }
        try manifest.text.tokenizer.map(bundle.check)
        let tables = try manifest.tables.mapValues { try Table($0, in: bundle) }
        let tokenizer =
            try configuration.tokenizer
            ?? manifest.text.tokenizer.map {
                let (file, vision) = (folder.appendingPathComponent($0), try? manifest.recipes.vision?.result.get())
                return try BundleTokenizer(file: file, settings: manifest.text, vision: vision)
            }

        var compiled: [String: URL] = [:]
        let packages = Set(calls.map(\.package)).sorted()
        for (index, package) in packages.enumerated() {
            try Task.checkCancellation()
            progress(Progress(stage: .compiling, fraction: Double(index) / Double(packages.count)))
            compiled[package] = try await bundle.compiled(package, in: configuration.storage)
        }
        progress(Progress(stage: .compiling, fraction: 1))
        let runner = Runner(manifest, compiled: compiled, tables: tables, configuration: configuration)
        try await runner.perform { runner in
            guard let shortest = runner.ladder.first else { return progress(Progress(stage: .loading, fraction: 1)) }
            _ = try runner.step(for: shortest) { progress(Progress(stage: .loading, fraction: $0)) }
        }
        return ModelBundle(
            generator: Generator(runner: runner, tokenizer: tokenizer), folder: bundle, configuration: configuration)
    }

    /// Loads a bundle from the hub. It is downloaded only if this device has no whole copy, so it then works offline.
    ///
    /// To look for a newer one, call ``HubRepository/download(to:progress:)`` first.
    public static func load(
        _ repository: HubRepository, configuration: Configuration = .init(),
        progress: @escaping @Sendable (Progress) -> Void = { _ in }
    ) async throws -> ModelBundle {
        if !repository.isDownloaded(in: configuration.storage) {
            try await repository.download(to: configuration.storage) {
                progress(Progress(stage: .downloading, fraction: $0))
            }
        }
        let folder = repository.folder(in: configuration.storage)
        return try await load(contentsOf: folder, configuration: configuration, progress: progress)
    }

    /// The sampling that the model's makers recommend, or the defaults if they name none.
    public var recommendedOptions: GenerationOptions {
        let own = manifest.text.sampling
        var options = GenerationOptions(temperature: own?.temperature ?? 0, topK: own?.topK, topP: own?.topP ?? 1)
        (options.minP, options.repetitionPenalty) = (own?.minP ?? 0, own?.repetitionPenalty ?? 1)
        return options
    }

    /// The ids that ``generate(_:options:)`` would feed.
    public func encode(_ prompt: Prompt, options: GenerationOptions = .init()) throws -> [Int] {
        try generator.encode(prompt, options: options).ids
    }

    /// The whole reply. If its task is cancelled, it throws `CancellationError`.
    public func generate(_ prompt: Prompt, options: GenerationOptions = .init()) async throws -> Generation {
        try await stream(prompt, options: options).wholeResult()
    }

    /// The reply as it comes. Replies that run at once take turns, each with a KV cache of its own.
    public func stream(_ prompt: Prompt, options: GenerationOptions = .init()) -> TextStream {
        stream { [generator] in (try generator.encode(prompt, options: options), options) }
    }

    func stream(_ prepare: @escaping @Sendable () throws -> (EncodedPrompt, GenerationOptions)) -> TextStream {
        TextStream { [self] emit in
            let (prompt, options) = try prepare()
            let session = idle.withLock { $0.take() } ?? Session()
            defer { idle.withLock { $0 = session } }
            return try await generator.reply(
                to: prompt, options: options, in: session, on: generator.runner, emit: emit)
        }
    }

    /// A conversation with a KV cache of its own.
    /// - Parameters:
    ///   - system: Instructions, which are kept however long it grows.
    ///   - history: Earlier turns, such as those that an app has stored.
    ///   - options: For every reply that is given no others.
    /// - Returns: The chat, which has run nothing yet.
    public func makeChat(system: String? = nil, history: [Message] = [], options: GenerationOptions = .init()) -> Chat {
        Chat(self, messages: (system.map { [.system($0)] } ?? []) + history, options: options)
    }
}
