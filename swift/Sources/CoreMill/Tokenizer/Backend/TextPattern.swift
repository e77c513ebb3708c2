/// A tokenizer's regular expression or literal, matched on scalars as Oniguruma matches it for `tokenizers`.
///
/// The system's engines differ from that one in what they take for a space, a line or a letter.
struct TextPattern: Sendable {
    /// One state of the matcher. The numbers name other states.
    enum Node: Sendable {
        case accept
        /// As many scalars of a class as there are, up to `most`. Unless it is possessive, it gives some back.
        case run(Int, least: Int, most: Int, isPossessive: Bool, next: Int)
        case either(Int, Int)
        case lookAhead(Int, isNegated: Bool, next: Int)
        case lineStart(next: Int)
        case lineEnd(next: Int)
    }

    /// How many states a search may try for each scalar. Real patterns try a few dozen.
    private static let effort = 10_000

    private var literal: Scalars?
    private var nodes: [Node] = []
    private var classes: [ScalarClass] = []
    private var entry = 0

    init(literal: String) { self.literal = literal.scalars }

    /// Compiles a regular expression, or throws `unsupported` if it has syntax that `PatternParser` lacks.
    init(expression: String) throws {
        guard let choices = PatternParser.parse(expression) else {
            throw TokenizerComponent.lacking("pattern \(expression)")
        }
        nodes = [.accept]
        entry = compile(choices, next: 0)
    }

    private mutating func add(_ node: Node) -> Int {
        nodes.append(node)
        return nodes.count - 1
    }

    /// Adds the states of some alternatives, from their ends backwards, and returns the first.
    private mutating func compile(_ choices: PatternParser.Choices, next: Int) -> Int {
        let entries = choices.map { terms in terms.reversed().reduce(next) { compile($1, next: $0) } }
        return entries.dropLast().reversed().reduce(entries.last ?? next) { add(.either($1, $0)) }
    }

    private mutating func compile(_ term: PatternParser.Term, next: Int) -> Int {
        switch term {
        case .run(let members, let least, let most, let isPossessive):
            classes.append(members.indexed())
            return add(.run(classes.count - 1, least: least, most: most, isPossessive: isPossessive, next: next))
        case .group(let choices, let isOptional):
            let inside = compile(choices, next: next)
            return isOptional ? add(.either(inside, next)) : inside
        case .lookAhead(let choices, let isNegated):
            let inside = compile(choices, next: 0)
            return add(.lookAhead(inside, isNegated: isNegated, next: next))
        case .lineStart: return add(.lineStart(next: next))
        case .lineEnd: return add(.lineEnd(next: next))
        }
    }

    /// Returns where a match from `state` at `index` ends. It recurses no deeper than the pattern is long.
    private func end(from state: Int, at index: Int, in text: Scalars, budget: inout Int) -> Int? {
        budget -= 1
        guard budget > 0 else { return nil }
        switch nodes[state] {
        case .accept: return index
        case .run(let members, let least, let most, let isPossessive, let next):
            let limit = index + min(most, text.endIndex - index)
            var stop = index
            while stop < limit && classes[members].contains(text[stop]) { stop += 1 }
            while stop - index >= least {
                if let found = end(from: next, at: stop, in: text, budget: &budget) { return found }
                if isPossessive || budget <= 0 { break }
                stop -= 1
            }
            return nil
        case .either(let first, let second):
            return end(from: first, at: index, in: text, budget: &budget)
                ?? end(from: second, at: index, in: text, budget: &budget)
        case .lookAhead(let inside, let isNegated, let next):
            let isThere = end(from: inside, at: index, in: text, budget: &budget) != nil
            return isThere == isNegated ? nil : end(from: next, at: index, in: text, budget: &budget)
        case .lineStart(let next):
            let isThere = index == text.startIndex || index < text.endIndex && text[index - 1] == "\n"
            return isThere ? end(from: next, at: index, in: text, budget: &budget) : nil
        case .lineEnd(let next):
            let isThere = index == text.endIndex || text[index] == "\n"
            return isThere ? end(from: next, at: index, in: text, budget: &budget) : nil
        }
    }

    /// Calls `found` with each match, from the left. An empty one directly after another does not count.
    func matches(in text: Scalars, found: (Range<Int>) throws -> Void) throws {
        guard !text.isEmpty else { return }
        var budget = Self.effort * (text.count + 100)
        var index = text.startIndex
        var lastEnd = -1
        while index <= text.endIndex {
            let stop: Int?
            if let literal {
                stop = text[index...].starts(with: literal) ? index + literal.count : nil
            } else {
                stop = end(from: entry, at: index, in: text, budget: &budget)
            }
            guard budget > 0 else {
                throw CoreMillError.invalidInput("The tokenizer's pattern takes too long on this text. Shorten it.")
            }
            if let stop, stop != lastEnd {
                try found(index..<stop)
                lastEnd = stop
            }
            index = max(stop ?? 0, index + 1)
        }
    }

    func replacingMatches(in text: Scalars, with content: Scalars) throws -> Scalars {
        var result: [Unicode.Scalar] = []
        var copied: Int?
        try matches(in: text) { match in
            result += text[(copied ?? text.startIndex)..<match.lowerBound]
            result += content
            copied = match.upperBound
        }
        guard let copied else { return text }
        result += text[copied...]
        return result[...]
    }
}

/// A set of scalars in a pattern, such as `[^\s\p{L}]`.
struct ScalarClass: Sendable {
    var ranges: [ClosedRange<UInt32>] = []
    var categories: ScalarTraits.Categories = []
    var hasSpaces = false
    var hasNonSpaces = false
    var isNegated = false
    /// The answers for ASCII, once they are worked out.
    private var ascii: [Bool] = []

    init(_ scalars: [Unicode.Scalar] = []) { ranges = scalars.map { $0.value...$0.value } }

    /// Adds the members of a class that is not negated.
    mutating func add(_ other: ScalarClass) {
        ranges += other.ranges
        categories.formUnion(other.categories)
        hasSpaces = hasSpaces || other.hasSpaces
        hasNonSpaces = hasNonSpaces || other.hasNonSpaces
    }

    /// Returns this class, with a table that answers for ASCII.
    func indexed() -> ScalarClass {
        var copy = self
        copy.ascii = (0..<UInt8(128)).map { contains(Unicode.Scalar($0)) }
        return copy
    }

    func contains(_ scalar: Unicode.Scalar) -> Bool {
        if scalar.value < ascii.count { return ascii[Int(scalar.value)] }
        if ranges.contains(where: { $0.contains(scalar.value) }) { return !isNegated }
        guard hasSpaces || hasNonSpaces || !categories.isEmpty else { return isNegated }
        let traits = ScalarTraits.of(scalar)
        let isListed = categories.contains(traits.category) || (traits.isWhitespace ? hasSpaces : hasNonSpaces)
        return isListed != isNegated
    }
}
