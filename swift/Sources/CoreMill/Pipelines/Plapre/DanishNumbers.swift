/// Danish number words, spelled as in Plapre's training text, even where that is not standard Danish.
enum DanishNumbers {
    private static func list(_ words: String) -> [String] {
        words.split(whereSeparator: \.isWhitespace).map(String.init)
    }

    /// The ordinals from 0 to 31, as in a date.
    static let ordinals = list(
        """
        nulte første anden tredje fjerde femte sjette syvende ottende niende tiende ellevte tolvte trettende fjortende
        femtende sekstende syttende attende nittende tyvende enogtyvende toogtyvende treogtyvende fireogtyvende
        femogtyvende seksogtyvende syvogtyvende otteogtyvende niogtyvende tredivte enogtredivte
        """)
    private static let small = list(
        "nul et to tre fire fem seks syv otte ni ti elleve tolv tretten fjorten femten seksten sytten atten nitten")
    private static let tens = list("tyve tredive fyrre halvtreds treds halvfjerds firs halvfems")
    private static let units = [
        (1_000_000_000_000, " billioner"), (1_000_000_000, " milliarder"), (1_000_000, " millioner"), (1000, "tusind"),
        (100, "hundrede"),
    ]

    /// Spells a number from 0 up to 10^15.
    static func cardinal(_ number: Int) -> String {
        if number < 20 { return small[number] }
        guard let (unit, name) = units.first(where: { $0.0 <= number }) else {
            let ones = number % 10
            return (ones == 0 ? "" : (ones == 1 ? "en" : small[ones]) + "og") + tens[number / 10 - 2]
        }
        let (count, rest) = number.quotientAndRemainder(dividingBy: unit)
        let joint =
            switch unit {
            case 100: " og "
            case 1000: count <= 100 ? "e og " : ""
            default: " "
            }
        let head = (count == 1 && unit > 1000 ? "en" : cardinal(count)) + name
        return rest == 0 ? head : head + joint + cardinal(rest)
    }
}
