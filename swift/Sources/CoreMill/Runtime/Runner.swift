import CoreML
import Foundation
import Synchronization

/// Predictions block, so they get a queue of their own and leave Swift's shared threads free.
private final class QueueExecutor: SerialExecutor {
    private let queue = DispatchQueue(label: "CoreMill", qos: .userInitiated)

    func enqueue(_ job: consuming ExecutorJob) {
        let job = UnownedJob(job)
        queue.async { job.runSynchronously(on: self.asUnownedSerialExecutor()) }
    }
}

/// The plans for one length of the context.
final class LadderStep {
    let decode: Plan
    let prefill: Plan?

    init(decode: Plan, prefill: Plan?) { (self.decode, self.prefill) = (decode, prefill) }
}

/// Owns a bundle's models and arrays. A step never suspends, so no two steps overlap.
///
/// Each loaded function may hold its own copy of the weights. So a length of the context stays loaded only while a
/// sequence runs on it, or until another is used.
actor Runner {
    private struct Loaded {
        weak var step: LadderStep?
    }

    /// A count that any thread may read.
    final class Counter: Sendable {
        let count = Atomic(0)
    }

    let manifest: Manifest
    /// The predictions that ran on the CPU after a refusal.
    let fallbacks = Counter()
    /// The lengths of the context, shortest first.
    let ladder: [Int]
    private let executor = QueueExecutor()
    private let compiled: [String: URL]
    let tables: [String: Table]
    private let configuration: ModelBundle.Configuration
    /// The models that every context length uses, such as the LM head.
    private var sharedModels: [Manifest.Call: LoadedFunction] = [:]
    private var loaded: [Int: Loaded] = [:]
    private var latest: LadderStep?
    /// Plans that keep no state, such as an encoder's. Each is loaded at its first use.
    private var passes: [String: Plan] = [:]

    nonisolated var unownedExecutor: UnownedSerialExecutor { executor.asUnownedSerialExecutor() }

    /// `compiled` has each package's compiled form.
    init(
        _ manifest: Manifest, compiled: [String: URL], tables: [String: Table], configuration: ModelBundle.Configuration
    ) {
        (self.manifest, self.compiled, self.tables, self.configuration) = (manifest, compiled, tables, configuration)
        ladder = manifest.plans(of: "decode").map(\.context)
    }

    private func load(_ call: Manifest.Call) throws -> LoadedFunction {
        let names = manifest.packages.first { $0.path == call.package }?.functions.map(\.name)
        guard let url = compiled[call.package] else { throw CoreMillError.coreML("\(call.package) is not compiled.") }
        let model = { (units: MLComputeUnits) throws -> MLModel in
            let settings = MLModelConfiguration()
            settings.computeUnits = units
            settings.functionName = names == ["main"] ? nil : call.function
            do {
                return try autoreleasing { try MLModel(contentsOf: url, configuration: settings) }
            } catch {
                throw CoreMillError.loading(call, on: units, failedWith: error)
            }
        }
        // A second try rewrites the same slots of a KV cache, but would shift a ring in a state twice.
        let shiftsRing = try manifest.function(call).states?.contains { manifest.rings[$0.name] != nil } ?? false
        let retries = configuration.fallsBackToCPU && configuration.computeUnits != .cpuOnly && !shiftsRing
        return LoadedFunction(try model(configuration.computeUnits), loadOnCPU: retries ? { try model(.cpuOnly) } : nil)
        {
            [fallbacks] in fallbacks.count.add(1, ordering: .relaxed)
        }
    }

    /// Whether any function is loaded.
    var isLoaded: Bool { !sharedModels.isEmpty || !passes.isEmpty || loaded.values.contains { $0.step != nil } }

    /// Releases every function. A sequence that is running keeps those of its context length until it rests.
    func unload() { (sharedModels, passes, latest) = ([:], [:], nil) }

    /// Loads a plan that keeps no state, if it is not loaded.
    @discardableResult
    func pass(named name: String) throws -> Plan {
        try Task.checkCancellation()
        let plan = try passes[name] ?? pass(manifest.plan(named: name))
        passes[name] = plan
        return plan
    }

    /// Returns the plans for a context length, loading them if need be. `progress` gets the share that is loaded.
    func step(for context: Int, progress: (Double) -> Void = { _ in }) throws -> LadderStep {
        latest = loaded[context]?.step
        if let latest { return latest }
        let decodes = manifest.plans(of: "decode")
        let decode = decodes.first { $0.context == context }?.plan
        let prefill = manifest.plans(of: "prefill").first { $0.context == context || ladder.count == 1 }?.plan
        var models = sharedModels
        let calls = (decode?.calls ?? []) + (prefill?.calls ?? [])
        for (index, call) in calls.enumerated() where models[call] == nil {
            try Task.checkCancellation()
            progress(Double(index) / Double(calls.count))
            models[call] = try load(call)
            if decodes.allSatisfy({ $0.plan.calls.contains(call) }) { sharedModels[call] = models[call] }
        }
        func prepared(_ plan: Manifest.Plan) throws -> Plan {
            try Plan(
                plan, of: manifest, models: models, tables: tables, reusesOutputs: configuration.reusesOutputArrays)
        }
        guard let decode = try decode.map(prepared), decode.givesLogits, decode.width == 1 else {
            throw CoreMillError.unsupported("A bundle in the \(manifest.layout) layout generates no tokens.")
        }
        let step = LadderStep(decode: decode, prefill: try prefill.map(prepared))
        (latest, loaded[context]) = (step, Loaded(step: step))
        progress(1)
        return step
    }

    /// Runs a plan that keeps no state. Its results are new arrays, so that they outlast another caller's run.
    func run(_ name: String, ids: [Int] = [], _ conditioning: Conditioning, listener: Plan.Listener? = nil) throws
        -> Results
    {
        let plan = try pass(named: name)
        var logits: [Float] = []
        let step = Step(ids: ids[...], slot: 0, width: plan.width, conditioning: conditioning)
        return try autoreleasing { try plan.run(step, on: HostState(), logits: &logits, listener: listener) }
    }

    func run(_ name: String, given: [String: [Float]], listener: Plan.Listener? = nil) throws -> Results {
        try run(name, Conditioning(given: given.mapValues(Tensor.init)), listener: listener)
    }

    private func pass(_ plan: Manifest.Plan) throws -> Plan {
        let models = Dictionary(try plan.calls.map { ($0, try load($0)) }) { $1 }
        return try Plan(plan, of: manifest, models: models, tables: tables, reusesOutputs: false)
    }

    /// Runs `work` on this actor, where sessions may be used.
    func perform<Result: Sendable>(_ work: @Sendable (isolated Runner) async throws -> Result) async rethrows -> Result
    {
        try await work(self)
    }
}

extension CoreMillError {
    /// Makes the error for a function that Core ML did not load, with every cause that it gave and a cure.
    static func loading(_ call: Manifest.Call, on units: MLComputeUnits, failedWith error: any Error) -> Self {
        let cause = error.descriptionWithCauses
        var sentences = ["Core ML could not load \(call.function) of \(call.package): \(cause)"]
        if cause.contains("functionName") && cause.contains("ML Program") {
            sentences.append(
                "The package is an ML Program. Core ML also says this when a device's compiler refuses a function.")
        }
        let other = units == .cpuAndGPU ? ".cpuOnly" : ".cpuAndGPU or .cpuOnly"
        sentences.append(
            units == .cpuOnly
                ? "Run `coremill doctor` on the bundle, on a Mac."
                : "Try other computeUnits in the configuration: \(other).")
        return .coreML(sentences.joined(separator: " "))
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
