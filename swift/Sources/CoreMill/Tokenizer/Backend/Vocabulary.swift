/// A model's tokens as UTF-8, in one buffer with a hash table over it.
struct Vocabulary: Sendable {
    private struct Entry {
        let start: UInt32
        let end: UInt32
        let id: Int32
    }

    /// More than any model has. It bounds what a damaged file can make us allocate.
    static let mostTokens = 1 << 22

    private var text: [UInt8] = []
    private var entries: [Entry] = []
    /// Indices into `entries`, or -1: by hash, with linear probing; and by id.
    private var slots: [Int32]
    private var byID: [Int32] = []
    /// A bit for the hash of each start of each token, so that a search for longer tokens can stop early.
    private var starts: [UInt64]
    /// A Unigram model's log probabilities, by id. Other models have none.
    private(set) var scores: [Double] = []
    /// How many tokens there are. The first added token that is not among them gets this id.
    private(set) var count = 0

    /// Reads an object of tokens and ids, or a list of tokens and scores. It has at most `capacity` items.
    init(reading cursor: inout JSONCursor, capacity: Int) throws {
        guard capacity <= Self.mostTokens else { throw MalformedTokenizer("it has \(capacity) tokens") }
        slots = Array(repeating: -1, count: tableSize(for: capacity))
        starts = Array(repeating: 0, count: slots.count / 2)
        entries.reserveCapacity(capacity)
        let isScored = cursor.isAt("[")
        var token: [UInt8] = []
        try cursor.list(isScored ? "[" : "{", isScored ? "]" : "}") { cursor in
            token.removeAll(keepingCapacity: true)
            if isScored { try cursor.expect("[") }
            try cursor.string(into: &token)
            try cursor.expect(isScored ? "," : ":")
            let number = try cursor.number()
            if isScored {
                try cursor.expect("]")
                scores.append(number)
            }
            guard let id = isScored ? entries.count : Int(exactly: number), (0..<Self.mostTokens).contains(id) else {
                throw MalformedTokenizer("a token has the id \(number)")
            }
            try add(token, id: id)
        }
        if isScored { count = entries.count }
    }

    private mutating func add(_ token: [UInt8], id: Int) throws {
        guard entries.count < slots.count - 1, let end = UInt32(exactly: text.count + token.count),
            String(validating: token, as: UTF8.self) != nil
        else { throw MalformedTokenizer("its token \(id) is not valid") }
        var hash = Hash()
        for byte in token {
            hash.add(byte)
            starts[hash.index(below: starts.count)] |= hash.bit
        }
        let slot = slot(of: hash, [], token[...])
        if slots[slot] < 0 { count += 1 }
        slots[slot] = Int32(entries.count)
        while byID.count <= id { byID.append(-1) }
        byID[id] = slots[slot]
        entries.append(Entry(start: UInt32(text.count), end: end, id: Int32(id)))
        text += token
    }

    /// Finds the slot that holds `prefix + rest`, or else the free one where it would go.
    private func slot(of hash: Hash, _ prefix: [UInt8], _ rest: ArraySlice<UInt8>) -> Int {
        var slot = hash.index(below: slots.count)
        while slots[slot] >= 0 {
            let entry = entries[Int(slots[slot])]
            let start = Int(entry.start)
            if Int(entry.end) - start == prefix.count + rest.count, holds(prefix[...], at: start),
                holds(rest, at: start + prefix.count)
            {
                break
            }
            slot = (slot + 1) & (slots.count - 1)
        }
        return slot
    }

    private func holds(_ bytes: ArraySlice<UInt8>, at start: Int) -> Bool {
        for index in bytes.indices where text[start + index - bytes.startIndex] != bytes[index] { return false }
        return true
    }

    private func id(in slot: Int) -> Int? { slots[slot] < 0 ? nil : Int(entries[Int(slots[slot])].id) }

    func id(of token: ArraySlice<UInt8>) -> Int? {
        var hash = Hash()
        for byte in token { hash.add(byte) }
        return id(in: slot(of: hash, [], token))
    }

    func id(of token: String) -> Int? { id(of: ArraySlice(token.utf8)) }

    func token(_ id: Int) -> ArraySlice<UInt8>? {
        guard byID.indices.contains(id), byID[id] >= 0 else { return nil }
        let entry = entries[Int(byID[id])]
        return text[Int(entry.start)..<Int(entry.end)]
    }

    /// Calls `found` with the id and the end of each token that is `prefix` and then a start of `word`, shortest first.
    func tokens(startingWith prefix: [UInt8] = [], in word: ArraySlice<UInt8>, found: (Int, Int) -> Void) {
        var hash = Hash()
        for byte in prefix { hash.add(byte) }
        for index in word.indices {
            hash.add(word[index])
            let end = index + 1
            if end < word.endIndex && UTF8.isContinuation(word[end]) { continue }
            guard starts[hash.index(below: starts.count)] & hash.bit != 0 else { return }
            if let id = id(in: slot(of: hash, prefix, word[..<end])) { found(id, end) }
        }
    }

    /// Looks up the tokens `<0x00>` to `<0xFF>`, by byte.
    func byteTokens() -> [Int?] {
        (0..<256).map { id(of: ($0 < 16 ? "<0x0" : "<0x") + String($0, radix: 16, uppercase: true) + ">") }
    }
}

/// Returns the power of two that leaves a hash table of `count` items at least a third empty.
func tableSize(for count: Int) -> Int { 1 << (Int.bitWidth - (count + count / 2 + 8).leadingZeroBitCount) }

/// A hash that grows a byte at a time.
private struct Hash {
    private var state: UInt64 = 1

    mutating func add(_ byte: UInt8) {
        state = (state ^ UInt64(byte) ^ state >> 29) &* 0x9e37_79b9_7f4a_7c15 &+ 1
    }

    var bit: UInt64 { 1 << (state >> 58) }

    func index(below size: Int) -> Int { Int(truncatingIfNeeded: state >> 32) & (size - 1) }
}
