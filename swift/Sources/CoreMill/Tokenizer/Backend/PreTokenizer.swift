/// A part of a text on its way to the model.
struct TextPiece {
    var scalars: Scalars
    /// The index in `scalars` below which they stem from the whole text's first scalar.
    var openingEnd = 0

    var opensText: Bool { scalars.startIndex < openingEnd }

    subscript(range: Range<Int>) -> TextPiece { TextPiece(scalars: scalars[range], openingEnd: openingEnd) }

    /// Returns a piece in this one's place, with other scalars.
    func rewritten(as other: Scalars) -> TextPiece {
        TextPiece(scalars: other, openingEnd: opensText ? other.startIndex + 1 : 0)
    }
}

/// SentencePiece's sign for a space, and where one is put before a text.
struct Metaspace: Sendable {
    enum Scheme: String {
        case always, first, never
    }

    let sign: Unicode.Scalar
    let scheme: Scheme

    init(_ settings: TokenizerComponent) throws {
        sign = try settings.scalar("replacement")
        let addsSpace = try settings.flag("add_prefix_space", or: true)  // of older files
        scheme = addsSpace ? try settings.choice("prepend_scheme", or: Scheme.always) : .never
    }
}

/// One step that cuts a normalized text into words, or respells them.
enum PreTokenizer: Sendable {
    /// What becomes of a delimiter.
    enum Behavior: String {
        case removed = "Removed"
        case isolated = "Isolated"
        case contiguous = "Contiguous"
        case mergedWithPrevious = "MergedWithPrevious"
        case mergedWithNext = "MergedWithNext"
    }

    /// Cuts at the matches of a pattern, or if it is inverted, at what lies between them.
    case split(TextPattern, Behavior, inverted: Bool)
    case splitAtEach(@Sendable (Unicode.Scalar) -> Bool, Behavior)
    case markSpaces(Metaspace)
    case prependSpace
    case spellBytes

    /// How GPT-2 cuts a text into words.
    private static let byteLevelWords = #"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"#

    /// Returns the steps that one pre-tokenizer of the file stands for.
    static func steps(of settings: TokenizerComponent) throws -> [PreTokenizer] {
        let atSpaces = splitAtEach({ ScalarTraits.of($0).isWhitespace }, .removed)
        let isPunctuation: @Sendable (Unicode.Scalar) -> Bool = { ScalarTraits.of($0).isPunctuation }
        switch settings.type {
        case "Split":
            return [try .split(settings.pattern(), settings.choice("behavior"), inverted: settings.flag("invert"))]
        case "ByteLevel":
            var steps: [PreTokenizer] = try settings.flag("add_prefix_space") ? [.prependSpace] : []
            if try settings.flag("use_regex", or: true) {
                steps.append(.split(try TextPattern(expression: byteLevelWords), .isolated, inverted: false))
            }
            return steps + [.spellBytes]
        case "Metaspace":
            let metaspace = try Metaspace(settings)
            guard try settings.flag("split", or: true) else { return [.markSpaces(metaspace)] }
            return [.markSpaces(metaspace), .splitAtEach({ $0 == metaspace.sign }, .mergedWithNext)]
        case "Digits":
            let behavior: Behavior = try settings.flag("individual_digits") ? .isolated : .contiguous
            return [.splitAtEach({ ScalarTraits.of($0).isNumber }, behavior)]
        case "Punctuation": return [.splitAtEach(isPunctuation, try settings.choice("behavior", or: Behavior.isolated))]
        case "BertPreTokenizer": return [atSpaces, .splitAtEach(isPunctuation, .isolated)]
        case "WhitespaceSplit": return [atSpaces]
        case "Whitespace": return [atSpaces, .splitAtEach({ ScalarTraits.of($0).isWordPart }, .contiguous)]
        default: throw settings.unsupported
        }
    }

    /// Calls `emit` with each word of a piece, in order. Neither the piece nor any word is empty.
    func apply(to piece: TextPiece, emit: (TextPiece) throws -> Void) throws {
        let text = piece.scalars
        switch self {
        case .split(let pattern, let behavior, let inverted):
            var cutter = Cutter(behavior, inverted: inverted, start: text.startIndex)
            try pattern.matches(in: text) { match in try cutter.pass(match) { try emit(piece[$0]) } }
            try cutter.finish(at: text.endIndex) { try emit(piece[$0]) }
        case .splitAtEach(let isDelimiter, let behavior):
            var cutter = Cutter(behavior, inverted: false, start: text.startIndex)
            for index in text.indices where isDelimiter(text[index]) {
                try cutter.pass(index..<index + 1) { try emit(piece[$0]) }
            }
            try cutter.finish(at: text.endIndex) { try emit(piece[$0]) }
        case .markSpaces(let metaspace):
            var marked = text.map { $0 == " " ? metaspace.sign : $0 }
            let wantsSign = metaspace.scheme == .always || metaspace.scheme == .first && piece.opensText
            if wantsSign && marked.first != metaspace.sign { marked.insert(metaspace.sign, at: 0) }
            try emit(piece.rewritten(as: marked[...]))
        case .prependSpace: try emit(text.first == " " ? piece : piece.rewritten(as: [" "] + text))
        case .spellBytes: try emit(piece.rewritten(as: ByteSpelling.spelled(text)))
        }
    }
}

/// Turns a text's matches, and the gaps between them, into the ranges of its words.
private struct Cutter {
    private let behavior: PreTokenizer.Behavior
    private let inverted: Bool
    /// The word so far, which what follows may join.
    private var word: Range<Int>
    private var endsInDelimiter = false

    init(_ behavior: PreTokenizer.Behavior, inverted: Bool, start: Int) {
        self.behavior = behavior
        self.inverted = inverted
        word = start..<start
    }

    mutating func pass(_ match: Range<Int>, emit: (Range<Int>) throws -> Void) rethrows {
        if word.upperBound < match.lowerBound { try advance(to: match.lowerBound, isDelimiter: inverted, emit) }
        try advance(to: match.upperBound, isDelimiter: !inverted, emit)
    }

    mutating func finish(at end: Int, emit: (Range<Int>) throws -> Void) rethrows {
        if word.upperBound < end { try advance(to: end, isDelimiter: inverted, emit) }
        if !word.isEmpty { try emit(word) }
    }

    private mutating func advance(to end: Int, isDelimiter: Bool, _ emit: (Range<Int>) throws -> Void) rethrows {
        let joins =
            switch behavior {
            case .removed, .isolated: false
            case .contiguous: isDelimiter == endsInDelimiter
            case .mergedWithPrevious: isDelimiter && !endsInDelimiter
            case .mergedWithNext: endsInDelimiter && !isDelimiter
            }
        if !joins && !word.isEmpty { try emit(word) }
        let start = joins ? word.lowerBound : word.upperBound
        word = (behavior == .removed && isDelimiter ? end : start)..<end
        endsInDelimiter = isDelimiter
    }
}
