/// A request, checked and turned into the texts that the model reads. Their form is the one it was trained on.
struct DecideRequest {
    struct Question {
        enum Kind: String {
            case yesNo = "noul"
            case choice, score
        }

        let name: String
        let kind: Kind
        let instructions: String
        /// What a response calls each option, and what the model reads for it.
        let options: [(key: String, text: String)]
        /// Its `ask_if`, unchecked: a condition for each of some other questions, by name.
        let askIf: [(key: String, value: JSONValue)]
    }

    let document: String
    let questions: [Question]
    let model: String?
    let useCase: String?

    init(_ json: JSONValue) throws {
        guard try json.checkedLength() <= 16_000_000 else {
            throw CoreMillError.invalidInput("The request is over the limit of 16,000,000 characters.")
        }
        let (model, useCase) = (json["model"], json["use_case"] ?? .null)
        let datesInJapanese = json["ja_dates"] ?? .null
        guard json.hasOnly(["state", "questions", "model", "use_case", "ja_dates", "media"]), let state = json["state"],
            let questions = json["questions"]?.members, !questions.isEmpty, model == nil || model?.stringValue != nil,
            useCase == .null || useCase.stringValue != nil, [.null, true, false].contains(datesInJapanese)
        else {
            throw CoreMillError.invalidInput(
                "The request is not valid. It is an object with state and questions, and may have model, use_case "
                    + "and ja_dates.")
        }
        guard datesInJapanese != true else {
            throw CoreMillError.unsupported(
                "The request sets ja_dates, and CoreMill does not rewrite Japanese dates. Write them as "
                    + "August 8, 2026 in the state, and leave ja_dates out.")
        }
        guard json["media"] ?? .null == .null else {
            throw CoreMillError.unsupported(
                "The request has media, and photo, voice and video are not supported. Give text.")
        }
        (document, self.questions) = (state.rendered(), try questions.map(Question.init))
        (self.model, self.useCase) = (model?.stringValue, useCase.stringValue?.trimmed)
    }
}

extension DecideRequest.Question {
    fileprivate init(name: String, _ json: JSONValue) throws {
        func option(_ name: String, _ description: JSONValue?) -> String {
            [nil, .null, ""].contains(description) ? name : "\(name): \(description?.rendered() ?? "")"
        }

        let (kind, criteria) = (Kind(rawValue: json["type"]?.stringValue ?? ""), json["criteria"] ?? .null)
        var options: [(key: String, text: String)] = []
        switch (kind, criteria) {
        case (.yesNo, _) where criteria == .null || criteria.hasOnly(["false", "true"]):
            options = [("false", option("no", criteria["false"])), ("true", option("yes", criteria["true"]))]
        case (.choice, .object(let members)): options = members.map { ($0.key, option($0.key, $0.value)) }
        case (.score, .array(let levels)): options = levels.enumerated().map { (String($0), $1.rendered()) }
        default: break
        }
        let askIf = json["ask_if"] ?? .null
        guard let kind, json.hasOnly(["type", "instructions", "criteria", "ask_if"]), (1...255).contains(options.count),
            askIf == .null || askIf.members != nil
        else {
            throw CoreMillError.invalidInput(
                "Question \"\(name)\" is not valid. A question has a type, instructions and criteria: for noul, "
                    + "descriptions of true and false; for choice, an object of 1 to 255 options; for score, a list "
                    + "of as many levels. It may have ask_if: an object from another question's name to a condition.")
        }
        self.init(
            name: name, kind: kind, instructions: json["instructions"]?.rendered() ?? "", options: options,
            askIf: askIf.members ?? [])
    }
}

extension JSONValue {
    func hasOnly(_ keys: Set<String>) -> Bool { members?.allSatisfy { keys.contains($0.key) } ?? false }

    /// Refuses repeated keys and deep nesting, and returns the length of the JSON text before escaping.
    fileprivate func checkedLength(depth: Int = 0) throws -> Int {
        guard depth <= 200 else {
            throw CoreMillError.invalidInput("The request nests JSON more than 200 levels deep. Flatten it.")
        }
        switch self {
        case .string(let text): return text.unicodeScalars.count + 2
        case .array(let items): return try items.reduce(0) { try $0 + $1.checkedLength(depth: depth + 1) + 2 }
        case .object(let members):
            var seen: Set<[UInt8]> = []
            return try members.reduce(0) { length, member in
                guard seen.insert(Array(member.key.utf8)).inserted else {
                    throw CoreMillError.invalidInput("The request has the key \"\(member.key)\" twice in one object.")
                }
                return try length + member.key.unicodeScalars.count + 6 + member.value.checkedLength(depth: depth + 1)
            }
        default: return description.utf8.count
        }
    }

    /// Leaves are spelled as Python spells them.
    fileprivate func rendered(depth: Int = 0) -> String {
        let indent = String(repeating: "  ", count: depth)
        switch self {
        case .array(let items):
            let texts = items.map {
                $0.rendered(depth: depth + 1).unicodeScalars.drop(while: \.properties.isWhitespace)
            }
            return texts.map { "\(indent)- \(String($0))" }.joined(separator: "\n")
        case .object(let members):
            return members.map { key, item in
                let gap = if case .array = item { "\n" } else { item.members == nil ? " " : "\n" }
                return "\(indent)\(key):\(gap)\(item.rendered(depth: depth + 1))"
            }.joined(separator: "\n")
        case .null: return ""
        case .bool(let value): return value ? "True" : "False"
        case .string(let text): return text
        case .integer, .number: return description
        }
    }
}
