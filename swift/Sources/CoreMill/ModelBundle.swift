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
        /// A tokenizer to use in place of the bundle's own.
        public var tokenizer: (any TextTokenizer)?
        /// Whether prefill loads in the background while replies already run, and the context's next length ahead.
        public var loadsInBackground = true
        /// Whether Core ML is asked to write its outputs into the same arrays at each step.
        public var reusesOutputArrays = true
        /// Whether a prediction that fails, as one may in the background, is tried again on the CPU.
        public var fallsBackToCPU = true
        /// Whether the bundle frees memory when the system is short of it: see ``ModelBundle/MemoryPressure``.
        public var respondsToMemoryPressure = true

        /// Creates a configuration. The defaults suit an app on an iPhone.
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
            /// Files are being fetched from the hub.
            case downloading
            /// Packages are being compiled.
            case compiling
            /// Core ML is loading the decoder.
            case loading
        }

        /// What is being done.
        public let stage: Stage
        /// The share of that stage that is done, from 0 to 1.
        public let fraction: Double
    }

    /// How many tokens a prompt and its reply may have together.
    public let contextLength: Int
    /// The tokenizer, as for counting tokens and cutting text. A bundle that takes only ids has none.
    public let tokenizer: (any TextTokenizer)?
    let runner: Runner
    /// The rows of the LM head that have no token. Heads are often padded.
    let tokenless: [Int]
    let folder: BundleFolder
    let configuration: Configuration
    private let lease: Storage.Lease
    let routed = Mutex<(route: String, model: ModelBundle)?>(nil)
    let cacheHolders = Mutex<[WeakCacheHolder]>([])
    private let watcher = MemoryWatcher()
    private let hash = Mutex<String?>(nil)
    private let idle = Mutex<Session?>(nil)
    private let index = Mutex<TokenIndex?>(nil)
    private let fingerprint = Mutex<Int?>(nil)

    var manifest: Manifest { runner.manifest }

    private init(
        runner: Runner, tokenizer: (any TextTokenizer)?, folder: BundleFolder, configuration: Configuration,
        lease: Storage.Lease
    ) {
        self.runner = runner
        self.lease = lease
        self.tokenizer = tokenizer
        self.folder = folder
        self.configuration = configuration
        contextLength = runner.ladder.last ?? folder.manifest.context
        let rows = 0..<(runner.ladder.isEmpty ? 0 : folder.manifest.vocabulary)
        tokenless = tokenizer.map { known in rows.filter { known.kind(of: $0) == nil } } ?? []
        if configuration.respondsToMemoryPressure { watcher.notify(self) }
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
        try await load(route: "", of: folder, configuration: configuration, progress: progress)
    }

    /// Loads the bundle in `owner`, or one of its routes if `route` is not empty.
    private static func load(
        route: String, of owner: URL, configuration: Configuration, progress: @escaping @Sendable (Progress) -> Void
    ) async throws -> ModelBundle {
        let folder = route.isEmpty ? owner : owner.appendingPathComponent(route)
        let bundle = try BundleFolder(folder)
        let manifest = bundle.manifest
        let calls = manifest.plans.filter { $0.value.phase ?? $0.key != "score" }.flatMap(\.value.calls)
        for call in calls { _ = try manifest.function(call) }
        let tables = try manifest.tables.mapValues { try Table($0, in: bundle) }
        let tokenizer = try configuration.tokenizer ?? bundle.tokenizer()

        var compiled: [String: URL] = [:]
        let packages = Set(calls.map(\.package)).sorted()
        let storage = Storage(configuration.storage)
        var keys: [String: String] = [:]
        for package in packages where !bundle.compiledBeside(package).exists {
            keys[package] = try bundle.key(ofPackage: package)
        }
        let lease = try storage.claim(Array(keys.values), for: owner, route: route, routes: manifest.routes ?? [])
        for (index, package) in packages.enumerated() {
            try Task.checkCancellation()
            progress(Progress(stage: .compiling, fraction: Double(index) / Double(packages.count)))
            if let key = keys[package] {
                compiled[package] = try await storage.model(key, compiling: package, of: bundle)
            } else {
                compiled[package] = bundle.compiledBeside(package)
            }
        }
        progress(Progress(stage: .compiling, fraction: 1))
        let runner = Runner(manifest, compiled: compiled, tables: tables, configuration: configuration)
        try await runner.perform { runner in
            guard let shortest = runner.ladder.first else { return progress(Progress(stage: .loading, fraction: 1)) }
            _ = try runner.step(for: shortest) { progress(Progress(stage: .loading, fraction: $0)) }
        }
        return ModelBundle(
            runner: runner, tokenizer: tokenizer, folder: bundle, configuration: configuration, lease: lease)
    }

    /// Loads only the tokenizer of the bundle in a folder, as for counting tokens. No model is compiled or loaded.
    /// - Throws: ``CoreMillError``.
    public static func loadTokenizer(contentsOf folder: URL) throws -> any TextTokenizer {
        guard let tokenizer = try BundleFolder(folder).tokenizer() else {
            throw CoreMillError.unsupported("\(folder.path) has no tokenizer.")
        }
        return tokenizer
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
        try? Storage(configuration.storage).note(repository)  // a download of 0.2.0 has no record yet
        let folder = repository.folder(in: configuration.storage)
        return try await load(contentsOf: folder, configuration: configuration, progress: progress)
    }

    func neededTokenizer() throws -> any TextTokenizer {
        guard let tokenizer else {
            throw CoreMillError.unsupported("This bundle has no tokenizer. Give it ids, or a tokenizer of your own.")
        }
        return tokenizer
    }

    /// Returns the vocabulary by its bytes, which is indexed at its first use.
    func tokenIndex() throws -> TokenIndex {
        try index.withLock { index in
            let made = try index ?? TokenIndex(neededTokenizer(), count: manifest.vocabulary)
            index = made
            return made
        }
    }

    /// The hash of the packages and tables. Nil if the manifest lists none, and they cannot be read.
    var contentHash: String? {
        hash.withLock { hash in
            hash = try? hash ?? folder.contentHash()
            return hash
        }
    }

    func dropSpareMemory() {
        idle.withLock { $0 = nil }
        index.withLock { $0 = nil }
        routed.withLock { $0?.model }?.dropSpareMemory()
    }

    /// Lends `work` the KV cache of the last call, whose prompt the next may start with, or else a new one.
    func withSession<Result>(_ work: (Session) async throws -> Result) async rethrows -> Result {
        let session = takeSession()
        defer { keep(session) }
        return try await work(session)
    }

    func takeSession() -> Session { idle.withLock { $0.take() } ?? Session() }

    func keep(_ session: Session) { idle.withLock { $0 = session } }

    /// Returns a hash of every token and its id, to tell within a process whether two bundles share a vocabulary.
    func tokenizerFingerprint() throws -> Int {
        let tokenizer = try neededTokenizer()
        return fingerprint.withLock { known in
            if let known { return known }
            var hasher = Hasher()
            for id in 0..<manifest.vocabulary where tokenizer.kind(of: id) != nil {
                hasher.combine(id)
                hasher.combine(tokenizer.bytes(of: id) ?? Array(tokenizer.decode([id]).utf8))
            }
            known = hasher.finalize()
            return known ?? 0
        }
    }

    /// Loads the bundle of one of the manifest's routes. Only the last one stays loaded.
    func model(of route: String) async throws -> ModelBundle {
        if let last = routed.withLock({ $0.take() }), last.route == route {
            routed.withLock { $0 = last }
            return last.model
        }
        let model = try await Self.load(route: route, of: folder.url, configuration: configuration) { _ in }
        routed.withLock { $0 = (route, model) }
        return model
    }
}

extension BundleFolder {
    /// Loads the bundle's own tokenizer, if it has one.
    fileprivate func tokenizer() throws -> BundleTokenizer? {
        guard let path = manifest.text.tokenizer else { return nil }
        try check(path)
        return try BundleTokenizer(
            file: url.appendingPathComponent(path), settings: manifest.text,
            markup: Pipelines.promptMarkup(of: manifest))
    }
}
