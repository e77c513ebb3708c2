/// From ids to text, a token at a time. The pieces join to what the tokens add to the decoding of those before them.
struct Detokenizer {
    /// Earlier tokens that a decoder may need: for a character's bytes, or to keep a leading space.
    private static let history = 8
    private static let incomplete = Array("\u{fffd}".utf8)

    private let tokenizer: any TextTokenizer
    private let shown: [String]
    private var window: [Int] = []
    private var sent: [UInt8] = []

    /// A special token has no text, unless it is one of `shown`.
    init(_ tokenizer: any TextTokenizer, after before: [Int] = [], showing shown: [String] = []) {
        (self.tokenizer, self.shown) = (tokenizer, shown)
        let visible = before.suffix(8 * Self.history).filter(isVisible)
        var start = max(0, visible.count - Self.history)
        while start > 0 && tokenizer.kind(of: visible[start]) == .byte { start -= 1 }
        window = Array(visible[start...])
        sent = decoded
    }

    private func isVisible(_ id: Int) -> Bool {
        guard let kind = tokenizer.kind(of: id) else { return false }
        return kind != .special || !shown.isEmpty && shown.contains(tokenizer.decode([id]))
    }

    private var decoded: [UInt8] { window.isEmpty ? [] : Array(tokenizer.decode(window).utf8) }

    private func unsent(_ text: [UInt8]) -> String {
        var common = zip(sent, text).prefix { $0 == $1 }.count
        while common > 0 && common < text.count && text[common] & 0xc0 == 0x80 { common -= 1 }
        return String(decoding: text[common...], as: UTF8.self)
    }

    /// The text that no later token can change.
    mutating func add(_ id: Int) -> String {
        guard isVisible(id) else { return "" }
        window.append(id)
        // A run of byte tokens is decoded as one, and one bad byte spoils it all.
        guard tokenizer.kind(of: id) != .byte else { return "" }
        let text = decoded
        let heldBack = text.suffix(3).elementsEqual(Self.incomplete) ? 3 : 0
        let piece = unsent(text.dropLast(heldBack))
        guard !piece.isEmpty else { return "" }
        sent = text.dropLast(heldBack)
        if window.count > 2 * Self.history {
            window.removeFirst(window.count - Self.history)
            sent = decoded.dropLast(heldBack)
        }
        return piece
    }

    /// What was held back.
    mutating func finish() -> String {
        let text = decoded
        defer { sent = text }
        return unsent(text)
    }
}
