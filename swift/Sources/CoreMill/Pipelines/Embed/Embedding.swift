/// A text's vector.
public struct Embedding: Sendable, Codable {
    /// How a text is embedded. The defaults are the model's own.
    public struct Options: Sendable, Codable {
        /// One of the model's own prompts, such as "query".
        public var promptName: String?
        /// A text to put before the text, in place of a named prompt.
        public var prompt: String?
        /// The number of leading dimensions to keep, for Matryoshka models.
        public var dimensions: Int?
        /// Whether the vector is scaled to length 1.
        public var normalizes: Bool?
        /// Reads only the start of a long text, as sentence-transformers does. By default all of it is read, in windows.
        public var truncates: Bool

        /// Creates options. Each that is nil is as the model says.
        public init(
            promptName: String? = nil, prompt: String? = nil, dimensions: Int? = nil, normalizes: Bool? = nil,
            truncates: Bool = false
        ) {
            self.promptName = promptName
            self.prompt = prompt
            self.dimensions = dimensions
            self.normalizes = normalizes
            self.truncates = truncates
        }
    }

    /// The embedding itself.
    public let vector: [Float]
    /// Whether ``Options/truncates`` cut the text, so that only its start counts.
    public let isTruncated: Bool

    /// Creates an embedding, as for a preview or a test.
    public init(vector: [Float], isTruncated: Bool = false) {
        self.vector = vector
        self.isTruncated = isTruncated
    }
}

extension ModelBundle {
    /// Embeds a text of up to 1,000,000 characters.
    ///
    /// A text that is longer than the bundle takes runs in windows, whose vectors are averaged by their token counts.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func embed(_ text: String, options: Embedding.Options = .init()) async throws -> Embedding {
        let passes = try Passes<EmbedRecipe>(self, to: "embed texts")
        let recipe = passes.recipe
        let width = options.dimensions ?? recipe.width
        guard (1...recipe.width).contains(width) else {
            throw CoreMillError.invalidInput("The option dimensions must be from 1 to \(recipe.width).")
        }
        let (windows, isTruncated) = try passes.windows(
            of: text, prompt: recipe.prompt(options.prompt, named: options.promptName),
            poolsPrompt: passes.own.poolsPrompt, truncates: options.truncates)
        let vector = windows.mean(of: try await passes.results(of: windows)).prefix(width)
        let norm = options.normalizes ?? passes.own.normalize ? vector.reduce(0) { $0 + $1 * $1 }.squareRoot() : 1
        return Embedding(vector: vector.map { $0 / max(norm, 1e-12) }, isTruncated: isTruncated)
    }
}
