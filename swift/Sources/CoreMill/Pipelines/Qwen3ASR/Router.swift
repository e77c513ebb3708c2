import Foundation

/// Mega-ASR's router, which chooses between the manifest's two routes. From a probability of `threshold` up, the second is taken.
struct RouterRecipe: Recipe, WindowedRecipe {
    static let pipeline = "qwen3_asr"
    static let kinds = ["threshold"]

    let windows: [Count]
    @Count var melBands: Int
    let features: LogMel
    let threshold: Double

    /// Returns the probability of the second route: the mean over pieces that fill the largest window, weighted by their lengths.
    fileprivate func probability(for samples: [Float], on runner: isolated Runner) throws -> Double {
        let length = max(1, window(for: .max) - 1) * features.hop
        var total = 0.0
        for start in stride(from: 0, to: samples.count, by: length) {
            let piece = samples[start...].prefix(length)
            let bands = features.features(of: piece, bands: melBands)
            let size = window(for: bands[0].count)
            let given = [
                "features": bands.flatMap { $0.window(from: 0, count: size) },
                "valid": repeatElement(1, count: bands[0].count).window(from: 0, count: size),
            ]
            total += Double(
                try runner.run("router_\(size)", given: given).floats("probabilities", count: 2)[1] * Float(piece.count)
            )
        }
        guard total.isFinite else { throw CoreMillError.overflow(in: "router") }
        return total / Double(samples.count)
    }
}

extension ModelBundle {
    /// Chooses a route for a recording.
    func runRouter(on samples: [Float]) async throws -> Transcript.Route {
        let recipe = try manifest.recipe(RouterRecipe.self, to: "hear audio")
        guard let routes = manifest.routes, routes.count == 2 else {
            throw CoreMillError.damagedBundle("A router needs two routes.")
        }
        let probability = try await runner.perform { try recipe.probability(for: samples, on: $0) }
        return Transcript.Route(name: routes[probability >= recipe.threshold ? 1 : 0], probability: probability)
    }
}
