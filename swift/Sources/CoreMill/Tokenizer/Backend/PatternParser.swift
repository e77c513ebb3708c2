/// Reads the regular expressions that tokenizers cut words with. Python's `swift_support.py` states the same syntax.
///
/// It has alternatives, classes, general categories, `\s`, `\d`, line anchors and look-ahead. One scalar may be
/// repeated, and a group may be optional. Case may be ignored in a group of plain ASCII words.
struct PatternParser {
    typealias Choices = [[Term]]

    enum Term {
        case run(ScalarClass, least: Int, most: Int, isPossessive: Bool)
        case group(Choices, isOptional: Bool)
        case lookAhead(Choices, isNegated: Bool)
        case lineStart, lineEnd
    }

    /// These bound the depth of recursion, here and in matching.
    private static let longest = 600
    private static let mostGroups = 32
    private static let controls: [Unicode.Scalar: Unicode.Scalar] = [
        "n": "\n", "r": "\r", "t": "\t", "f": "\u{c}", "v": "\u{b}",
    ]
    /// The letters outside ASCII that fold to one in it, and the pairs that one scalar, such as "ß", folds to.
    private static let otherCases: [Unicode.Scalar: Unicode.Scalar] = ["s": "\u{17f}", "k": "\u{212a}"]
    private static let ligatures = ["ss", "st", "ff", "fi", "fl"]

    private var rest: Scalars
    private var groups = 0
    private var ignoresCase = false

    /// Returns the alternatives of an expression, or nil if it is not valid or has other syntax.
    static func parse(_ source: String) -> Choices? {
        var parser = PatternParser(rest: source.scalars)
        guard parser.rest.count <= longest, let choices = parser.choices(), parser.rest.isEmpty else { return nil }
        return choices
    }

    private mutating func take(_ text: String) -> Bool {
        guard rest.hasPrefix(text) else { return false }
        rest = rest.dropping(text)
        return true
    }

    private mutating func take(while isWanted: (Unicode.Scalar) -> Bool) -> String {
        let found = rest.prefix(while: isWanted)
        rest = rest.dropFirst(found.count)
        return found.string
    }

    private mutating func choices() -> Choices? {
        var choices: Choices = [[]]
        while let next = rest.first, next != ")" {
            if take("|") {
                choices.append([])
            } else {
                guard let term = term() else { return nil }
                choices[choices.count - 1].append(term)
            }
        }
        return choices
    }

    private mutating func term() -> Term? {
        if take("^") { return .lineStart }
        if take("$") { return .lineEnd }
        if take("(") { return group() }
        guard var members = atom() else { return nil }
        if ignoresCase { members = Self.inEitherCase(members) }
        if take("?") { return .run(members, least: 0, most: 1, isPossessive: take("+")) }
        if take("*") { return .run(members, least: 0, most: .max, isPossessive: take("+")) }
        if take("+") { return .run(members, least: 1, most: .max, isPossessive: take("+")) }
        guard take("{") else { return .run(members, least: 1, most: 1, isPossessive: false) }
        guard let least = count() else { return nil }
        let most = take(",") ? (rest.first == "}" ? Int.max : count()) : least
        guard let most, least <= most, take("}") else { return nil }
        return .run(members, least: least, most: most, isPossessive: false)
    }

    private mutating func count() -> Int? {
        let digits = take { ("0"..."9").contains($0) }
        return digits.utf8.count <= 4 ? Int(digits) : nil
    }

    private mutating func group() -> Term? {
        groups += 1
        guard groups <= Self.mostGroups else { return nil }
        let kind = ["?:", "?i:", "?=", "?!"].first { take($0) }
        if kind == "?i:" {
            let words = rest.prefix { $0 != ")" }
            let isPlain = words.allSatisfy { ("a"..."z").contains($0) || $0.isOne(of: "'|[]") }
            guard isPlain, words.firstMark(of: Self.ligatures) == nil else { return nil }
            ignoresCase = true
        }
        guard let inside = choices(), take(")") else { return nil }
        ignoresCase = false
        if kind == "?=" || kind == "?!" { return .lookAhead(inside, isNegated: kind == "?!") }
        return .group(inside, isOptional: take("?"))
    }

    private static func inEitherCase(_ members: ScalarClass) -> ScalarClass {
        let letters = (UInt8(ascii: "a")...UInt8(ascii: "z")).filter { members.contains(Unicode.Scalar($0)) }
        var result = members
        result.add(ScalarClass(letters.map { Unicode.Scalar($0 - 0x20) }))
        result.add(ScalarClass(letters.compactMap { otherCases[Unicode.Scalar($0)] }))
        return result
    }

    private mutating func atom() -> ScalarClass? {
        if take("[") { return bracketed() }
        if take(".") {
            var members = ScalarClass(["\n"])
            members.isNegated = true
            return members
        }
        if let named = namedClass() { return named }
        guard rest.first?.isOne(of: "?*+{}]") == false else { return nil }
        return literal().map { ScalarClass([$0]) }
    }

    private mutating func bracketed() -> ScalarClass? {
        var members = ScalarClass()
        members.isNegated = take("^")
        repeat {
            guard !rest.hasPrefix("&&") else { return nil }
            if let named = namedClass() {
                guard !isAtRange else { return nil }
                members.add(named)
                continue
            }
            guard let first = literal() else { return nil }
            guard let last = isAtRange && take("-") ? literal() : first, first <= last else { return nil }
            members.ranges.append(first.value...last.value)
        } while !take("]")
        return members
    }

    private var isAtRange: Bool { rest.hasPrefix("-") && !rest.hasPrefix("-]") }

    /// Reads a class such as `\s` or `\p{Lu}`, if one that we know comes next.
    private mutating func namedClass() -> ScalarClass? {
        var members = ScalarClass()
        if rest.hasPrefix(#"\p{"#) || rest.hasPrefix(#"\P{"#) {
            let name = rest.dropFirst(3).prefix { $0 != "}" }
            let named = ScalarTraits.Categories.named(name.string)
            guard !named.isEmpty, name.endIndex < rest.endIndex else { return nil }
            members.categories = rest.hasPrefix(#"\p"#) ? named : .init(rawValue: ~named.rawValue)
            rest = rest.dropFirst(name.count + 4)
        } else if take(#"\d"#) {
            members.categories = .digit
        } else if take(#"\D"#) {
            members.categories = .init(rawValue: ~ScalarTraits.Categories.digit.rawValue)
        } else if take(#"\s"#) {
            members.hasSpaces = true
        } else if take(#"\S"#) {
            members.hasNonSpaces = true
        } else {
            return nil
        }
        return members
    }

    /// Reads one scalar, which may be escaped. A bracket must be.
    private mutating func literal() -> Unicode.Scalar? {
        guard let first = rest.popFirst(), !first.isOne(of: "[]") else { return nil }
        guard first == "\\" else { return first }
        guard let escaped = rest.popFirst() else { return nil }
        if escaped == "u" {
            let digits = rest.prefix(4)
            rest = rest.dropFirst(4)
            guard digits.count(where: \.properties.isASCIIHexDigit) == 4 else { return nil }
            return UInt32(digits.string, radix: 16).flatMap(Unicode.Scalar.init)
        }
        let isSign = escaped.isASCII && !escaped.properties.isAlphabetic && !("0"..."9").contains(escaped)
        return isSign ? escaped : Self.controls[escaped]
    }
}
