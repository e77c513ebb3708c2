/// The tokens that give a conversation its structure. They are tokens where a template wrote them, and text elsewhere.
///
/// It works on bytes: to `String`, a mark that an accent follows is another character, but not to a tokenizer.
struct Marks {
    /// A noncharacter. With "0" it breaks up a look-alike while a template is rendered, and with "1" it is itself.
    private static let escape = Array("\u{10fffe}".utf8)
    private static let (gap, itself) = (UInt8(ascii: "0"), UInt8(ascii: "1"))

    private let byFirstByte: [UInt8: [[UInt8]]]
    private let ids: [[UInt8]: Int]

    init(_ tokens: [AddedToken]) {
        ids = Dictionary(tokens.map { (Array($0.text.utf8), $0.id) }) { $1 }
        let longestFirst = ids.keys.sorted { $0.count > $1.count }
        byFirstByte = Dictionary(grouping: longestFirst) { $0[0] }
    }

    private func mark(atStartOf bytes: ArraySlice<UInt8>) -> [UInt8]? {
        bytes.first.flatMap { byFirstByte[$0] }?.first { bytes.starts(with: $0) }
    }

    /// A user's text, with each look-alike broken up, but for those `allowed`.
    func guarded(_ text: String, allowing allowed: [String] = []) -> String {
        var (rest, result) = (Array(text.utf8)[...], [UInt8]())
        while let first = rest.first {
            let character = rest.prefix(max(1, (~first).leadingZeroBitCount))
            result += character
            if rest.starts(with: Self.escape) { result.append(Self.itself) }
            if let mark = mark(atStartOf: rest), !allowed.contains(where: { $0.utf8.elementsEqual(mark) }) {
                result += Self.escape + [Self.gap]
            }
            rest = rest.dropFirst(character.count)
        }
        return String(decoding: result, as: UTF8.self)
    }

    /// Removes the escapes from a rendered template, and returns it with the marks that the template wrote.
    func unguarded(_ rendered: String) -> (text: Scalars, marks: [PlacedToken]) {
        var rest = Array(rendered.utf8)[...]
        var text: [UInt8] = []
        var scalarCount = 0
        var written: [PlacedToken] = []
        func keep(_ bytes: some Collection<UInt8>) {
            text += bytes
            scalarCount += bytes.count(where: { !UTF8.isContinuation($0) })
        }
        while !rest.isEmpty {
            if rest.starts(with: Self.escape) {
                rest = rest.dropFirst(Self.escape.count)
                if rest.first != Self.gap { keep(Self.escape) }
                if rest.first == Self.gap || rest.first == Self.itself { rest = rest.dropFirst() }
            } else if let mark = mark(atStartOf: rest), let id = ids[mark],
                !rest.dropFirst(mark.count).starts(with: Self.escape + [Self.gap])
            {
                let start = scalarCount
                keep(mark)
                written.append(PlacedToken(id: id, range: start..<scalarCount))
                rest = rest.dropFirst(mark.count)
            } else {
                keep(rest.prefix(1))
                rest = rest.dropFirst()
            }
        }
        return (Scalars(utf8: text), written)
    }
}
