/// A text, cut into windows that fit an embedding model. Each starts with the prompt.
struct TextWindows: Sendable {
    private static let maxCharacters = 1_000_000

    /// Each window's ids, and its weight in the mean: its count of the text's tokens.
    let all: [(ids: [Int], weight: Int)]
    let isTruncated: Bool
    private let pooling: EmbedRecipe.Pooling
    /// Shortest first.
    private let plans: [(name: String, length: Int)]
    /// The tokens before this one get no weight in pooling.
    private let firstPooled: Int

    init(_ text: String, _ options: Embedding.Options, _ recipe: EmbedRecipe, _ bundle: ModelBundle) throws {
        let tokenizer = try bundle.neededTokenizer()
        let prompt = try recipe.prompt(for: options)
        pooling = recipe.pooling
        plans = try recipe.plans.map { ($0, try bundle.manifest.plan(named: $0).tokens) }.sorted {
            $0.length < $1.length
        }
        let limit = plans.last?.length ?? 0
        let room = limit - recipe.leadingIds.count - recipe.trailingIds.count
        guard room > 0 else { throw CoreMillError.damagedBundle("The embed recipe has no plan that holds a text.") }

        let ids = try Self.encode(prompt + text, with: tokenizer, past: options.truncates ? room : nil)
        let promptIDs = try tokenizer.encodeStart(of: prompt, count: limit)
        firstPooled = recipe.poolsPrompt || prompt.isEmpty ? 0 : recipe.leadingIds.count + promptIDs.count
        isTruncated = options.truncates && ids.count > room
        guard ids.count > room, !isTruncated else {
            all = [(recipe.leadingIds + Array(ids.prefix(room)) + recipe.trailingIds, 1)]
            return
        }
        // The prompt's last token may have joined the text's first.
        let shared = zip(promptIDs, ids).prefix { $0 == $1 }.count
        let step = room - shared
        guard step >= max(1, room / 4) else {
            throw CoreMillError.invalidInput(
                "The prompt leaves too little of this bundle's \(limit) tokens for the text.")
        }
        let opening = recipe.leadingIds + ids[..<shared]
        all = stride(from: shared, to: ids.count, by: step).map { start in
            let part = ids[start...].prefix(step)
            return (opening + part + recipe.trailingIds, part.count)
        }
    }

    /// Tokenizes a whole text, or with `room` only as far as one token past that.
    private static func encode(_ text: String, with tokenizer: any TextTokenizer, past room: Int?) throws -> [Int] {
        let allowed = Substring(text.unicodeScalars.prefix(maxCharacters))
        let isWhole = allowed.endIndex == text.endIndex
        if let room {
            let ids = try tokenizer.encodeStart(of: String(allowed), count: room + 1)
            if ids.count > room || isWhole { return ids }
        }
        guard isWhole else {
            throw CoreMillError.invalidInput("The text is over the limit of 1,000,000 characters. Embed it in parts.")
        }
        return try tokenizer.encode(text)
    }

    /// Runs one window through the shortest plan that holds it, and returns its pooled vector.
    func pool(_ ids: [Int], width: Int, on runner: isolated Runner) throws -> [Float] {
        let plan = plans.first { $0.length >= ids.count } ?? plans[plans.count - 1]
        var pooled = ids.indices.dropFirst(firstPooled)
        if pooling != .mean { pooled = pooling == .first ? pooled.prefix(1) : pooled.suffix(1) }
        let weights = (0..<plan.length).map { pooled.contains($0) ? 1 / Float(pooled.count) : 0 }
        let given = Conditioning(given: ["pool_weights": try Tensor(weights)])
        return try runner.run(plan.name, ids: ids.isEmpty ? [0] : ids, given).floats("vector", count: width)
    }
}
