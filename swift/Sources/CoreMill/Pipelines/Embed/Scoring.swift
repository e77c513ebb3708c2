import Foundation

/// How documents are scored for a query. The defaults are the model's own.
public struct RerankOptions: Sendable, Codable {
    /// One of the model's own instructions.
    public var promptName: String?
    /// The instruction of a model that takes one, or else a text to put before the query.
    public var prompt: String?
    /// Cuts a long pair, as sentence-transformers does. By default a long document is read in windows.
    public var truncates: Bool

    /// Creates options. Each that is nil is as the model says.
    public init(promptName: String? = nil, prompt: String? = nil, truncates: Bool = false) {
        self.promptName = promptName
        self.prompt = prompt
        self.truncates = truncates
    }
}

/// What a classifier makes of a text.
public struct Classification: Sendable, Codable {
    /// The likeliest label.
    public let label: String
    /// The probability of each label.
    public let probabilities: [String: Float]

    /// Creates a classification, as for a preview or a test.
    public init(label: String, probabilities: [String: Float]) {
        self.label = label
        self.probabilities = probabilities
    }
}

extension ModelBundle {
    /// Returns each document's score, in the documents' order. A higher one answers the query better.
    ///
    /// A document that is longer than the bundle takes runs in windows, and gets its best score.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func rerank(_ query: String, documents: [String], options: RerankOptions = .init()) async throws -> [Float] {
        let passes = try Passes<ScoreRecipe>(self, to: "rerank documents")
        guard let frame = passes.own.pair else {
            throw manifest.cannot("rerank documents, as it has \(passes.own.labels.count) labels")
        }
        let pairs = try Pairs(query, frame, passes, options)
        var best: [Float] = []
        for document in documents {
            best.append(try await passes.results(of: pairs.windows(of: document)).joined().max() ?? 0)
        }
        return passes.own.scoreActivation.applied(to: best)
    }

    /// Classifies a text of up to 1,000,000 characters.
    ///
    /// A long text runs in windows, unless `truncates` keeps only its start. Labels that exclude each other get their
    /// mean over the windows, and independent ones their highest.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func classify(_ text: String, truncates: Bool = false) async throws -> Classification {
        let passes = try Passes<ScoreRecipe>(self, to: "classify texts")
        let (labels, activation) = (passes.own.labels, passes.own.labelActivation)
        guard !labels.isEmpty else { throw manifest.cannot("classify texts, as it has no labels") }
        guard Set(labels).count == labels.count, labels.count == passes.recipe.width else {
            throw CoreMillError.damagedBundle("The recipe does not have a label for each output.")
        }
        let isDetector = activation == .sigmoid  // each label says whether something is there, wherever that is
        let windows = try passes.windows(of: text, truncates: truncates, overlap: isDetector).all
        let each = try await passes.results(of: windows).map(activation.applied)
        let values =
            isDetector ? labels.indices.map { index in each.map { $0[index] }.max() ?? 0 } : windows.mean(of: each)
        return Classification(
            label: labels[values.firstIndex(of: values.max() ?? 0) ?? 0],
            probabilities: Dictionary(uniqueKeysWithValues: zip(labels, values)))
    }
}

extension ScoreRecipe.Activation {
    fileprivate func applied(to logits: [Float]) -> [Float] {
        switch self {
        case .identity: return logits
        case .sigmoid: return logits.map { 1 / (1 + exp(-$0)) }
        case .softmax:
            let highest = logits.max() ?? 0
            let weights = logits.map { exp($0 - highest) }
            let total = weights.reduce(0, +)
            return weights.map { $0 / total }
        }
    }
}

/// Joins one query with documents, in windows that each hold the whole query.
private struct Pairs: Sendable {
    private let frame: ScoreRecipe.PairFrame
    private let passes: Passes<ScoreRecipe>
    private let truncates: Bool
    private let room: Int
    private let opening: String
    private let query: [Int]

    init(_ text: String, _ frame: ScoreRecipe.PairFrame, _ passes: Passes<ScoreRecipe>, _ options: RerankOptions) throws
    {
        (self.frame, self.passes, truncates) = (frame, passes, options.truncates)
        room = try passes.room(beside: frame.leadingIds + (frame.middleIds ?? []) + frame.trailingIds)
        let prompt = try passes.recipe.prompt(options.prompt, named: options.promptName)
        let template = prompt.isEmpty ? frame.template : frame.promptedTemplate
        opening = try passes.allowed(template.filled(["prompt": prompt, "query": text]))
        query = try frame.middleIds == nil ? passes.tokenizer.encodeAsText(opening) : passes.tokenizer.encode(opening)
    }

    /// Returns the ids of the query and of the document, which fit together if they are to be truncated.
    private func parts(_ document: String) throws -> (query: ArraySlice<Int>, document: ArraySlice<Int>) {
        let text = try passes.allowed(document, truncates: truncates)
        if frame.middleIds == nil {
            let ids = try passes.tokenizer.encodeAsText(opening + text).prefix(truncates ? room : .max)
            // The opening's last token may have joined the document's first.
            let shared = zip(query, ids).prefix { $0 == $1 }.count
            return (ids[..<shared], ids[shared...])
        }
        guard truncates else { return (query[...], try passes.tokenizer.encode(text)[...]) }
        // The longer of the two is cut first.
        let ids = try passes.tokenizer.encodeStart(of: text, count: max(query.count, room))
        let shorter = min(query.count, ids.count, room / 2)
        let ofQuery = query.count > ids.count ? room - shorter : shorter
        return (query.prefix(ofQuery), ids.prefix(room - ofQuery))
    }

    func windows(of document: String) throws -> [Window] {
        let (query, ids) = try parts(document)
        let size = room - query.count
        guard ids.count <= size || size >= max(1, room / 4) else {
            throw CoreMillError.invalidInput(
                "The query leaves too little of this bundle's \(passes.limit) tokens for the document. "
                    + "Shorten it, or set truncates.")
        }
        let start = frame.leadingIds + query
        let firstTyped = frame.secondType.map { start.count + $0.wrappedValue } ?? .max
        let before = start + (frame.middleIds ?? [])
        return ids.overlappingParts(of: size).map {
            Window(ids: before + $0 + frame.trailingIds, firstTyped: firstTyped)
        }
    }
}
