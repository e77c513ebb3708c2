/// A request's `ask_if`s, checked. They say in which order its questions are asked, and which are skipped.
struct Conditions {
    /// The indices of the questions, in rounds. Each question comes after those that it names.
    private(set) var rounds: [[Int]] = []
    private let questions: [DecideRequest.Question]
    /// For each question, the index of each one that it names, with the condition on it.
    private let named: [[(parent: Int, condition: JSONValue)]]

    init(_ questions: [DecideRequest.Question]) throws {
        // By bytes, as Swift takes two spellings of one accent for the same name, and the JSON does not.
        let places = Dictionary(questions.enumerated().map { (Array($1.name.utf8), $0) }) { $1 }
        self.questions = questions
        named = try questions.map { question in
            try question.askIf.map { other, condition in
                let start = "Question \"\(question.name)\" has ask_if on \"\(other)\", which"
                guard let parent = places[Array(other.utf8)] else {
                    throw CoreMillError.invalidInput("\(start) is not in this request.")
                }
                return (parent, try Self.checked(condition, on: questions[parent], start))
            }
        }
        var waiting = named.map(\.count)
        var children = questions.map { _ in [Int]() }
        for (child, parents) in named.enumerated() {
            for each in parents { children[each.parent].append(child) }
        }
        var ready = waiting.indices.filter { waiting[$0] == 0 }
        while !ready.isEmpty {
            rounds.append(ready)
            let freed = ready.flatMap { children[$0] }
            for child in freed { waiting[child] -= 1 }
            ready = Set(freed).filter { waiting[$0] == 0 }.sorted()
        }
        if let stuck = waiting.firstIndex(where: { $0 > 0 }) {
            throw CoreMillError.invalidInput("Question \"\(questions[stuck].name)\" waits on a cycle of ask_if.")
        }
    }

    /// Returns a condition as a response repeats it, if it suits the question that it is on.
    private static func checked(_ condition: JSONValue, on parent: DecideRequest.Question, _ start: String) throws
        -> JSONValue
    {
        let wanted: String
        switch parent.kind {
        case .yesNo:
            if case .bool = condition { return condition }
            wanted = "true or false"
        case .choice:
            let keys = parent.options.map { Array($0.key.utf8) }
            let given = (condition.items ?? []).map { $0.stringValue.map { keys.contains(Array($0.utf8)) } ?? false }
            if !given.isEmpty, !given.contains(false) { return condition }
            wanted = "a list of one or more of its keys"
        case .score:
            let stated = ["min", "max"].filter { condition[$0] ?? .null != .null }
            let bounds = stated.compactMap { key in condition[key]?.numberValue.map { (key, JSONValue.number($0)) } }
            if condition.hasOnly(["min", "max"]), bounds.count == stated.count { return .object(bounds) }
            wanted = "an object with min and max, each optional"
        }
        throw CoreMillError.invalidInput("\(start) takes \(wanted).")
    }

    /// Returns whether all of a question's conditions hold. `entries` has those of the questions that were asked.
    func isDue(_ index: Int, given entries: [Int: JSONValue]) -> Bool {
        named[index].allSatisfy { parent, condition in
            guard let entry = entries[parent] else { return false }
            switch condition {
            case .bool(let wanted): return ((entry["noul"]?.numberValue ?? 0) >= 0.5) == wanted
            case .array(let keys): return keys.contains(entry["choice"] ?? .null)
            default:
                let score = entry["score"]?.numberValue ?? 0
                let (low, high) = (condition["min"]?.numberValue ?? score, condition["max"]?.numberValue ?? score)
                return low <= score && score <= high
            }
        }
    }

    /// Returns the response's entry for a question that was not asked.
    func skipped(_ index: Int) -> JSONValue {
        let askIf = JSONValue.object(named[index].map { (questions[$0.parent].name, $0.condition) })
        return ["type": .string(questions[index].kind.rawValue), "skipped": true, "ask_if": askIf]
    }
}
