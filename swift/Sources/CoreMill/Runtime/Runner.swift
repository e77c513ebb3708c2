import Foundation

/// Predictions block, so they get a queue of their own and leave Swift's shared threads free.
private final class QueueExecutor: SerialExecutor {
    private let queue = DispatchQueue(label: "CoreMill", qos: .userInitiated)

    func enqueue(_ job: consuming ExecutorJob) {
        let job = UnownedJob(job)
        queue.async { job.runSynchronously(on: self.asUnownedSerialExecutor()) }
    }
}

/// The plans for one length of the context. It is used only on its runner.
final class LadderStep: @unchecked Sendable {
    let decode: Plan
    /// Nil until it is loaded, or if there is none.
    fileprivate(set) var prefill: Plan?
    fileprivate var models: [Manifest.Call: LoadedFunction]
    /// Loads prefill in the background.
    fileprivate var loading: Task<Void, Never>?

    fileprivate init(decode: Plan, models: [Manifest.Call: LoadedFunction]) {
        (self.decode, self.models) = (decode, models)
    }

    var isLoadingPrefill: Bool { loading != nil }

    deinit { loading?.cancel() }
}

/// Owns a bundle's models and arrays. A step never suspends, so no two steps overlap.
///
/// Each loaded function may hold its own copy of the weights. So a length of the context stays loaded only while a
/// sequence runs on it, or until another is used.
actor Runner {
    private struct Loaded {
        weak var step: LadderStep?
    }

    let manifest: Manifest
    let rewinding: Rewinding
    let loader: FunctionLoader
    /// The lengths of the context, shortest first.
    let ladder: [Int]
    private let executor = QueueExecutor()
    let tables: [String: Table]
    private let configuration: ModelBundle.Configuration
    /// The models that every context length uses, such as the LM head.
    private var sharedModels: [Manifest.Call: LoadedFunction] = [:]
    private var loaded: [Int: Loaded] = [:]
    private var latest: LadderStep?
    /// Plans that keep no state, such as an encoder's. Each is loaded at its first use.
    private var passes: [String: Plan] = [:]
    /// By length, the work that makes Core ML prepare its functions for the device before they are needed.
    private(set) var preparing: [Int: Task<Void, Never>] = [:]

    nonisolated var fallbacks: FunctionLoader.Counter { loader.fallbacks }

    nonisolated var unownedExecutor: UnownedSerialExecutor { executor.asUnownedSerialExecutor() }

    /// `compiled` has each package's compiled form.
    init(
        _ manifest: Manifest, compiled: [String: URL], tables: [String: Table], configuration: ModelBundle.Configuration
    ) {
        (self.manifest, self.tables, self.configuration) = (manifest, tables, configuration)
        loader = FunctionLoader(manifest: manifest, compiled: compiled, configuration: configuration)
        (ladder, rewinding) = (manifest.plans(of: "decode").map(\.context), Rewinding(manifest))
    }

    deinit { for task in preparing.values { task.cancel() } }

    /// Whether any function is loaded.
    var isLoaded: Bool { !sharedModels.isEmpty || !passes.isEmpty || loaded.values.contains { $0.step != nil } }

    /// Releases every function. A sequence that is running keeps those of its context length until it rests.
    func unload() {
        for task in preparing.values { task.cancel() }
        (sharedModels, passes, latest, preparing) = ([:], [:], nil, [:])
    }

    /// Loads a plan that keeps no state, if it is not loaded.
    @discardableResult
    func pass(named name: String) throws -> Plan {
        try Task.checkCancellation()
        let plan = try passes[name] ?? pass(manifest.plan(named: name))
        passes[name] = plan
        return plan
    }

    private func plan(of phase: String, at context: Int) -> Manifest.Plan? {
        manifest.plans(of: phase).first { $0.context == context || ladder.count == 1 }?.plan
    }

    private func prepared(_ plan: Manifest.Plan, with models: [Manifest.Call: LoadedFunction]) throws -> Plan {
        try Plan(plan, of: manifest, models: models, tables: tables, reusesOutputs: configuration.reusesOutputArrays)
    }

    /// Returns the plans for a context length, loading them if need be. `progress` gets the share that is loaded.
    ///
    /// A wide decode step can read a prompt too, so prefill then follows in the background.
    func step(for context: Int, progress: (Double) -> Void = { _ in }) throws -> LadderStep {
        latest = loaded[context]?.step
        if let latest { return latest }
        let (decode, prefill) = (plan(of: "decode", at: context), plan(of: "prefill", at: context))
        let waits = !configuration.loadsInBackground || rewinding.step == 1
        let (decodes, calls) = (
            manifest.plans(of: "decode"), (decode?.calls ?? []) + (waits ? prefill?.calls ?? [] : [])
        )
        var models = sharedModels
        for (index, call) in calls.enumerated() where models[call] == nil {
            try Task.checkCancellation()
            progress(Double(index) / Double(calls.count))
            models[call] = try loader.load(call)
            if decodes.allSatisfy({ $0.plan.calls.contains(call) }) { sharedModels[call] = models[call] }
        }
        guard let decode = try decode.map({ try prepared($0, with: models) }), decode.givesLogits else {
            throw CoreMillError.unsupported("A bundle in the \(manifest.layout) layout generates no tokens.")
        }
        let step = LadderStep(decode: decode, models: models)
        let missing = prefill?.calls.filter { models[$0] == nil } ?? []
        if missing.isEmpty {
            try loadPrefill(of: step)
        } else {
            step.loading = Task { [weak self, weak step, loader] in
                var models: [Manifest.Call: LoadedFunction] = [:]
                for call in missing { models[call] = try? await loader.loadInBackground(call) }
                if let step { await self?.add(models, to: step) }
            }
        }
        (latest, loaded[context]) = (step, Loaded(step: step))
        progress(1)
        return step
    }

    private func add(_ models: [Manifest.Call: LoadedFunction], to step: LadderStep) {
        step.models.merge(models) { $1 }
        step.loading = nil
    }

    /// Loads what a length's prefill still lacks. So a function that failed in the background throws here.
    private func loadPrefill(of step: LadderStep) throws {
        guard step.prefill == nil, let plan = plan(of: "prefill", at: step.decode.context) else { return }
        for call in plan.calls where step.models[call] == nil { step.models[call] = try loader.load(call) }
        step.prefill = try prepared(plan, with: step.models)
    }

    /// Returns a length's prefill plan, if it has one, once that has loaded.
    func prefill(of step: LadderStep) async throws -> Plan? {
        await step.loading?.value
        try loadPrefill(of: step)
        return step.prefill
    }

    /// Loads and releases each function of the length after `context`, once, in the background.
    ///
    /// Core ML keeps what it compiled for the device, so a reply that grows into that length does not wait for it.
    func prepareLength(after context: Int) {
        guard configuration.loadsInBackground, let next = ladder.first(where: { $0 > context }), preparing[next] == nil,
            loaded[next] == nil
        else { return }
        let calls = ["decode", "prefill"].flatMap { plan(of: $0, at: next)?.calls ?? [] }
        let own = calls.indices.filter { sharedModels[calls[$0]] == nil && !calls[..<$0].contains(calls[$0]) }
        preparing[next] = Task.detached { [loader] in
            for index in own { _ = try? await loader.loadInBackground(calls[index]) }
        }
    }

    /// Runs a plan that keeps no state. Its results are new arrays, so that they outlast another caller's run.
    func run(_ name: String, ids: [Int] = [], _ conditioning: Conditioning, listener: Plan.Listener? = nil) throws
        -> Results
    {
        let plan = try pass(named: name)
        var logits: [[Float]] = []
        let step = Step(ids: ids[...], slot: 0, width: plan.width, conditioning: conditioning)
        return try autoreleasing { try plan.run(step, on: HostState(), logits: &logits, listener: listener) }
    }

    func run(_ name: String, given: [String: [Float]], listener: Plan.Listener? = nil) throws -> Results {
        try run(name, Conditioning(given: given.mapValues(Tensor.init)), listener: listener)
    }

    private func pass(_ plan: Manifest.Plan) throws -> Plan {
        let models = Dictionary(try plan.calls.map { ($0, try loader.load($0)) }) { $1 }
        return try Plan(plan, of: manifest, models: models, tables: tables, reusesOutputs: false)
    }

    /// Runs `work` on this actor, where sessions may be used.
    func perform<Result: Sendable>(_ work: @Sendable (isolated Runner) async throws -> Result) async rethrows -> Result
    {
        try await work(self)
    }
}

/// Runs `work` in an autorelease pool, as Core ML's results would otherwise pile up while the queue is busy.
func autoreleasing<Result>(_ work: () throws -> Result) rethrows -> Result {
    #if canImport(ObjectiveC)
        try autoreleasepool(invoking: work)
    #else
        try work()
    #endif
}
