import CoreMill
import Foundation

extension Commands {
    /// Prints the ids of each text in a JSON list, and their decoding. An item that is a list of ids is only decoded.
    static func tokenize(_ arguments: inout Arguments) throws {
        guard let file = try arguments.value("--file", as: String.self) else { throw UsageError("--file is missing.") }
        let asText = try arguments.has("--as-text")
        let asJSON = try arguments.has("--json")
        let folder = try arguments.word("BUNDLE")
        try arguments.finish()

        let refusal = CoreMillError.invalidInput("\(file) is not a JSON list of texts, or of lists of ids.")
        guard case .array(let items)? = JSONValue(parsing: try Inputs.text(file)) else { throw refusal }
        let tokenizer = try ModelBundle.loadTokenizer(contentsOf: URL(fileURLWithPath: folder))
        func ids(of item: JSONValue) throws -> [Int] {
            if let text = item.stringValue { return try asText ? tokenizer.encodeAsText(text) : tokenizer.encode(text) }
            guard case .array(let numbers) = item else { throw refusal }
            return try numbers.map { number in
                guard case .integer(let id) = number else { throw refusal }
                return id
            }
        }

        let lines = try items.map { item in
            let ids = try ids(of: item)
            let text = JSONValue.string(tokenizer.decode(ids))
            return asJSON ? "{\"ids\": \(ids), \"text\": \(text)}" : "\(ids) \(text)\n"
        }
        Console.say(asJSON ? "[" + lines.joined(separator: ",\n ") + "]\n" : lines.joined())
    }
}
