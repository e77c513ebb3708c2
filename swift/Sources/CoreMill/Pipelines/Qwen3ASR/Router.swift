import Foundation

/// Each of `routes` is a folder with a whole bundle. From a probability of `threshold` up, the second is taken.
struct RouterRecipe: WindowedRecipe {
    static let kinds = ["threshold"]

    let windows: [Count]
    @Count var melBands: Int
    let features: LogMel
    let routes: [String]
    let threshold: Double

    /// Of the second route: the mean over pieces that fill the largest window, weighted by their lengths.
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
    /// The model for a recording, as the options or the router choose it.
    func route(for samples: [Float], asked: String?) async throws -> (Transcript.Route, ModelBundle) {
        let recipe = try manifest.recipe(\.router, to: "take a route, as it has one model")
        guard recipe.routes.count == 2 else { throw CoreMillError.damagedBundle("A router needs two routes.") }
        if let asked {
            guard recipe.routes.contains(asked) else {
                throw CoreMillError.invalidInput("There is no route \(asked). Choose from \(recipe.routes).")
            }
            return (.init(name: asked, probability: nil), try await model(of: asked))
        }
        try samples.checkAsSound()
        let probability = try await generator.runner.perform { try recipe.probability(for: samples, on: $0) }
        let name = recipe.routes[probability >= recipe.threshold ? 1 : 0]
        return (.init(name: name, probability: probability), try await model(of: name))
    }

    /// Only the one that was chosen last stays loaded.
    func model(of route: String) async throws -> ModelBundle {
        guard Manifest.staysInside(route) else { throw CoreMillError.damagedBundle("No route can be \"\(route)\".") }
        if let last = routed.withLock({ $0.take() }), last.route == route {
            routed.withLock { $0 = last }
            return last.model
        }
        let model = try await Self.load(
            contentsOf: folder.url.appendingPathComponent(route), configuration: configuration)
        routed.withLock { $0 = (route, model) }
        return model
    }
}
