/// A vocabulary by its tokens' bytes, for finding all the tokens that may come next in JSON.
///
/// Most tokens are plain: whole characters that a JSON string holds unescaped. Within a string only their length
/// matters, so they have a trie of their own, which is then skipped.
final class TokenIndex: Sendable {
    /// The `plainLengths` of a token that is not plain.
    static let notPlain = UInt8.max

    let plain: ByteTrie
    let others: ByteTrie
    /// The number of characters in each plain token, by id.
    let plainLengths: [UInt8]
    /// Whether decoding drops the space with which a text's first token starts, as SentencePiece's does.
    let dropsLeadingSpace: Bool

    /// Indexes the first `count` ids.
    /// - Throws: ``CoreMillError/unsupported(_:)`` if a token's text depends on its neighbours, as in WordPiece.
    init(_ tokenizer: any TextTokenizer, count: Int) throws {
        let probe = #"{"a b": [1, "c"]}"#
        let ids = try tokenizer.encodeAsText(probe).filter { tokenizer.kind(of: $0) != .special }
        let joined = ids.flatMap { tokenizer.bytes(of: $0) ?? [] }
        let decoded = Array(tokenizer.decode(ids).utf8)
        dropsLeadingSpace = joined == [UInt8(ascii: " ")] + decoded
        guard !joined.isEmpty, joined == decoded || dropsLeadingSpace else {
            throw CoreMillError.unsupported(
                "This model's tokenizer cannot be held to a schema, as no bytes stand for its tokens.")
        }
        var lengths = [UInt8](repeating: Self.notPlain, count: count)
        var (plain, others) = ([ByteTrie.Entry](), [ByteTrie.Entry]())
        for id in 0..<count {
            guard let bytes = tokenizer.bytes(of: id), !bytes.isEmpty else { continue }
            let needsEscape = bytes.contains { $0 < 32 || $0 == UInt8(ascii: "\"") || $0 == UInt8(ascii: "\\") }
            let text = needsEscape ? nil : String(validating: bytes, as: UTF8.self)
            lengths[id] = UInt8(clamping: text?.unicodeScalars.count ?? .max)
            if lengths[id] == Self.notPlain { others.append((bytes, id)) } else { plain.append((bytes, id)) }
        }
        (self.plain, self.others, plainLengths) = (ByteTrie(plain), ByteTrie(others), lengths)
    }

    /// Returns the tokens that are `bytes`, and those that start with them and go on.
    func tokens(startingWith bytes: some Collection<UInt8>) -> (exact: [Int], longer: [Int]) {
        let found = [plain, others].map { $0.tokens(startingWith: bytes) }
        return (found.flatMap(\.exact), found.flatMap(\.longer))
    }
}

/// A trie of tokens, laid out depth first, so that a walk is a loop and skipping a branch is a jump.
struct ByteTrie: Sendable {
    typealias Entry = (bytes: [UInt8], id: Int)

    struct Node {
        let byte: UInt8
        /// The number of bytes before this one.
        let depth: Int32
        /// The index of the first node that is not below this one.
        var end: Int32 = 0
        /// Where its tokens start in `ids`. Several may have the same bytes.
        let firstToken: Int32
    }

    /// The last one only marks the end.
    let nodes: [Node]
    /// The tokens, in the order of their bytes.
    let ids: [Int32]

    init(_ entries: [Entry]) {
        let sorted = entries.sorted { $0.bytes.lexicographicallyPrecedes($1.bytes) }
        var (nodes, path) = ([Node](), [Int]())
        for (index, entry) in sorted.enumerated() {
            let shared = zip(path, entry.bytes).prefix { nodes[$0].byte == $1 }.count
            while path.count > shared { nodes[path.removeLast()].end = Int32(nodes.count) }
            for byte in entry.bytes[shared...] {
                nodes.append(Node(byte: byte, depth: Int32(path.count), firstToken: Int32(index)))
                path.append(nodes.count - 1)
            }
        }
        for open in path { nodes[open].end = Int32(nodes.count) }
        self.nodes = nodes + [Node(byte: 0, depth: 0, firstToken: Int32(sorted.count))]
        ids = sorted.map { Int32($0.id) }
    }

    /// Returns the tokens of the nodes from `start` up to `end`.
    func tokens(from start: Int, to end: Int) -> Range<Int> {
        Int(nodes[start].firstToken)..<Int(nodes[end].firstToken)
    }

    fileprivate func tokens(startingWith bytes: some Collection<UInt8>) -> (exact: [Int], longer: [Int]) {
        var (index, end) = (0, nodes.count - 1)
        for byte in bytes {
            while index < end && nodes[index].byte != byte { index = Int(nodes[index].end) }
            guard index < end else { return ([], []) }
            (index, end) = (index + 1, Int(nodes[index].end))
        }
        let exact = ids[tokens(from: max(index - 1, 0), to: index)]
        return (exact.map(Int.init), ids[tokens(from: index, to: end)].map(Int.init))
    }
}
