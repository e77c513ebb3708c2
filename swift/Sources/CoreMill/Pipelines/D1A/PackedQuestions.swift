/// A document and its questions as rows of tokens. Each question follows the document as if it were the only one.
struct PackedQuestions: Sendable {
    /// One question's tokens. The last is its decide mark.
    struct Branch {
        var ids: [Int]
        var optionEnds: [Int] = []
    }

    /// The questions, in the request's order.
    let branches: [Branch]
    /// How many tokens were cut from the end of the document.
    let dropped: Int
    /// Whether the document was too long to count, so that more than `dropped` may have gone.
    let droppedMore: Bool
    private let state: [Int]
    private let recipe: D1ARecipe
    private let length: Int

    init(
        _ request: DecideRequest, _ recipe: D1ARecipe, _ tokenizer: any TextTokenizer, length: Int, truncating: Bool
    )
        throws
    {
        let marks = recipe.delimiterIds
        guard marks.count == 5, recipe.maxQuestions * recipe.maxOptions <= 1 << 24 else {
            throw CoreMillError.damagedBundle("The decide recipe needs five delimiters, and sizes that a model has.")
        }
        // A text's length is exact up to here. Of a longer one, which cannot fit, only the start is tokenized.
        let counted = max(1 << 15, 2 * length)
        func encode(_ text: String) throws -> [Int] { try recipe.encode(text, with: tokenizer, upTo: counted) }

        branches = try request.questions.map { question in
            guard question.options.count <= recipe.maxOptions else {
                throw CoreMillError.invalidInput(
                    "Question \"\(question.name)\" has \(question.options.count) options, and this bundle takes "
                        + "\(recipe.maxOptions). Convert again with a larger --max-options.")
            }
            var branch = Branch(ids: try [marks[1]] + encode(question.instructions))
            for option in question.options {
                branch.ids += try [marks[2]] + encode(option.text) + [marks[3]]
                branch.optionEnds.append(branch.ids.count - 1)
                guard branch.ids.count <= counted else {
                    throw CoreMillError.invalidInput(
                        "Question \"\(question.name)\" is far longer than the context of \(length).")
                }
            }
            branch.ids.append(marks[4])
            return branch
        }
        let (opening, document) = (recipe.leadingIds + [marks[0]], try encode(request.document))
        let room = length - opening.count - (branches.map(\.ids.count).max() ?? 0)
        guard room >= (truncating ? min(document.count, 1) : document.count) else {
            throw CoreMillError.contextFull(needed: length - room + document.count, context: length)
        }
        (state, dropped) = (opening + document.prefix(room), max(0, document.count - room))
        droppedMore = document.count == counted
        (self.recipe, self.length) = (recipe, length)
    }

    /// Returns the tokens of the document and these questions.
    func count(with asked: [Branch]) -> Int { asked.reduce(state.count) { $0 + $1.ids.count } }

    /// Puts questions, in order, in as few rows as hold them.
    func rows(of asked: [Branch]) -> [[Branch]] {
        var rows: [[Branch]] = []
        for branch in asked {
            if let row = rows.last, row.count < recipe.maxQuestions, count(with: row + [branch]) <= length {
                rows[rows.count - 1].append(branch)
            } else {
                rows.append([branch])
            }
        }
        return rows
    }

    func inputs(for row: [Branch]) throws -> ([Int], Conditioning) {
        var (ids, positions, segments) = (state, Array(state.indices), state.map { _ in 0 })
        var decide = [Float](repeating: 0, count: recipe.maxQuestions)
        var options = [Float](repeating: 0, count: recipe.maxQuestions * recipe.maxOptions)
        var valid = options
        for (number, branch) in row.enumerated() {
            for (place, end) in zip((number * recipe.maxOptions)..., branch.optionEnds) {
                (options[place], valid[place]) = (Float(ids.count + end), 1)
            }
            ids += branch.ids
            positions += branch.ids.indices.map { state.count + $0 }
            segments += branch.ids.map { _ in number + 1 }
            decide[number] = Float(ids.count - 1)
        }
        func padded(_ values: [Int], with filler: Int) -> [Int] {
            values + repeatElement(filler, count: length - ids.count)
        }

        let conditioning = Conditioning(
            positions: padded(positions, with: 0).map(SIMD3.init(repeating:)), segments: padded(segments, with: -1),
            given: try ["decide": decide, "opts": options, "opt_valid": valid].mapValues(Tensor.init))
        return (padded(ids, with: recipe.padId), conditioning)
    }
}

extension D1ARecipe {
    /// Tokenizes up to `count` ids. A look-alike of a special token is broken up with `¦`, as it was in training.
    fileprivate func encode(_ text: String, with tokenizer: any TextTokenizer, upTo count: Int) throws -> [Int] {
        let barred = #"<\|([A-Za-z0-9_]+)\|>"#
        let others = escapedTokens.filter { !$0.isEmpty && !$0.hasMatch(of: "^\(barred)$") }.sorted {
            $0.count > $1.count
        }
        let special = (others.map(\.asPattern) + ["(?!)"]).joined(separator: "|")
        let start = String(Substring(text.unicodeScalars.prefix(64 * count)))  // no token is longer than that
        let escaped = start.replacingMatches(of: special) {
            "\(String($0[0].unicodeScalars.prefix(1)))¦\(String($0[0].unicodeScalars.dropFirst()))"
        }
        let ids = try tokenizer.encodeStart(of: escaped.replacingMatches(of: barred) { "<¦\($0[1])¦>" }, count: count)
        if let forged = ids.first(where: delimiterIds.contains) {
            throw CoreMillError.invalidInput(
                "The tokenizer reads part of the request as \(tokenizer.decode([forged])), which separates questions "
                    + "and options. Reword that part.")
        }
        return ids
    }
}
