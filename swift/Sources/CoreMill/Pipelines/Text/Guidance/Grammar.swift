/// A context-free grammar over bytes. No rule matches the empty text.
struct Grammar {
    /// A rule. It names others by their indices.
    enum Rule {
        case literal([UInt8])
        case string(StringRule)
        case number(NumberRule)
        case choice([Int])
        case sequence([Int])
        case list(List)
    }

    /// Elements, and then a closing. Each element brings its own separator.
    struct List {
        /// The first elements.
        var leading: [Int]
        /// Each later one.
        var rest: Int
        var closing: Int
        var least = 0
        var most = Int.max
    }

    private(set) var rules: [Rule] = []

    mutating func add(_ rule: Rule) -> Int {
        rules.append(rule)
        return rules.count - 1
    }

    mutating func replace(_ index: Int, with rule: Rule) { rules[index] = rule }

    mutating func literal(_ text: String) -> Int { add(.literal(Array(text.utf8))) }

    /// Adds a choice of texts. Those with the same first byte share a rule, so a long list is not tried one by one.
    mutating func anyLiteral(_ texts: [String]) -> Int {
        let root = add(.choice([]))
        var waiting = [(rule: root, texts: Set(texts.map { Array($0.utf8)[...] }))]
        while let (rule, texts) = waiting.popLast() {
            var alternatives: [Int] = []
            for group in Dictionary(grouping: texts, by: \.first).values {
                let length = group.reduce(group[0].count) { min($0, zip(group[0], $1).prefix(while: ==).count) }
                let shared = add(.literal(Array(group[0].prefix(length))))
                let rests = Set(group.map { $0.dropFirst(length) }.filter { !$0.isEmpty })
                if rests.count < group.count { alternatives.append(shared) }
                guard !rests.isEmpty else { continue }
                let rest = add(.choice([]))
                waiting.append((rest, rests))
                alternatives.append(add(.sequence([shared, rest])))
            }
            replace(rule, with: .choice(alternatives))
        }
        return root
    }

    /// Finds the rules that match some text. One that can only recur, or whose bounds cross, matches none.
    func productiveRules() -> [Bool] {
        var productive = [Bool](repeating: false, count: rules.count)
        var users = [[Int]](repeating: [], count: rules.count)
        var missing = [Int](repeating: 0, count: rules.count)
        var found: [Int] = []
        for (index, rule) in rules.enumerated() {
            var parts: [Int] = []
            switch rule {
            case .literal: break
            case .string(let string): missing[index] = string.least <= string.most ? 0 : 1
            case .number(let number): missing[index] = number.isEmpty ? 1 : 0
            case .choice(let alternatives): (parts, missing[index]) = (alternatives, 1)
            case .sequence(let all): (parts, missing[index]) = (all, all.count)
            case .list(let list):
                parts = (list.leading + [list.rest]).prefix(list.least) + [list.closing]
                missing[index] = list.least <= list.most ? parts.count : .max
            }
            for part in parts { users[part].append(index) }
            if missing[index] == 0 { found.append(index) }
        }
        while let index = found.popLast() {
            productive[index] = true
            for user in users[index] {
                missing[user] -= 1
                if missing[user] == 0 { found.append(user) }
            }
        }
        return productive
    }
}
