/// What Hugging Face's `tokenizers` knows of a Unicode scalar.
///
/// Its parts carry tables of different Unicode versions, and each takes a later scalar for unassigned: 8 for BERT's
/// classes, 9 for the normal forms, and 16 for patterns. A model was trained on those answers, so they are ours too.
struct ScalarTraits: Sendable {
    /// A set of general categories, with a bit for each.
    struct Categories: OptionSet, Sendable {
        let rawValue: UInt32

        static let letter = named("L")
        static let mark = named("M")
        static let number = named("N")
        static let punctuation = named("P")
        static let digit = named("Nd")
        fileprivate static let nonspacingMark = named("Mn")
        fileprivate static let hidden = named("Cc").union(named("Cf")).union(named("Co"))
        fileprivate static let wordParts = mark.union(digit).union(named("Pc"))

        /// Returns the categories of a name such as "Lu" or "L". The set is empty if there is no such name.
        static func named(_ name: String) -> Categories {
            let places = all.indices.filter { !name.isEmpty && all[$0].name.hasPrefix(name) }
            return Categories(rawValue: places.reduce(0) { $0 | 1 << UInt32($1) })
        }

        fileprivate static let bits = Dictionary(uniqueKeysWithValues: all.map { ($0.category, named($0.name)) })
        private static let all: [(name: String, category: Unicode.GeneralCategory)] = [
            ("Lu", .uppercaseLetter), ("Ll", .lowercaseLetter), ("Lt", .titlecaseLetter), ("Lm", .modifierLetter),
            ("Lo", .otherLetter), ("Mn", .nonspacingMark), ("Mc", .spacingMark), ("Me", .enclosingMark),
            ("Nd", .decimalNumber), ("Nl", .letterNumber), ("No", .otherNumber), ("Pc", .connectorPunctuation),
            ("Pd", .dashPunctuation), ("Ps", .openPunctuation), ("Pe", .closePunctuation), ("Pi", .initialPunctuation),
            ("Pf", .finalPunctuation), ("Po", .otherPunctuation), ("Sm", .mathSymbol), ("Sc", .currencySymbol),
            ("Sk", .modifierSymbol), ("So", .otherSymbol), ("Zs", .spaceSeparator), ("Zl", .lineSeparator),
            ("Zp", .paragraphSeparator), ("Cc", .control), ("Cf", .format), ("Cs", .surrogate), ("Co", .privateUse),
            ("Cn", .unassigned),
        ]
    }

    /// The scalars whose category has changed: what it was in Unicode 8, 9 and 16.
    private static let changed: [UInt32: [Unicode.GeneralCategory]] = [
        0x0295: [.lowercaseLetter, .lowercaseLetter, .lowercaseLetter],
        0x166d: [.otherPunctuation, .otherPunctuation, .otherSymbol],
        0x1734: [.nonspacingMark, .nonspacingMark, .spacingMark],
        0x1885: [.otherLetter, .nonspacingMark, .nonspacingMark],
        0x1886: [.otherLetter, .nonspacingMark, .nonspacingMark],
        0x1cf2: [.spacingMark, .spacingMark, .otherLetter],
        0x1cf3: [.spacingMark, .spacingMark, .otherLetter],
        0xa9bd: [.spacingMark, .spacingMark, .nonspacingMark],
        0x111c9: [.otherPunctuation, .otherPunctuation, .nonspacingMark],
        0x1171e: [.nonspacingMark, .nonspacingMark, .spacingMark],
    ]

    /// Those of the first plane are kept, as the standard library searches its tables at each question.
    private static let firstPlane = (0..<UInt32(0x10000)).map { ScalarTraits(Unicode.Scalar($0) ?? "\u{fffd}") }

    static func of(_ scalar: Unicode.Scalar) -> ScalarTraits {
        scalar.value < 0x10000 ? firstPlane[Int(scalar.value)] : ScalarTraits(scalar)
    }

    /// Its general category, as patterns see it.
    let category: Categories
    let isWhitespace: Bool
    let isNumber: Bool
    /// Whether it is a letter, a mark, a digit or a connector.
    let isWordPart: Bool
    let changesWhenLowercased: Bool
    /// What BERT's steps take it for.
    let isPunctuation: Bool
    let isControl: Bool
    let isAccent: Bool
    /// What the normal forms take it for.
    let isNormalizable: Bool
    let isMark: Bool
    let combiningClass: UInt8

    private init(_ scalar: Unicode.Scalar) {
        let properties = scalar.properties
        let age = properties.age?.major ?? .max
        let present = properties.generalCategory
        let history = Self.changed[scalar.value]
        func categoryIn(_ version: Int, column: Int) -> Categories {
            Categories.bits[age <= version ? history?[column] ?? present : .unassigned] ?? []
        }
        let oldest = categoryIn(8, column: 0)
        category = categoryIn(16, column: 2)
        isWhitespace = properties.isWhitespace
        isNumber = [.decimalNumber, .letterNumber, .otherNumber].contains(present)
        isWordPart =
            age <= 16 && properties.isAlphabetic || properties.isJoinControl || category.isSubset(of: .wordParts)
        changesWhenLowercased = properties.changesWhenLowercased
        let isASCIISign = (0x21...0x7e).contains(scalar.value) && category.isDisjoint(with: [.letter, .number])
        isPunctuation = isASCIISign || oldest.isSubset(of: .punctuation)
        isControl = oldest.isSubset(of: .hidden)
        isAccent = oldest == .nonspacingMark
        isNormalizable = age <= 9
        isMark = categoryIn(9, column: 1).isSubset(of: .mark)
        combiningClass = isNormalizable ? properties.canonicalCombiningClass.rawValue : 0
    }
}
