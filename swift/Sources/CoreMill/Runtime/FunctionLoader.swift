import CoreML
import Foundation
import Synchronization

/// Loads the functions of a bundle's compiled packages, on any thread.
struct FunctionLoader: Sendable {
    /// A count that any thread may read.
    final class Counter: Sendable {
        let count = Atomic(0)
    }

    /// One at a time, as others report that loading in parallel is slower.
    private static let background = DispatchQueue(label: "CoreMill.loading", qos: .utility)

    let manifest: Manifest
    /// Each package's compiled form.
    let compiled: [String: URL]
    let configuration: ModelBundle.Configuration
    /// The predictions that ran on the CPU after a refusal.
    let fallbacks = Counter()

    func load(_ call: Manifest.Call) throws -> LoadedFunction {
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

    /// Loads a function on a queue of its own, so that predictions go on meanwhile.
    func loadInBackground(_ call: Manifest.Call) async throws -> LoadedFunction {
        try Task.checkCancellation()
        return try await withCheckedThrowingContinuation { waiting in
            Self.background.async { waiting.resume(with: Result { try load(call) }) }
        }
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
