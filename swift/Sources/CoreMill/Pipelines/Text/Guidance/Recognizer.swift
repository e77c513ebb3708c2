/// Reads bytes against a grammar, by Earley's method.
///
/// A rule that several alternatives start at the same byte runs once for them all, so a recursive `anyOf` costs no more
/// as it nests. All its tables only grow, so going back after a trial is cutting them short.
struct Recognizer {
    /// A literal, string or number that is being read.
    private struct Item {
        let rule: Int
        let call: Int
        var offset = 0
        var string = StringRule.State()
        var number = NumberRule.State()
    }

    /// One start of a rule.
    private struct Call {
        var lastWaiter: Int
        /// The step in which it last matched.
        var finishedAt = 0
    }

    /// A rule that goes on when a call matches.
    private struct Waiter {
        let rule: Int
        let call: Int
        /// How many of its parts will have matched, or `done`.
        let progress: Int
        /// The next waiter for the same call.
        var previous = Recognizer.none
    }

    /// A place in the text.
    private struct Place {
        var items = 0..<0
        var calls = 0, waiters = 0
        var isAccepting = false
    }

    private static let (none, done) = (-1, -1)

    private let rules: [Grammar.Rule]
    private let productive: [Bool]
    private var items: [Item] = []
    private var calls: [Call] = []
    private var waiters: [Waiter] = []
    private var ready: [Waiter] = []
    /// Each rule's latest call, and the step that made it.
    private var latest: [(step: Int, call: Int)]
    private var step = 1
    private var now = Place()

    /// Refuses a `start` that matches no text.
    init(_ grammar: Grammar, start: Int) throws {
        (rules, productive) = (grammar.rules, grammar.productiveRules())
        guard productive[start] else {
            throw CoreMillError.invalidInput("The schema cannot be enforced: no value meets it.")
        }
        latest = Array(repeating: (0, 0), count: rules.count)
        begin(start, for: Waiter(rule: Self.none, call: Self.none, progress: Self.done))
        _ = settle(from: 0)
    }

    /// Whether the text so far is a whole match.
    var isAccepting: Bool { now.isAccepting }

    /// Takes bytes for good, and returns whether the grammar allows them. If not, it is of no further use.
    mutating func take(_ bytes: [UInt8]) -> Bool {
        guard bytes.allSatisfy({ advance(by: $0) }) else { return false }
        items.removeFirst(now.items.lowerBound)
        now.items = 0..<items.count
        return true
    }

    /// Returns up to `limit` bytes that are the only way on.
    mutating func forcedBytes(limit: Int) -> [UInt8] {
        let start = now
        defer { goBack(to: start) }
        var forced: [UInt8] = []
        while forced.count < limit && !now.isAccepting {
            let here = now
            var choices: [UInt8] = []
            for byte in UInt8.min ... .max where choices.count < 2 && advance(by: byte) {
                choices.append(byte)
                goBack(to: here)
            }
            guard choices.count == 1, advance(by: choices[0]) else { break }
            forced.append(choices[0])
        }
        return forced
    }

    /// Finds the tokens that may come next: all plain ones up to the returned length, and those added to `allowed`.
    mutating func findTokens(in index: TokenIndex, addingTo allowed: inout [Int32]) -> Int {
        walk(index.others, addingTo: &allowed)
        let start = now
        defer { goBack(to: start) }
        var room = 0
        for item in Array(items[start.items]) {
            if item.string.phase == .body, case .string(let rule) = rules[item.rule] {
                room = max(room, rule.most - item.string.length)
            } else {
                items.append(item)
            }
        }
        now.items = start.items.upperBound..<items.count
        if !now.items.isEmpty { walk(index.plain, addingTo: &allowed) }
        return room
    }

    private mutating func walk(_ trie: ByteTrie, addingTo allowed: inout [Int32]) {
        var (path, index) = ([now], 0)
        while index < trie.nodes.count - 1 {
            let node = trie.nodes[index]
            if path.count > node.depth + 1 {
                path.removeLast(path.count - Int(node.depth) - 1)
                goBack(to: path[path.count - 1])
            }
            guard advance(by: node.byte) else {
                index = Int(node.end)
                continue
            }
            path.append(now)
            for token in trie.tokens(from: index, to: index + 1) { allowed.append(trie.ids[token]) }
            index += 1
        }
        goBack(to: path[0])
    }

    private mutating func goBack(to place: Place) {
        items.removeLast(items.count - place.items.upperBound)
        calls.removeLast(calls.count - place.calls)
        waiters.removeLast(waiters.count - place.waiters)
        now = place
    }

    /// Takes a byte. If the grammar does not allow it, nothing changes.
    private mutating func advance(by byte: UInt8) -> Bool {
        step += 1
        let start = items.count
        for index in now.items {
            var item = items[index]
            var (goesOn, matches) = (true, false)
            switch rules[item.rule] {
            case .literal(let bytes):
                guard bytes[item.offset] == byte else { continue }
                item.offset += 1
                (goesOn, matches) = (item.offset < bytes.count, item.offset == bytes.count)
            case .string(let rule):
                guard rule.advance(&item.string, by: byte) else { continue }
                (goesOn, matches) = (item.string.phase != .closed, item.string.phase == .closed)
            case .number(let rule):
                guard rule.advance(&item.number, by: byte) else { continue }
                matches = rule.isComplete(item.number)
            default: continue
            }
            if goesOn { items.append(item) }
            if matches { finish(item.call) }
        }
        return settle(from: start)
    }

    /// Runs the rules that are ready until each waits for a byte, and makes that the present place if there is one.
    private mutating func settle(from start: Int) -> Bool {
        var isAccepting = false
        while let waiter = ready.popLast() {
            if waiter.rule == Self.none { isAccepting = true } else { resume(waiter) }
        }
        guard isAccepting || items.count > start else { return false }
        now = Place(items: start..<items.count, calls: calls.count, waiters: waiters.count, isAccepting: isAccepting)
        return true
    }

    private mutating func resume(_ waiter: Waiter) {
        func next(_ progress: Int) -> Waiter { Waiter(rule: waiter.rule, call: waiter.call, progress: progress) }

        let count = waiter.progress
        guard count != Self.done else { return finish(waiter.call) }
        switch rules[waiter.rule] {
        case .choice(let alternatives):
            for alternative in alternatives { begin(alternative, for: next(Self.done)) }
        case .sequence(let parts): begin(parts[count], for: next(count + 1 < parts.count ? count + 1 : Self.done))
        case .list(let list):
            let element = count < list.leading.count ? list.leading[count] : list.rest
            if count >= list.least { begin(list.closing, for: next(Self.done)) }
            if count < list.most { begin(element, for: next(count + 1)) }
        default: items.append(Item(rule: waiter.rule, call: waiter.call))
        }
    }

    private mutating func begin(_ rule: Int, for waiter: Waiter) {
        guard productive[rule] else { return }
        if latest[rule].step != step {
            latest[rule] = (step, calls.count)
            ready.append(Waiter(rule: rule, call: calls.count, progress: 0))
            calls.append(Call(lastWaiter: Self.none))
        }
        var waiter = waiter
        waiter.previous = calls[latest[rule].call].lastWaiter
        calls[latest[rule].call].lastWaiter = waiters.count
        waiters.append(waiter)
    }

    private mutating func finish(_ call: Int) {
        guard calls[call].finishedAt != step else { return }
        calls[call].finishedAt = step
        var index = calls[call].lastWaiter
        while index != Self.none {
            ready.append(waiters[index])
            index = waiters[index].previous
        }
    }
}
