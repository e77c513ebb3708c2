/// An embedding model's constants. A text goes between the leading and trailing ids, through the shortest plan that fits.
struct EmbedRecipe: Recipe {
    enum Pooling: String, Decodable {
        case mean, first, last
    }

    static let pipeline = "embed"
    static let kinds = ["pooled"]

    let plans: [String]
    @Count var width: Int
    let leadingIds, trailingIds: [Int]
    let pooling: Pooling
    let poolsPrompt, normalize: Bool
    let prompts: [String: String]
    let defaultPrompt: String?
}

extension EmbedRecipe {
    /// Returns the prompt that the options choose.
    func prompt(for options: Embedding.Options) throws -> String {
        guard let name = options.promptName else { return options.prompt ?? prompts[defaultPrompt ?? ""] ?? "" }
        guard options.prompt == nil else { throw CoreMillError.invalidInput("Give prompt or promptName, not both.") }
        guard let named = prompts[name] else {
            throw CoreMillError.invalidInput("This model has no prompt named \(name). It has \(prompts.keys.sorted()).")
        }
        return named
    }
}
