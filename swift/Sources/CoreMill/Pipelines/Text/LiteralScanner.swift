/// The text is not a whole tool call.
struct NotACall: Error {}

/// Parses the values in a tool call, in JSON's, Python's or Gemma's notation. Nothing is evaluated.
struct LiteralScanner {
    static let gemmaQuote = "<|\"|>"
    private static let maxDepth = 64
    private static let jsonEscapes = Dictionary(
        uniqueKeysWithValues: zip("\"'\\/bfnrt".unicodeScalars, "\"'\\/\u{8}\u{c}\n\r\t".utf16))
    private static let pythonEscapes = Dictionary(
        uniqueKeysWithValues: zip("\"'\\abfnrtv".unicodeScalars, "\"'\\\u{7}\u{8}\u{c}\n\r\t\u{b}".utf16))

    var rest: Scalars
    /// Whether a string between double quotes has Python's escapes.
    var isPython = false

    /// Parses a text that is one value.
    static func parse(_ text: String) throws -> Literal {
        var scanner = LiteralScanner(rest: text.scalars)
        let value = try scanner.value()
        guard scanner.isAtEnd else { throw NotACall() }
        return value
    }

    private var next: Scalars { rest.drop { $0 == " " || (9...13).contains($0.value) } }

    var isAtEnd: Bool { next.isEmpty }

    /// Returns whether `sign` comes next, after any white space.
    func sees(_ sign: String) -> Bool { next.hasPrefix(sign) }

    /// Skips white space, and consumes `sign` if it comes next.
    @discardableResult
    mutating func skip(_ sign: String) -> Bool {
        rest = next
        defer { rest = rest.dropping(sign) }
        return rest.hasPrefix(sign)
    }

    /// Skips white space, and consumes `sign`, which must come next.
    mutating func expect(_ sign: String) throws {
        guard skip(sign) else { throw NotACall() }
    }

    /// Skips white space, and consumes the code points that pass `test`. Returns nil if there are none.
    mutating func take(while test: (Unicode.Scalar) -> Bool) -> String? {
        let taken = next.prefix(while: test)
        rest = rest[taken.endIndex...]
        return taken.isEmpty ? nil : taken.string
    }

    /// Consumes a word, which ends at white space or at one of `signs`.
    mutating func word(endingAt signs: String) throws -> String {
        guard let word = take(while: { !$0.properties.isWhitespace && !$0.isOne(of: signs) }) else { throw NotACall() }
        return word
    }

    /// Reads items with commas between them, through `closing`.
    mutating func items<Item>(until closing: String, _ read: (inout LiteralScanner) throws -> Item) throws -> [Item] {
        var items: [Item] = []
        while !skip(closing) {
            items.append(try read(&self))
            guard skip(",") || sees(closing) else { throw NotACall() }
        }
        return items
    }

    /// Reads a string, a bare word, or a list or object of those. Python's tuples and sets become lists.
    mutating func value(depth: Int = 0) throws -> Literal {
        guard depth <= Self.maxDepth else { throw NotACall() }
        if let string = try string() { return .string(string) }
        for (opening, closing) in [("[", "]"), ("(", ")")] where skip(opening) {
            return .list(try items(until: closing) { try $0.value(depth: depth + 1) })
        }
        guard skip("{") else { return .word(try word(endingAt: ",:=()[]{}\"'<")) }
        let members = try items(until: "}") { try $0.member(depth: depth + 1) }
        let keyed = members.compactMap { key, value in key.map { Literal.Member(key: $0, value: value) } }
        if keyed.count == members.count { return try Literal(members: keyed) }
        guard keyed.isEmpty else { throw NotACall() }
        return .list(members.map(\.value))
    }

    /// Reads a key and its value. A member of a Python set has no key.
    private mutating func member(depth: Int) throws -> (key: String?, value: Literal) {
        if let string = try string() { return skip(":") ? (string, try value(depth: depth)) : (nil, .string(string)) }
        var ahead = self
        guard let key = ahead.take(while: { !$0.isOne(of: ",:()[]{}\"'<") }), ahead.skip(":") else {
            return (nil, try value(depth: depth))
        }
        self = ahead
        return (key.trimmed, try value(depth: depth))
    }

    private mutating func string() throws -> String? {
        if skip(Self.gemmaQuote) {
            guard let end = rest.firstMark(of: [Self.gemmaQuote])?.index else { throw NotACall() }
            defer { rest = rest[end...].dropping(Self.gemmaQuote) }
            return rest[..<end].string
        }
        let prefix = rest.first.flatMap { $0.isOne(of: "rfu") ? $0 : nil }
        let quoted = rest.dropFirst(prefix == nil ? 0 : 1)
        guard let quote = ["'''", "\"\"\"", "'", "\""].first(where: quoted.hasPrefix) else { return nil }
        guard let body = Self.body(of: quoted.dropping(quote), closedBy: quote), prefix != "f" || !body.contains("{")
        else { throw NotACall() }
        rest = rest[body.endIndex...].dropping(quote)
        return prefix == "r" ? body.string : try Self.unescape(body, isPython: isPython || quote != "\"")
    }

    /// Returns the text before the first `quote` that is not escaped, and whose sequel passes `isEnd`.
    static func body(of text: Scalars, closedBy quote: String, isEnd: (Scalars) -> Bool = { _ in true }) -> Scalars? {
        var index = text.startIndex
        while index < text.endIndex {
            if text[index...].hasPrefix(quote), isEnd(text[index...].dropping(quote)) { return text[..<index] }
            index += text[index] == "\\" ? 2 : 1
        }
        return nil
    }

    /// Resolves the backslash escapes of a string literal. An unknown one stays as it is, as in Python.
    static func unescape(_ text: Scalars, isPython: Bool) throws -> String {
        let hexLengths: [Unicode.Scalar: Int] = isPython ? ["x": 2, "u": 4, "U": 8] : ["u": 4]
        var rest = text
        var units: [UInt16] = []  // going through UTF-16 joins surrogate pairs
        while let scalar = rest.popFirst() {
            guard scalar == "\\", let letter = rest.popFirst() else {
                units += scalar.utf16
                continue
            }
            let digits = rest.prefix(hexLengths[letter] ?? 0)
            if digits.count == hexLengths[letter], digits.allSatisfy(\.properties.isASCIIHexDigit),
                let code = UInt32(digits.string, radix: 16)
            {
                guard code <= 0x10ffff else { throw NotACall() }
                units += Unicode.Scalar(code).map { Array($0.utf16) } ?? [UInt16(code)]
                rest = rest[digits.endIndex...]
            } else if let escaped = (isPython ? pythonEscapes : jsonEscapes)[letter] {
                units.append(escaped)
            } else {
                units += Array(scalar.utf16) + letter.utf16
            }
        }
        guard let string = String(validating: units, as: UTF16.self) else { throw NotACall() }
        return string
    }
}
