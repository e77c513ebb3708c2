import Foundation

/// The self-test's part for prompts: hard texts and conversations, with the ids that Python gave them.
struct PromptTest: Decodable, Sendable {
    struct Text: Decodable, Sendable {
        let name, text, decoded: String
        let ids: [Int]
    }

    struct Exchange: Decodable, Sendable {
        let name: String
        /// The chat template's variables: a JSON object as text, which keeps the order of its members.
        let variables: String
        let ids: [Int]
    }

    let date: String
    let texts: [Text]
    let conversations: [Exchange]

    /// Returns a sentence for each text or conversation that does not give what is expected.
    ///
    /// An app's own tokenizer has its own template, so it gets only the texts.
    func faults(of tokenizer: any TextTokenizer) -> [String] {
        var faults: [String] = []
        for probe in texts {
            let decodes = tokenizer.decode(probe.ids).utf8.elementsEqual(probe.decoded.utf8)
            let fault = Self.fault(expecting: probe.ids) { try tokenizer.encode(probe.text) }
            if let fault = decodes ? fault : "is decoded differently" {
                faults.append("The text \"\(probe.name)\" \(fault).")
            }
        }
        guard let own = tokenizer as? BundleTokenizer else { return faults }
        for probe in conversations {
            if let fault = Self.fault(expecting: probe.ids, from: { try own.encode(render(probe, with: own)) }) {
                faults.append("The conversation \"\(probe.name)\" \(fault).")
            }
        }
        return faults
    }

    private func render(_ probe: Exchange, with tokenizer: BundleTokenizer) throws -> String {
        guard let given = JSONValue(parsing: probe.variables), let messages = given["messages"]?.items,
            let date = TemplateDate(date)
        else { throw CoreMillError.damagedBundle("The self-test's conversation or date cannot be read.") }
        let variables = Dictionary((given.members ?? []).map { ($0.key, $0.value) }) { $1 }
        return try tokenizer.template.get().render(
            messages: messages, tools: given["tools"]?.items ?? [], variables: variables, date: date)
    }

    private static func fault(expecting expected: [Int], from encode: () throws -> [Int]) -> String? {
        do {
            let ids = try encode()
            let same = zip(ids, expected).prefix { $0.0 == $0.1 }.count
            return ids == expected ? nil : "has other ids from token \(same) on"
        } catch {
            return "is refused (\(error.localizedDescription))"
        }
    }
}
