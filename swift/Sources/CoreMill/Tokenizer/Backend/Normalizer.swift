/// One step that rewrites a text before it is cut into words.
enum Normalizer: Sendable {
    case form(NormalForm)
    case precompiled(PrecompiledTable)
    case replace(TextPattern, with: Scalars)
    case prepend(Scalars)
    case strip(start: Bool, end: Bool)
    case lowercase
    case removeMarks
    /// BERT's own: drop controls and make each space plain; set ideographs apart; drop accents.
    case clean, spaceIdeographs, removeAccents

    private static let ideographs: [ClosedRange<UInt32>] = [
        0x4e00...0x9fff, 0x3400...0x4dbf, 0xf900...0xfaff, 0x20000...0x2a6df, 0x2a700...0x2b81f, 0x2b920...0x2ceaf,
        0x2f800...0x2fa1f,
    ]

    /// Returns the steps that one normalizer of the file stands for.
    static func steps(of settings: TokenizerComponent) throws -> [Normalizer] {
        switch settings.type {
        case "NFC", "NFD", "NFKC", "NFKD":
            return [.form(NormalForm(isCompatible: settings.type.contains("K"), composes: settings.type.last == "C"))]
        case "Precompiled": return [.precompiled(try PrecompiledTable(settings))]
        case "Replace": return [.replace(try settings.pattern(), with: try settings.text("content").scalars)]
        case "Prepend": return [.prepend(try settings.text("prepend").scalars)]
        case "Strip": return [.strip(start: try settings.flag("strip_left"), end: try settings.flag("strip_right"))]
        case "Lowercase": return [.lowercase]
        case "StripAccents": return [.removeMarks]
        case "BertNormalizer":
            let lowers = try settings.flag("lowercase")
            var steps: [Normalizer] = []
            if try settings.flag("clean_text") { steps.append(.clean) }
            if try settings.flag("handle_chinese_chars") { steps.append(.spaceIdeographs) }
            if try settings.flag("strip_accents", or: lowers) {
                steps += [.form(NormalForm(isCompatible: false, composes: false)), .removeAccents]
            }
            return lowers ? steps + [.lowercase] : steps
        default: throw settings.unsupported
        }
    }

    func apply(to text: Scalars) throws -> Scalars {
        switch self {
        case .form(let form): return form.apply(to: text)
        case .precompiled(let table): return table.apply(to: text)
        case .replace(let pattern, let content): return try pattern.replacingMatches(in: text, with: content)
        case .prepend(let prefix): return text.isEmpty ? text : prefix + text
        case .strip(let start, let end):
            let rest = start ? text.trimmedAtStart : text
            return end ? rest.trimmedAtEnd : rest
        case .lowercase:
            return Self.rewriting(text) { scalar, result in
                guard ScalarTraits.of(scalar).changesWhenLowercased else { return result.append(scalar) }
                result += scalar.properties.lowercaseMapping.unicodeScalars
            }
        case .removeMarks: return text.filter { !ScalarTraits.of($0).isMark }[...]
        case .removeAccents: return text.filter { !ScalarTraits.of($0).isAccent }[...]
        case .clean:
            return Self.rewriting(text) { scalar, result in
                let traits = ScalarTraits.of(scalar)
                if scalar == "\u{fffd}" || traits.isControl && !scalar.isOne(of: "\t\n\r") { return }
                result.append(traits.isWhitespace ? " " : scalar)
            }
        case .spaceIdeographs:
            return Self.rewriting(text) { scalar, result in
                let isIdeograph = !scalar.isASCII && Self.ideographs.contains { $0.contains(scalar.value) }
                if isIdeograph { result += [" ", scalar, " "] } else { result.append(scalar) }
            }
        }
    }

    private static func rewriting(_ text: Scalars, _ write: (Unicode.Scalar, inout [Unicode.Scalar]) -> Void) -> Scalars
    {
        var result: [Unicode.Scalar] = []
        result.reserveCapacity(text.count)
        for scalar in text { write(scalar, &result) }
        return result[...]
    }
}

extension [Normalizer] {
    /// Applies each step in turn.
    func apply(to text: Scalars) throws -> Scalars { try reduce(text) { try $1.apply(to: $0) } }
}
