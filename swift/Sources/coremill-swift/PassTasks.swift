import CoreMill
import Foundation

/// The commands that read each text in one pass.
extension Commands {
    /// Returns the texts, or else the lines of `--file`.
    private static func texts(_ given: [String], _ arguments: inout Arguments) throws -> [String] {
        let file = try arguments.value("--file", as: String.self)
        guard given.isEmpty == (file != nil) else { throw UsageError("Give texts or --file, and not both.") }
        guard let lines = try file.map(Inputs.text)?.components(separatedBy: "\n") else { return given }
        return try needed(lines.dropLast(lines.last == "" ? 1 : 0), "TEXT")
    }

    static func embed(_ arguments: inout Arguments) async throws {
        let words = arguments.wordsAfterBundle()
        let (texts, asJSON) = try (texts(words, &arguments), arguments.has("--json"))
        let options = try Embedding.Options(
            promptName: arguments.value("--prompt-name"), prompt: arguments.value("--prompt"),
            dimensions: arguments.value("--dimensions"), normalizes: arguments.choice("normalize"),
            truncates: arguments.has("--truncate"))
        let bundle = try await arguments.bundle()
        for (index, text) in texts.enumerated() {
            let embedding = try await bundle.embed(text, options: options)
            Console.say(asJSON ? "\(index == 0 ? "[" : ",\n ")\(embedding.vector)" : "\(embedding.vector)\n")
        }
        if asJSON { Console.say("]\n") }
    }

    static func rerank(_ arguments: inout Arguments) async throws {
        let words = try needed(arguments.wordsAfterBundle(), "QUERY")
        let (texts, asJSON) = try (texts(Array(words.dropFirst()), &arguments), arguments.has("--json"))
        let top = try arguments.value("--top") ?? texts.count
        guard top > 0 else { throw UsageError("--top must be 1 or more.") }
        let options = try RerankOptions(
            promptName: arguments.value("--prompt-name"), prompt: arguments.value("--prompt"),
            truncates: arguments.has("--truncate"))
        let scores = try await arguments.bundle().rerank(words[0], documents: texts, options: options)
        let order = scores.indices.sorted { (scores[$1], $0) < (scores[$0], $1) }.prefix(top)
        guard !asJSON else {
            let results = order.map {
                JSONValue.object([("index", .integer($0)), ("score", .number(Double(scores[$0])))])
            }
            return Console.say("\(JSONValue.array(results))\n")
        }
        for index in order {
            let text = texts[index].split(whereSeparator: \.isWhitespace).joined(separator: " ")
            Console.say("\(String(format: "%.4f", scores[index]))\t\(index)\t\(text)\n")
        }
    }

    static func classify(_ arguments: inout Arguments) async throws {
        let words = arguments.wordsAfterBundle()
        let texts = try texts(words, &arguments)
        let (truncates, asJSON) = try (arguments.has("--truncate"), arguments.has("--json"))
        let bundle = try await arguments.bundle()
        var results: [JSONValue] = []
        for text in texts {
            let found = try await bundle.classify(text, truncates: truncates)
            let best = String(format: "%.4f", found.probabilities[found.label] ?? 0)
            if !asJSON { Console.say("\(found.label)\t\(best)\n") }
            results.append(.object(found.probabilities.sorted { $0.key < $1.key }.map { ($0, .number(Double($1))) }))
        }
        if asJSON { Console.say("\(JSONValue.array(results))\n") }
    }
}
