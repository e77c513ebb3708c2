/// Starts from a word's scalars, and merges neighbours in the order of a list: byte-pair encoding.
struct BytePairModel: WordModel {
    private let vocabulary: Vocabulary
    /// For the ids of two neighbours, the rank of their merge and the id that it makes.
    private var merges: PairTable
    private let namesUnknown: Bool
    private let unknown: Int?
    private let fusesUnknown: Bool
    private let byteTokens: [Int?]?
    private let prefersWholeWords: Bool
    private let continuation: [UInt8]
    private let ending: [UInt8]

    /// Reads the merges at `cursor`, of which there are at most `capacity`.
    init(_ settings: TokenizerComponent, _ vocabulary: Vocabulary, merges cursor: inout JSONCursor, capacity: Int)
        throws
    {
        if settings.has("dropout") && settings.json["dropout"]?.numberValue != 0 {
            throw TokenizerComponent.lacking("model BPE with dropout")
        }
        guard capacity <= Vocabulary.mostTokens else { throw MalformedTokenizer("it has \(capacity) merges") }
        self.vocabulary = vocabulary
        namesUnknown = settings.has("unk_token")
        unknown = namesUnknown ? vocabulary.id(of: try settings.text("unk_token")) : nil
        fusesUnknown = try settings.flag("fuse_unk", or: false)
        byteTokens = try settings.flag("byte_fallback", or: false) ? vocabulary.byteTokens() : nil
        prefersWholeWords = try settings.flag("ignore_merges", or: false)
        continuation = Array(try settings.text("continuing_subword_prefix", or: "").utf8)
        ending = Array(try settings.text("end_of_word_suffix", or: "").utf8)
        merges = PairTable(capacity: capacity)

        var rank = 0
        var pair: [UInt8] = []
        try cursor.list("[", "]") { cursor in
            guard let middle = try Self.read(&pair, at: &cursor) else { return }
            try addMerge(of: &pair, at: middle, rank: rank)
            rank += 1
        }
    }

    /// Reads a merge's two tokens into `pair`, and returns where the second starts. Nil for a line that is no merge.
    private static func read(_ pair: inout [UInt8], at cursor: inout JSONCursor) throws -> Int? {
        pair.removeAll(keepingCapacity: true)
        if cursor.isAt("[") {
            try cursor.expect("[")
            try cursor.string(into: &pair)
            let middle = pair.count
            try cursor.expect(",")
            try cursor.string(into: &pair)
            try cursor.expect("]")
            return middle
        }
        // Older files have one string, with a space between the two.
        try cursor.string(into: &pair)
        if pair.starts(with: "#version".utf8) { return nil }
        guard let middle = pair.firstIndex(of: 0x20), pair.lastIndex(of: 0x20) == middle else {
            throw MalformedTokenizer("a merge is not two tokens")
        }
        pair.remove(at: middle)
        return middle
    }

    private mutating func addMerge(of pair: inout [UInt8], at middle: Int, rank: Int) throws {
        if let left = vocabulary.id(of: pair[..<middle]), let right = vocabulary.id(of: pair[middle...]) {
            if !continuation.isEmpty { pair.removeSubrange(middle..<min(pair.count, middle + continuation.count)) }
            if let merged = vocabulary.id(of: pair[...]) { return merges.store((rank, merged), for: left, right) }
        }
        throw MalformedTokenizer("its merge \(rank) needs a token that the vocabulary lacks")
    }

    func encode(_ word: [UInt8], hiding hidden: HiddenTokens, into ids: inout [Int]) throws {
        if prefersWholeWords, let id = hidden.visible(vocabulary.id(of: word[...])) { return ids.append(id) }
        var symbols = try firstSymbols(word, hiding: hidden)
        if symbols.count > 1 { merge(&symbols, hiding: hidden) }
        for symbol in symbols where symbol.id >= 0 { ids.append(symbol.id) }
    }

    /// One token of a word, in a linked list. Its id is -1 once it has been merged into the one before.
    private struct Symbol {
        var id: Int
        var previous: Int
        var next: Int
    }

    /// Gives each scalar its token, or else its bytes' tokens, or else the unknown token if the model names one.
    private func firstSymbols(_ word: [UInt8], hiding hidden: HiddenTokens) throws -> [Symbol] {
        var symbols: [Symbol] = []
        symbols.reserveCapacity(word.count)
        func add(_ id: Int) { symbols.append(Symbol(id: id, previous: symbols.count - 1, next: symbols.count + 1)) }

        var waiting: Int?  // an unknown token, which the next may join
        var start = 0
        while start < word.count {
            let end = word.endOfScalar(at: start)
            var piece = word[start..<end]
            if start > 0 && !continuation.isEmpty { piece = continuation[...] + piece }
            if end == word.count && !ending.isEmpty { piece += ending }
            start = end
            if let id = hidden.visible(vocabulary.id(of: piece)) {
                waiting.take().map(add)
                add(id)
            } else if let byteTokens, piece.allSatisfy({ byteTokens[Int($0)] != nil }) {
                for byte in piece { byteTokens[Int(byte)].map(add) }
            } else if namesUnknown {
                if !fusesUnknown { waiting.map(add) }
                waiting = try needed(unknown, for: piece)
            }
        }
        waiting.map(add)
        return symbols
    }

    /// Applies the merge of the lowest rank, leftmost first, until none is left.
    private func merge(_ symbols: inout [Symbol], hiding hidden: HiddenTokens) {
        func merging(at place: Int) -> (rank: Int, id: Int)? {
            guard place >= 0, symbols[place].id >= 0, symbols[place].next < symbols.count,
                let (rank, id) = merges[symbols[place].id, symbols[symbols[place].next].id], !hidden.contains(id)
            else { return nil }
            return (rank, id)
        }

        var queue = MergeQueue(capacity: symbols.count)
        func offer(_ place: Int) {
            if let (rank, id) = merging(at: place) { queue.push(.init(rank: rank, place: place, id: id)) }
        }
        for place in symbols.indices { offer(place) }
        while let merge = queue.pop() {
            let place = merge.place
            guard merging(at: place)?.id == merge.id else { continue }  // one of the two has changed since
            let right = symbols[place].next
            let following = symbols[right].next
            symbols[right].id = -1
            symbols[place].id = merge.id
            symbols[place].next = following
            if following < symbols.count { symbols[following].previous = place }
            offer(symbols[place].previous)
            offer(place)
        }
    }
}

/// A binary heap of possible merges, so that a long text without spaces takes n log n steps.
private struct MergeQueue {
    struct Merge {
        /// The rank above the place, so that one comparison orders by both.
        let order: Int
        let id: Int

        init(rank: Int, place: Int, id: Int) {
            order = rank << 40 | place
            self.id = id
        }

        var place: Int { order & (1 << 40 - 1) }
    }

    private var heap: [Merge] = []

    init(capacity: Int) { heap.reserveCapacity(capacity) }

    mutating func push(_ merge: Merge) {
        var index = heap.count
        heap.append(merge)
        while index > 0 && merge.order < heap[(index - 1) / 2].order {
            heap[index] = heap[(index - 1) / 2]
            index = (index - 1) / 2
        }
        heap[index] = merge
    }

    mutating func pop() -> Merge? {
        guard let last = heap.popLast() else { return nil }
        guard let first = heap.first else { return last }
        var index = 0
        while 2 * index + 1 < heap.count {
            var child = 2 * index + 1
            if child + 1 < heap.count && heap[child + 1].order < heap[child].order { child += 1 }
            guard heap[child].order < last.order else { break }
            heap[index] = heap[child]
            index = child
        }
        heap[index] = last
        return first
    }
}
