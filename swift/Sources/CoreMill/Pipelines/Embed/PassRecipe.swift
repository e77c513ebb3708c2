/// The constants of a model that reads a text in one pass. A text goes between the leading and trailing ids, through
/// the shortest plan that fits.
struct PassRecipe: Recipe {
    enum Pooling: String, Decodable {
        case mean, first, last
    }

    static let pipeline = "embed"
    static let kinds = EmbedRecipe.kinds + ScoreRecipe.kinds

    let kind: String
    let plans: [String]
    @Count var width: Int
    let leadingIds, trailingIds: [Int]
    let pooling: Pooling
    let prompts: [String: String]
    let defaultPrompt: String?

    /// Returns `prompt`, the model's own prompt of that `name`, or its default.
    func prompt(_ prompt: String?, named name: String?) throws -> String {
        guard let name else { return prompt ?? prompts[defaultPrompt ?? ""] ?? "" }
        guard prompt == nil else { throw CoreMillError.invalidInput("Give prompt or promptName, not both.") }
        guard let named = prompts[name] else {
            throw CoreMillError.invalidInput("This model has no prompt named \(name). It has \(prompts.keys.sorted()).")
        }
        return named
    }
}

/// What an embedding model adds to its `PassRecipe`.
struct EmbedRecipe: Recipe {
    static let pipeline = "embed"
    static let kinds = ["pooled"]

    let poolsPrompt, normalize: Bool
}

/// What a classifier or a reranker adds to its `PassRecipe`.
struct ScoreRecipe: Recipe {
    enum Activation: String, Decodable {
        case identity, sigmoid, softmax
    }

    /// How a query and a document are joined. With no `middleIds`, the two are tokenized together, as plain text.
    struct PairFrame: Decodable {
        let leadingIds, trailingIds: [Int]
        let template, promptedTemplate: String
        let middleIds: [Int]?
        /// The token type is 1 from this many tokens after the query on.
        let secondType: Whole?
    }

    static let pipeline = "embed"
    static let kinds = ["scored"]

    let labels: [String]
    let labelActivation, scoreActivation: Activation
    let pair: PairFrame?
}
