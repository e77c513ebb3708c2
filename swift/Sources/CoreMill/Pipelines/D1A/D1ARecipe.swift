/// D1A's constants. A document and its questions share one sequence, and a pointer head scores each option.
struct D1ARecipe: Recipe {
    static let pipeline = "d1a"
    static let kinds = ["pointer"]

    let leadingIds: [Int]
    /// State, question, option open, option close and decide.
    let delimiterIds: [Int]
    @Whole var padId: Int
    let escapedTokens: [String]
    let temperature: Double
    let useCaseTemperatures: [String: Double]
    let defaultModel: String
    @Count var maxQuestions: Int
    @Count var maxOptions: Int
}
