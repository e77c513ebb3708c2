import CoreML

/// One function of a package, loaded. A prediction that the device refuses is tried again on the CPU.
///
/// iOS refuses the GPU to an app in the background, and may refuse the Neural Engine. Its errors do not say so
/// reliably, so any failure counts as a refusal. It may be made on another thread than the one that uses it.
final class LoadedFunction: @unchecked Sendable {
    /// How many predictions go straight to the CPU after a refusal, before the device is asked again.
    private static let patience = 16

    let model: MLModel
    private let loadOnCPU: (() throws -> MLModel)?
    private let onFallback: () -> Void
    private var onCPU: MLModel?
    private var turnsOnCPU = 0

    /// With no `loadOnCPU` there is no second try. `onFallback` is called for each prediction that the CPU takes over.
    init(_ model: MLModel, loadOnCPU: (() throws -> MLModel)?, onFallback: @escaping () -> Void) {
        (self.model, self.loadOnCPU, self.onFallback) = (model, loadOnCPU, onFallback)
    }

    func predict(_ run: (MLModel) throws -> any MLFeatureProvider) throws -> any MLFeatureProvider {
        if turnsOnCPU > 0, let onCPU {
            turnsOnCPU -= 1
            onFallback()
            return try run(onCPU)
        }
        do {
            let result = try run(model)
            onCPU = nil  // it may hold a copy of the weights
            return result
        } catch {
            // If the CPU fails too, the cause lies elsewhere, and the first error names it.
            guard let spare = try? onCPU ?? loadOnCPU?(), let result = try? run(spare) else { throw error }
            (onCPU, turnsOnCPU) = (spare, Self.patience)
            onFallback()
            return result
        }
    }
}
