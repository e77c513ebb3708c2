import Dispatch

/// Something with a KV cache of its own, which it can make again.
protocol CacheHolder: AnyObject, Sendable {
    func dropCache()
}

extension ModelBundle {
    /// How short of memory the system is.
    public enum MemoryPressure: Sendable {
        /// Frees what is quick to make again: the KV cache of the last call, and the index for schemas.
        case warning
        /// Also unloads the models, and frees each chat's KV cache.
        case critical
    }

    /// Whether any of the bundle's models is in memory.
    public var isLoaded: Bool {
        get async {
            if await runner.isLoaded { return true }
            return await routed.withLock { $0?.model }?.isLoaded ?? false
        }
    }

    /// How many predictions failed on the configured compute units, and ran on the CPU.
    public var cpuFallbacks: Int {
        runner.fallbacks.count.load(ordering: .relaxed) + (routed.withLock { $0?.model }?.cpuFallbacks ?? 0)
    }

    /// Does a first call's slow work now. It loads a function of each package, and runs the decoder on a few tokens.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func prewarm() async throws {
        try await runner.perform { runner in
            let plans = runner.manifest.plans
            var covered = Set<String>()
            for (name, plan) in plans.sorted(by: { ($0.value.tokens, $0.key) < ($1.value.tokens, $1.key) }) {
                let packages = plan.calls.map(\.package)
                let isDecoders = ["decode", "prefill", "score"].contains(plan.phase ?? name)
                guard !isDecoders, !covered.isSuperset(of: packages) else { continue }
                try runner.pass(named: name)
                covered.formUnion(packages)
            }
            guard let shortest = runner.ladder.first else { return }
            _ = try await runner.prefill(of: runner.step(for: shortest))
            // A decoder that attends to an encoder's results cannot run alone.
            let inputs = try (plans["decode"]?.calls ?? []).flatMap { try runner.manifest.function($0).inputs }
            guard !inputs.contains(where: { if case .given = $0.role { true } else { false } }) else { return }
            let length = min((plans["prefill"]?.tokens ?? 0) + 1, shortest)
            try await Session().start(Array(repeating: 0, count: length), on: runner)
        }
    }

    /// Releases the models, and the KV cache of the last call. The next call loads what it needs again.
    ///
    /// Work that is running goes on, and holds its models until it ends. Chats keep their KV caches.
    public func unload() async {
        dropSpareMemory()
        routed.withLock { $0 = nil }
        await runner.unload()
    }

    /// Frees memory. It is called when the system asks, unless ``Configuration/respondsToMemoryPressure`` is off.
    public func relieveMemoryPressure(_ level: MemoryPressure) async {
        guard level == .critical else { return dropSpareMemory() }
        for holder in cacheHolders.withLock({ $0.compactMap(\.holder) }) { holder.dropCache() }
        await unload()
    }

    /// Notes a holder, whose cache is dropped under critical pressure for as long as it lives.
    func register(_ holder: any CacheHolder) {
        cacheHolders.withLock { $0 = $0.filter { $0.holder != nil } + [WeakCacheHolder(holder: holder)] }
    }
}

struct WeakCacheHolder: Sendable {
    weak var holder: (any CacheHolder)?
}

/// Passes the system's notices of memory pressure on to a bundle, for as long as it lives. Linux has none.
final class MemoryWatcher: @unchecked Sendable {
    #if canImport(Darwin)
        private let source = DispatchSource.makeMemoryPressureSource(
            eventMask: [.warning, .critical], queue: .global())

        init() { source.activate() }

        deinit { source.cancel() }
    #endif

    func notify(_ bundle: ModelBundle) {
        #if canImport(Darwin)
            source.setEventHandler { [weak self, weak bundle] in
                guard let event = self?.source.data, let bundle else { return }
                let level: ModelBundle.MemoryPressure = event.contains(.critical) ? .critical : .warning
                Task { await bundle.relieveMemoryPressure(level) }
            }
        #endif
    }
}
