/// A chat's messages, indexed so that finding the most recent turns does not take longer as it grows.
///
/// A turn runs from a user's message up to the next.
struct History {
    private(set) var messages: [Message] = []
    private var userIndices: [Int] = []
    private var systemIndices: [Int] = []
    /// How many turns the last prompt held. The next search starts there.
    var keptTurns = 1

    init(_ messages: [Message]) { append(messages) }

    mutating func append(_ new: [Message]) {
        for message in new {
            if message.role == .user { userIndices.append(messages.count) }
            if message.role == .system { systemIndices.append(messages.count) }
            messages.append(message)
        }
    }

    /// Returns a stand-in for what comes next: the results that the last reply waits for, or else a user's message.
    func sequel(_ text: String) -> [Message] {
        let calls = messages.last?.toolCalls ?? []
        return calls.isEmpty ? [.user(text)] : calls.map { .tool(text, answering: $0) }
    }

    /// Returns the last `count` turns of the history with `new` added, after all earlier system messages.
    func recent(_ count: Int, adding new: [Message]) -> [Message] {
        let added = new.indices.filter { new[$0].role == .user }
        guard count > added.count || added.count == count && userIndices.isEmpty else {
            let start = added[added.count - count]
            return systemIndices.map { messages[$0] } + new[..<start].filter { $0.role == .system } + new[start...]
        }
        let turn = userIndices.count + added.count - count
        let start = turn > 0 ? userIndices[turn] : 0
        let systems: [Message] = systemIndices.prefix { $0 < start }.map { messages[$0] }
        return systems + Array(messages[start...]) + new
    }

    /// Finds the most turns that pass `fits`, with `new` added. The last turn always stays.
    func turnCount(adding new: [Message], fits: (Int) throws -> Bool) rethrows -> Int {
        let total = userIndices.count + new.count { $0.role == .user }
        var fitting = 1
        var tooMany = min(keptTurns + 1, total)
        while fitting < tooMany, try fits(tooMany) {
            fitting = tooMany
            tooMany = min(2 * tooMany, total)
        }
        while tooMany - fitting > 1 {
            let middle = (fitting + tooMany) / 2
            if try fits(middle) { fitting = middle } else { tooMany = middle }
        }
        return fitting
    }
}
