import Foundation

/// The answers to a request's closed questions.
public struct Decision: Sendable, Codable {
    /// The answer to one question.
    public struct Answer: Sendable, Codable {
        /// A choice's keys, a score's levels from "0" on, or "false" and "true".
        public let options: [String]
        /// The probability of each of `options`. They add up to 1.
        public let probabilities: [Double]

        /// Creates an answer, as for a preview or a test.
        public init(options: [String], probabilities: [Double]) {
            self.options = options
            self.probabilities = probabilities
        }

        fileprivate var best: Int { probabilities.indices.max { probabilities[$0] < probabilities[$1] } ?? 0 }

        /// The likeliest option.
        public var choice: String { options[best] }
    }

    /// The answers, by the questions' names. A question that its `ask_if` skipped has none.
    public let answers: [String: Answer]
    /// How many tokens were cut from the end of the document. Only its first 32,768 or so are counted.
    public let droppedTokens: Int
    /// The response as Python's `decide` gives it, with confidences and scores.
    public let json: JSONValue

    /// Creates a decision, as for a preview or a test.
    public init(answers: [String: Answer], droppedTokens: Int = 0, json: JSONValue = [:]) {
        self.answers = answers
        self.droppedTokens = droppedTokens
        self.json = json
    }
}

extension ModelBundle {
    /// Answers closed questions about a document, in as many passes as they need.
    /// - Parameters:
    ///   - request: An object with `state` and `questions`, as docs/reference/d1a.md describes it.
    ///   - truncating: Whether a document that is too long is cut. If not, it is refused.
    /// - Returns: Each question's probabilities.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func decide(_ request: JSONValue, truncating: Bool = false) async throws -> Decision {
        let (recipe, started) = (
            try manifest.recipe(D1ARecipe.self, to: "answer closed questions"), ContinuousClock.now
        )
        let (request, tokenizer) = try (DecideRequest(request), neededTokenizer())
        let length = try manifest.plan(named: "decide").tokens
        let packed = try PackedQuestions(request, recipe, tokenizer, length: length, truncating: truncating)
        let temperature = recipe.useCaseTemperatures[request.useCase ?? ""] ?? recipe.temperature

        let conditions = try Conditions(request.questions)
        var (answers, entries, read) = ([String: Decision.Answer](), [Int: JSONValue](), 0)
        for round in conditions.rounds {
            let due = round.filter { conditions.isDue($0, given: entries) }
            guard !due.isEmpty else { continue }
            let branches = due.map { packed.branches[$0] }
            read += packed.count(with: branches)
            for (index, found) in zip(due, try await probabilities(of: branches, in: packed, recipe, at: temperature)) {
                let question = request.questions[index]
                let answer = Decision.Answer(options: question.options.map(\.key), probabilities: found)
                (answers[question.name], entries[index]) = (answer, answer.json(for: question))
            }
        }
        let written = JSONValue.object(
            request.questions.enumerated().map { ($1.name, entries[$0] ?? conditions.skipped($0)) })
        // The count is that of the JSON in ASCII.
        let ascii = written.description.utf16.map {
            $0 < 127 ? String(UnicodeScalar(UInt8($0))) : String(format: "\\u%04x", $0)
        }
        var response: [(key: String, value: JSONValue)] = [
            ("model", .string(request.model ?? recipe.defaultModel)), ("answers", written),
            (
                "usage",
                [
                    "input_tokens": .integer(read),
                    "output_tokens": .integer(try tokenizer.encode(ascii.joined()).count),
                ]
            ),
            ("latency_ms", .number(((.now - started) / .microseconds(100)).rounded() / 10)),
        ]
        if packed.dropped > 0 {
            let atLeast = packed.droppedMore ? "at least " : ""
            let note = "The document was cut to fit: \(atLeast)its last \(packed.dropped) tokens were not read."
            response += [("state_truncated", true), ("note", .string(note))]
        }
        return Decision(answers: answers, droppedTokens: packed.dropped, json: .object(response))
    }

    /// Runs questions, and returns each one's probabilities over its own options.
    private func probabilities(
        of branches: [PackedQuestions.Branch], in packed: PackedQuestions, _ recipe: D1ARecipe, at temperature: Double
    ) async throws -> [[Double]] {
        var found: [[Double]] = []
        for row in packed.rows(of: branches) {
            let (ids, conditioning) = try packed.inputs(for: row)
            let logits = try await runner.perform {
                try $0.run("decide", ids: ids, conditioning).floats("logits", count: row.count * recipe.maxOptions)
            }
            for (number, branch) in row.enumerated() {
                let scores = logits[(number * recipe.maxOptions)...].prefix(branch.optionEnds.count).map(Double.init)
                let weights = scores.map { exp(($0 - (scores.max() ?? 0)) / temperature) }
                found.append(weights.map { $0 / weights.reduce(0, +) })
            }
        }
        guard found.joined().allSatisfy(\.isFinite) else { throw CoreMillError.overflow(in: "model") }
        return found
    }
}

extension Decision.Answer {
    fileprivate func json(for question: DecideRequest.Question) -> JSONValue {
        func rounded(_ value: Double) -> JSONValue { .number((max(0, value) * 1e4).rounded(.toNearestOrEven) / 1e4) }
        func expected(_ value: (Int) -> Int) -> Double {
            probabilities.enumerated().reduce(0) { $0 + $1.element * Double(value($1.offset)) }
        }

        let (byKey, count) = (JSONValue.object(zip(options, probabilities).map { ($0, rounded($1)) }), options.count)
        switch question.kind {
        case .yesNo: return ["type": "noul", "noul": rounded(probabilities[1])]
        case .choice:
            // 0 when all options are alike, and 1 when one has everything.
            let confidence = count > 1 ? (probabilities[best] * Double(count) - 1) / Double(count - 1) : 1
            return [
                "type": "choice", "choice": .string(choice), "confidence": rounded(confidence), "probabilities": byKey,
            ]
        case .score:
            // 1 when one level has everything, and 0 for a spread as wide as an even one.
            let middle: Double = Double(count - 1) / 2
            let distances: [Double] = (0..<count).map { abs(Double($0) - middle) }
            let even: Double = distances.reduce(0, +) / Double(count)
            let confidence = count > 1 ? 1 - expected { abs($0 - best) } / even : 1
            return [
                "type": "score", "score": rounded(expected { $0 }),
                "legend": .object(question.options.map { ($0.key, .string($0.text)) }), "probabilities": byKey,
                "confidence": rounded(confidence),
            ]
        }
    }
}
