struct EmbedRecipe: Recipe {
    enum Pooling: String, Decodable {
        case mean, first, last
    }

    static let kinds = ["pooled"]

    let plans: [String]
    @Count var width: Int
    let leadingIds, trailingIds: [Int]
    let pooling: Pooling
    let poolsPrompt, normalize: Bool
    let prompts: [String: String]
    let defaultPrompt: String?
}

/// A text's vector.
public struct Embedding: Sendable {
    /// How a text is embedded. The defaults are the model's own.
    public struct Options: Sendable {
        /// One of the model's own prompts, such as "query".
        public var promptName: String?
        /// A text to put before the text, in place of a named prompt.
        public var prompt: String?
        /// Keeps only the first so many numbers.
        public var dimensions: Int?
        /// Whether the vector is scaled to length 1.
        public var normalizes: Bool?

        /// Each that is nil is as the model says.
        public init(promptName: String? = nil, prompt: String? = nil, dimensions: Int? = nil, normalizes: Bool? = nil) {
            (self.promptName, self.prompt, self.dimensions, self.normalizes) = (
                promptName, prompt, dimensions, normalizes
            )
        }
    }

    /// The numbers.
    public let vector: [Float]
    /// Whether the text was longer than the bundle takes, so that only its start counts.
    public let isTruncated: Bool
}

extension ModelBundle {
    /// The vector of a text. It goes alone through the shortest plan that holds it.
    public func embed(_ text: String, options: Embedding.Options = .init()) async throws -> Embedding {
        let (recipe, tokenizer) = try (manifest.recipe(\.embed, to: "embed texts"), generator.neededTokenizer())
        let plans = try recipe.plans.map { (name: $0, length: try manifest.plan(named: $0).tokens) }
            .sorted { $0.length < $1.length }
        let (prompt, width) = (try recipe.prompt(for: options), options.dimensions ?? recipe.width)
        guard (1...recipe.width).contains(width) else {
            throw CoreMillError.invalidInput("The option dimensions must be from 1 to \(recipe.width).")
        }

        let own = try tokenizer.encode(prompt + text)
        let room = max(0, (plans.last?.length ?? 0) - recipe.leadingIds.count - recipe.trailingIds.count)
        let ids = recipe.leadingIds + own.prefix(room) + recipe.trailingIds
        guard let plan = plans.first(where: { $0.length >= ids.count }) else {
            throw CoreMillError.damagedBundle("The embed recipe has no plan that holds a text.")
        }
        let skipped = try recipe.poolsPrompt || prompt.isEmpty ? [] : recipe.leadingIds + tokenizer.encode(prompt)
        var pooled = ids.indices.dropFirst(skipped.count)
        if recipe.pooling != .mean { pooled = recipe.pooling == .first ? pooled.prefix(1) : pooled.suffix(1) }
        let weights = (0..<plan.length).map { pooled.contains($0) ? 1 / Float(pooled.count) : 0 }

        let given = Conditioning(given: ["pool_weights": try Tensor(weights)])
        let vector = try await generator.runner.perform {
            try $0.run(plan.name, ids: ids.isEmpty ? [0] : ids, given).floats("vector", count: width)
        }
        guard vector.areAllBelow(.infinity, inMagnitude: true) else { throw CoreMillError.overflow(in: "encoder") }
        let norm = options.normalizes ?? recipe.normalize ? vector.reduce(0) { $0 + $1 * $1 }.squareRoot() : 1
        return Embedding(vector: vector.map { $0 / max(norm, 1e-12) }, isTruncated: own.count > room)
    }
}

extension EmbedRecipe {
    fileprivate func prompt(for options: Embedding.Options) throws -> String {
        guard let name = options.promptName else { return options.prompt ?? prompts[defaultPrompt ?? ""] ?? "" }
        guard options.prompt == nil else { throw CoreMillError.invalidInput("Give prompt or promptName, not both.") }
        guard let named = prompts[name] else {
            throw CoreMillError.invalidInput("This model has no prompt named \(name). It has \(prompts.keys.sorted()).")
        }
        return named
    }
}
