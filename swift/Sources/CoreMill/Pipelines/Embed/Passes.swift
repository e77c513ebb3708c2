/// The tokens of one pass.
struct Window: Sendable {
    let ids: [Int]
    /// Its weight in a mean over windows: its count of the text's tokens.
    var weight = 1
    /// The tokens before this one get no weight in pooling.
    var firstPooled = 0
    /// The tokens from this one on have type 1.
    var firstTyped = Int.max
}

/// Cuts texts into windows that fit a model, and runs each in one pass.
struct Passes<Own: Recipe>: Sendable {
    static var maxCharacters: Int { 1_000_000 }

    let recipe: PassRecipe
    let own: Own
    let tokenizer: any TextTokenizer
    /// The most tokens of a window.
    let limit: Int
    private let runner: Runner
    /// Shortest first.
    private let plans: [(name: String, length: Int)]

    /// `purpose` follows "cannot" in the error for a bundle of another kind.
    init(_ bundle: ModelBundle, to purpose: String) throws {
        let manifest = bundle.manifest
        recipe = try manifest.recipe(PassRecipe.self, to: purpose)
        guard Own.kinds.contains(recipe.kind) else { throw manifest.cannot(purpose) }
        own = try manifest.recipe(Own.self, to: purpose)
        tokenizer = try bundle.neededTokenizer()
        runner = bundle.runner
        plans = try recipe.plans.map { ($0, try manifest.plan(named: $0).tokens) }.sorted { $0.length < $1.length }
        limit = plans.last?.length ?? 0
    }

    /// Returns how many tokens of text fit beside the `added` ids.
    func room(beside added: [Int]) throws -> Int {
        guard limit > added.count else {
            throw CoreMillError.damagedBundle("The recipe has no plan that holds a text.")
        }
        return limit - added.count
    }

    /// Returns a text if it is within the limit, or with `truncates` as much of it as is.
    func allowed(_ text: String, truncates: Bool = false) throws -> String {
        let start = Substring(text.unicodeScalars.prefix(Self.maxCharacters))
        guard truncates || start.endIndex == text.endIndex else {
            throw CoreMillError.invalidInput("The text is over the limit of 1,000,000 characters. Give it in parts.")
        }
        return String(start)
    }

    /// Cuts a text into windows that each start with the prompt.
    func windows(
        of text: String, prompt: String = "", poolsPrompt: Bool = true, truncates: Bool, overlap: Bool = false
    ) throws -> (all: [Window], isTruncated: Bool) {
        let (leading, trailing) = (recipe.leadingIds, recipe.trailingIds)
        let room = try room(beside: leading + trailing)
        let whole = prompt + text
        var ids = truncates ? try tokenizer.encodeStart(of: allowed(whole, truncates: true), count: room + 1) : []
        let isTruncated = ids.count > room
        if !isTruncated { ids = try tokenizer.encode(allowed(whole)) }
        let promptIDs = try tokenizer.encodeStart(of: prompt, count: limit)
        let firstPooled = poolsPrompt || prompt.isEmpty ? 0 : leading.count + promptIDs.count
        guard ids.count > room, !isTruncated else {
            return ([Window(ids: leading + Array(ids.prefix(room)) + trailing, firstPooled: firstPooled)], isTruncated)
        }
        // The prompt's last token may have joined the text's first.
        let shared = zip(promptIDs, ids).prefix { $0 == $1 }.count
        let size = room - shared
        guard size >= max(1, room / 4) else {
            throw CoreMillError.invalidInput(
                "The prompt leaves too little of this bundle's \(limit) tokens for the text.")
        }
        let opening = leading + ids[..<shared]
        let parts =
            overlap
            ? ids[shared...].overlappingParts(of: size)
            : stride(from: shared, to: ids.count, by: size).map { ids[$0...].prefix(size) }
        return (parts.map { Window(ids: opening + $0 + trailing, weight: $0.count, firstPooled: firstPooled) }, false)
    }

    /// Runs each window through the shortest plan that holds it, and returns their vectors or logits.
    func results(of windows: [Window]) async throws -> [[Float]] {
        var results: [[Float]] = []
        for window in windows {
            let result = try await runner.perform { try run(window, on: $0) }
            guard result.areAllBelow(.infinity, inMagnitude: true) else { throw CoreMillError.overflow(in: "encoder") }
            results.append(result)
        }
        return results
    }

    private func run(_ window: Window, on runner: isolated Runner) throws -> [Float] {
        let ids = window.ids
        let plan = plans.first { $0.length >= ids.count } ?? plans[plans.count - 1]
        var pooled = ids.indices.dropFirst(window.firstPooled)
        if recipe.pooling != .mean { pooled = recipe.pooling == .first ? pooled.prefix(1) : pooled.suffix(1) }
        let weights = (0..<plan.length).map { pooled.contains($0) ? 1 / Float(pooled.count) : 0 }
        let types = (0..<plan.length).map { Float($0 >= window.firstTyped ? 1 : 0) }
        let given = Conditioning(given: ["pool_weights": try Tensor(weights), "token_types": try Tensor(types)])
        return try runner.run(plan.name, ids: ids.isEmpty ? [0] : ids, given).floats("vector", count: recipe.width)
    }
}

extension ArraySlice<Int> {
    /// Cuts ids into parts of `size` that share a quarter or more, so that a short passage is whole in one.
    func overlappingParts(of size: Int) -> [ArraySlice<Int>] {
        guard count > size else { return [self] }
        let last = endIndex - size
        return (Array(stride(from: startIndex, to: last, by: size - size / 4)) + [last]).map { self[$0..<$0 + size] }
    }
}

extension [Window] {
    /// Returns the mean of the windows' `results`, weighted by their counts of the text's tokens.
    func mean(of results: [[Float]]) -> [Float] {
        let count = Float(reduce(0) { $0 + $1.weight })
        return (results.first ?? []).indices.map { index in
            zip(self, results).reduce(Float(0)) { $0 + $1.1[index] * Float($1.0.weight) } / count
        }
    }
}
