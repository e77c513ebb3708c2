import Foundation

/// One of Unicode's four normal forms, as of the version that `ScalarTraits` names.
///
/// Foundation is asked only for the parts of one scalar at a time. Given a text, it would apply a later version, and
/// it fails to compose some vowel signs of three parts, such as Kannada's U+0CCB.
struct NormalForm: Sendable {
    /// Hangul syllables are made of a lead, a vowel and an optional tail, by arithmetic.
    private enum Hangul {
        static let syllables: Range<UInt32> = 0xac00..<0xd7a4
        static let leads: Range<UInt32> = 0x1100..<0x1113
        static let vowels: Range<UInt32> = 0x1161..<0x1176
        static let tails: Range<UInt32> = 0x11a8..<0x11c3
        static let perVowel: UInt32 = 28
        static let perLead: UInt32 = 21 * 28
    }

    private static let ideographs: ClosedRange<UInt32> = 0x3400...0x9fff

    /// For a base and a mark, the scalar that they compose.
    private static let composites: PairTable = {
        let canonical = NormalForm(isCompatible: false, composes: false)
        var byParts: [[Unicode.Scalar]: Unicode.Scalar] = [:]
        // But for Hangul, Unicode 9 has no composite outside these ranges.
        for scalar in [0xc0..<0x2300, 0x3040..<0x3100, 0x11080..<0x11600].joined().compactMap(Unicode.Scalar.init) {
            let parts = canonical.parts(of: scalar)
            if parts.count > 1 && !scalar.properties.isFullCompositionExclusion { byParts[parts] = scalar }
        }
        var table = PairTable(capacity: byParts.count)
        for (parts, scalar) in byParts {
            let base = byParts[parts.dropLast()] ?? parts[0]
            table.store((Int(scalar.value), 0), for: Int(base.value), Int(parts[parts.count - 1].value))
        }
        return table
    }()

    let isCompatible: Bool
    let composes: Bool

    func apply(to text: Scalars) -> Scalars {
        guard text.contains(where: { !$0.isASCII }) else { return text }
        var scalars = decomposed(text)
        Self.orderMarks(&scalars)
        return (composes ? Self.composed(scalars) : scalars)[...]
    }

    private func decomposed(_ text: Scalars) -> [Unicode.Scalar] {
        var known: [Unicode.Scalar: [Unicode.Scalar]] = [:]
        var result: [Unicode.Scalar] = []
        result.reserveCapacity(text.count)
        for scalar in text {
            if scalar.isASCII || Self.ideographs.contains(scalar.value) {
                result.append(scalar)
            } else {
                let parts = known[scalar] ?? parts(of: scalar)
                known[scalar] = parts
                result += parts
            }
        }
        return result
    }

    private func parts(of scalar: Unicode.Scalar) -> [Unicode.Scalar] {
        if Hangul.syllables.contains(scalar.value) {
            let index = scalar.value - Hangul.syllables.lowerBound
            let lead = Hangul.leads.lowerBound + index / Hangul.perLead
            let vowel = Hangul.vowels.lowerBound + index % Hangul.perLead / Hangul.perVowel
            let tail = Hangul.tails.lowerBound - 1 + index % Hangul.perVowel
            return (Hangul.tails.contains(tail) ? [lead, vowel, tail] : [lead, vowel]).compactMap(Unicode.Scalar.init)
        }
        // No control has parts, and Foundation may take U+FEFF for a byte order mark.
        let traits = ScalarTraits.of(scalar)
        guard traits.isNormalizable && !traits.isControl else { return [scalar] }
        let text = String(scalar)
        let parts =
            isCompatible ? text.decomposedStringWithCompatibilityMapping : text.decomposedStringWithCanonicalMapping
        return parts.isEmpty ? [scalar] : Array(parts.unicodeScalars)
    }

    /// Sorts each run of marks by combining class, keeping the order of equals.
    private static func orderMarks(_ scalars: inout [Unicode.Scalar]) {
        var start = 0
        for end in 0...scalars.count where end == scalars.count || ScalarTraits.of(scalars[end]).combiningClass == 0 {
            if end - start > 1 {
                let run = scalars[start..<end].sorted {
                    ScalarTraits.of($0).combiningClass < ScalarTraits.of($1).combiningClass
                }
                scalars.replaceSubrange(start..<end, with: run)
            }
            start = end + 1
        }
    }

    private static func composed(_ scalars: [Unicode.Scalar]) -> [Unicode.Scalar] {
        var result: [Unicode.Scalar] = []
        result.reserveCapacity(scalars.count)
        var base: Int?
        var lastClass = -1  // of the last mark that stayed after the base. It blocks those of no higher class
        for scalar in scalars {
            let ownClass = Int(ScalarTraits.of(scalar).combiningClass)
            if let base, lastClass < ownClass, let composite = composite(result[base], scalar) {
                result[base] = composite
                continue
            }
            if ownClass == 0 { base = result.count }
            lastClass = ownClass == 0 ? -1 : ownClass
            result.append(scalar)
        }
        return result
    }

    private static func composite(_ base: Unicode.Scalar, _ next: Unicode.Scalar) -> Unicode.Scalar? {
        guard ScalarTraits.of(next).isMark else { return syllable(base.value, next.value) }
        return composites[Int(base.value), Int(next.value)].flatMap { Unicode.Scalar($0.0) }
    }

    private static func syllable(_ base: UInt32, _ next: UInt32) -> Unicode.Scalar? {
        if Hangul.leads.contains(base) && Hangul.vowels.contains(next) {
            let lead = (base - Hangul.leads.lowerBound) * Hangul.perLead
            let vowel = (next - Hangul.vowels.lowerBound) * Hangul.perVowel
            return Unicode.Scalar(Hangul.syllables.lowerBound + lead + vowel)
        }
        guard Hangul.syllables.contains(base), Hangul.tails.contains(next),
            (base - Hangul.syllables.lowerBound) % Hangul.perVowel == 0
        else { return nil }
        return Unicode.Scalar(base + 1 + next - Hangul.tails.lowerBound)
    }
}
