import Foundation

/// Prepares Danish text as Plapre saw it in training: short sentences, with numbers spelled out.
struct DanishText {
    private static let maxCharacters = 1_000_000
    /// In characters: about 15 s, where the model's 500 tokens hold 20.
    private static let longestUtterance = 200
    /// Its groups are a minus sign, a time, a number with thousands separators, a date or version, and an ordinal.
    private static let number = [
        #"(?i)((?<![^\s(])[\-−](?=\d))"#,
        #"(\d\d?:\d\d(?::\d\d)?(?!\d)|(?:(?<=kl\. )|(?<=kl\.)|(?<=kl )|(?<=klokken ))\d\d?\.\d\d(?!\d))"#,
        #"([1-9]\d{0,2}(?:[.\u00a0\u202f]\d{3})+(?!\.?\d)(?:,\d+)?)"#,
        #"(\d+(?:\.\d+){2,})"#,
        #"([12]?\d|3[01])\.(?= (?-i:[a-zæøå]))"#,
        #"\d+(?:[.,]\d+)?"#,
    ].joined(separator: "|")
    /// A full stop ends a sentence only before a capital, as "kr." and "kl." end none; nor do titles.
    private static let sentenceBreak =
        #"\s*\n\s*\n\s*|(?<=[!?…])\s+|(?<=\w\w\.)(?<!\b[HhFfDd]r\.)(?<!\b[Ff]ru\.)(?<!\.eks\.)\s+(?![a-zæøå\d])"#

    private let decimalWord: String

    init(_ prompt: PlapreRecipe.Prompt) throws {
        guard prompt.language == "da" else {
            throw CoreMillError.unsupported(
                "This CoreMill spells numbers only in Danish, and not in \(prompt.language).")
        }
        decimalWord = prompt.decimalWord
    }

    /// Returns the texts to say. Each is spoken from an empty KV cache.
    func utterances(of text: String, splitting: Bool) throws -> [String] {
        guard text.unicodeScalars.count <= Self.maxCharacters else {
            throw CoreMillError.invalidInput("The text is over the limit of 1,000,000 characters. Say it in parts.")
        }
        let spaced = text.precomposedStringWithCanonicalMapping
            .replacingMatches(of: #"[^\S\n\u00a0\u202f]+"#) { _ in " " }
            .replacingMatches(of: #"\s{3,}"#) { $0[0].utf8.count { $0 == 10 } > 1 ? "\n\n" : " " }
        let sentences = splitting ? spaced.pieces(around: Self.sentenceBreak).map(\.before) : [spaced]
        let pieces = sentences.flatMap { sentence in
            // The model never saw two hyphens, so they become a pause.
            let spelled = sentence.replacingMatches(of: " ?-{2,} ?") { _ in ", " }
                .replacingMatches(of: Self.number, with: spell)
                .replacingMatches(of: #"\s+"#) { _ in " " }.trimmed
            return splitting
                ? shortPieces(of: spelled.replacingMatches(of: #"^(?:-\s+|[–—,]\s*)"#) { _ in "" }) : [spelled]
        }.filter { $0.contains { !", ".contains($0) } }
        guard !pieces.isEmpty else { throw CoreMillError.invalidInput("The text is empty. Give something to say.") }
        return pieces.map(withFinalStop)
    }

    /// Ends a text as a sentence, after which the model stops far more reliably than after a comma.
    private func withFinalStop(_ text: String) -> String {
        let kept = text.scalars.last == "," ? text.scalars.dropLast() : text.scalars
        return kept.last?.isOne(of: ".?!:…") == true ? kept.string : kept.string + "."
    }

    /// Cuts a long sentence after a comma or the like, or else between words.
    private func shortPieces(of sentence: String) -> [String] {
        var rest = sentence.scalars
        var pieces: [String] = []
        while rest.count > Self.longestUtterance {
            let window = Array(rest.prefix(Self.longestUtterance))
            let spaces = window.indices.dropFirst().filter { window[$0] == " " }
            let pause = spaces.last { $0 > Self.longestUtterance / 4 && window[$0 - 1].isOne(of: ",;:.") }
            let length = pause ?? spaces.last ?? window.count
            pieces.append(rest.prefix(length).string.trimmed)
            rest = rest.dropFirst(length)
        }
        return pieces + [rest.string.trimmed]
    }

    /// Spells a match of `number`, given with its groups.
    private func spell(_ match: [String]) -> String {
        let ascii = match[0].unicodeScalars.map { Character($0).wholeNumberValue.map(String.init) ?? String($0) }
            .joined()
        if !match[1].isEmpty { return "minus " }
        if !match[5].isEmpty { return DanishNumbers.ordinals[Int(ascii.dropLast()) ?? 0] }
        if !match[2].isEmpty || !match[4].isEmpty {
            return ascii.split { ".:".contains($0) }.map { words(for: String($0)) }.joined(separator: " ")
        }
        return words(for: match[3].isEmpty ? ascii : ascii.filter { $0.isNumber || $0 == "," })
    }

    /// Spells a whole or decimal number. A very long one, or one such as 007, is read digit by digit.
    private func words(for number: String) -> String {
        func digitByDigit(_ digits: some StringProtocol) -> [String] {
            digits.map { $0.wholeNumberValue.map(DanishNumbers.cardinal) ?? decimalWord }
        }
        let parts = number.split { !$0.isNumber }
        guard number.count <= 15, parts.count > 1 || number.count == 1 || number.first != "0",
            let whole = parts.first.flatMap({ Int($0) })
        else { return digitByDigit(number).joined(separator: " ") }
        var fraction = parts.dropFirst().first ?? ""
        while fraction.last == "0" { fraction.removeLast() }
        let decimals = fraction.isEmpty ? [] : [decimalWord] + digitByDigit(fraction)
        return ([DanishNumbers.cardinal(whole)] + decimals).joined(separator: " ")
    }
}
