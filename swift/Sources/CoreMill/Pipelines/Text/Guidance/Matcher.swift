/// Holds one reply to a JSON schema, or to a call of a tool.
final class Matcher: Constraint {
    /// One form that the reply may take.
    private struct Branch {
        /// The token that must come first, such as the mark of a call.
        var opening: Int?
        var recognizer: Recognizer
    }

    private let index: TokenIndex
    private let tokenizer: any TextTokenizer
    private let endIDs: Set<Int>
    private var branches: [Branch] = []
    /// While the model thinks, the mark that ends that, and the last bytes that it wrote.
    private var thinking: (closing: [UInt8], tail: [UInt8])?
    /// The line breaks that may come next, between the thinking and the answer.
    private var gap: [Int] = []

    /// Makes the matcher for a reply that follows `schema` or calls one of the `tools`.
    /// - Parameters:
    ///   - schema: Nil if the reply must be a call.
    ///   - tools: Those that it may call.
    ///   - form: How the model writes a call.
    ///   - thinkingEnd: If the reply starts as thinking, the mark up to which it is free.
    ///   - opensText: Whether the reply is a text of its own, and not the rest of the prompt's.
    ///   - endIDs: The tokens that end a reply.
    ///   - tokenizer: The model's.
    ///   - index: That tokenizer's.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` if a schema cannot be enforced.
    init(
        schema: JSONSchema?, tools: [Tool] = [], form: CallFormat = .llama, thinkingEnd: String? = nil,
        opensText: Bool = true, endIDs: Set<Int>, tokenizer: any TextTokenizer, index: TokenIndex
    ) throws {
        guard !endIDs.isEmpty else {
            throw CoreMillError.invalidInput("A reply that follows a schema needs an end token. Set the option endIDs.")
        }
        (self.index, self.tokenizer, self.endIDs) = (index, tokenizer, endIDs)
        thinking = thinkingEnd.map { (Array($0.utf8), []) }
        func addBranch(after opening: Int?, _ build: (inout Grammar) throws -> Int) throws {
            var grammar = Grammar()
            var start = try build(&grammar)
            if opening == nil && opensText && index.dropsLeadingSpace {
                let spaced = grammar.add(.sequence([grammar.literal(" "), start]))
                start = grammar.add(.choice([start, spaced]))
            }
            branches.append(Branch(opening: opening, recognizer: try Recognizer(grammar, start: start)))
        }

        if let schema { try addBranch(after: nil) { try $0.add(schema: schema.json) } }
        guard !tools.isEmpty else { return }
        let mark = form.opening.isEmpty ? nil : tokenizer.id(of: form.opening)
        try addBranch(after: mark) { try $0.add(callsOf: tools, in: form, after: mark == nil ? form.opening : "") }
    }

    func mask(_ scores: inout [Float]) throws {
        if let (closing, tail) = thinking {
            // No token may run on past the mark, into the answer.
            for written in 0..<closing.count where tail.suffix(written) == closing.prefix(written) {
                for id in index.tokens(startingWith: closing[written...]).longer { scores[id] = -.infinity }
            }
            for id in endIDs { scores[id] = -.infinity }
            return
        }
        var (allowed, room) = (gap.map(Int32.init), 0)
        for branch in branches.indices {
            if let opening = branches[branch].opening {
                allowed.append(Int32(opening))
            } else {
                room = max(room, branches[branch].recognizer.findTokens(in: index, addingTo: &allowed))
            }
        }
        guard isAccepting || room > 0 || !allowed.isEmpty else { throw Self.deadEnd }
        let kept = allowed.map { scores[Int($0)] }
        let endings = endIDs.map { ($0, isAccepting ? scores[$0] : -.infinity) }
        let longest = UInt8(min(room, Int(TokenIndex.notPlain) - 1))
        scores.withUnsafeMutableBufferPointer { scores in
            index.plainLengths.withUnsafeBufferPointer { lengths in
                for id in 0..<min(scores.count, lengths.count) {
                    scores[id] = lengths[id] <= longest ? scores[id] : -.infinity
                }
            }
        }
        for (id, score) in zip(allowed, kept) { scores[Int(id)] = score }
        for (id, score) in endings { scores[id] = score }
    }

    func accept(_ id: Int) throws {
        if let (closing, tail) = thinking {
            let text = tail + (tokenizer.bytes(of: id) ?? Array(tokenizer.decode([id]).utf8))
            thinking = text.suffix(closing.count) == closing[...] ? nil : (closing, text.suffix(closing.count))
            if thinking == nil { gap = ["\n", "\n\n"].flatMap { index.tokens(startingWith: $0.utf8).exact } }
            return
        }
        let isGap = gap.contains(id)
        gap = []
        guard !isGap, !endIDs.contains(id) else { return }
        let bytes = tokenizer.bytes(of: id)
        for branch in branches.indices.reversed() {
            let goesOn = branches[branch].opening.take().map { $0 == id } ?? take(bytes, in: branch)
            if !goesOn { branches.remove(at: branch) }
        }
        if branches.isEmpty { throw Self.deadEnd }
    }

    func forcedBytes() -> [UInt8] {
        guard thinking == nil, gap.isEmpty, branches.count == 1, branches[0].opening == nil else { return [] }
        return branches[0].recognizer.forcedBytes(limit: 64)
    }

    private func take(_ bytes: [UInt8]?, in branch: Int) -> Bool {
        bytes.map { branches[branch].recognizer.take($0) } ?? false
    }

    private var isAccepting: Bool { branches.contains { $0.recognizer.isAccepting } }

    private static let deadEnd = CoreMillError.unsupported(
        "The schema cannot be followed: no token of this model can go on with it. Use a simpler schema.")
}

extension Grammar {
    /// Adds the rules for one call of any of the `tools`, and returns the first.
    ///
    /// It is in JSON, whatever the form, as that is what can be held to a schema. Every form's reader takes it.
    fileprivate mutating func add(callsOf tools: [Tool], in form: CallFormat, after mark: String) throws -> Int {
        let calls = try tools.map { tool in
            let isEmpty = tool.parameters.members?.isEmpty == true
            let schema = JSONSchema(isEmpty ? ["properties": [:]] : tool.parameters).adding("type", "object")
            let (before, after) = form.aroundArguments(of: tool.name)
            let (head, closing) = (literal(mark + before), after.isEmpty ? [] : [literal(after)])
            do {
                return add(.sequence([head, try add(schema: schema.json)] + closing))
            } catch CoreMillError.invalidInput(let cause) {
                throw CoreMillError.invalidInput(
                    "A call of the tool \(tool.name) cannot be held to its schema. \(cause)")
            }
        }
        return add(.choice(calls))
    }
}
