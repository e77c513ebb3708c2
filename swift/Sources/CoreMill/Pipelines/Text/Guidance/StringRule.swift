/// A JSON string with its quotes. It is valid UTF-8, and an escaped surrogate always has its partner.
struct StringRule {
    /// What the next byte must be.
    enum Phase: UInt8 {
        case opening, body, closed, escape
        /// So many more bytes of a character.
        case tail1, tail2, tail3
        /// The second byte after a first that limits it.
        case afterE0, afterED, afterF0, afterF4
        /// So many more digits of a `\u` escape.
        case hex1, hex2, hex3, hex4
        /// The parts of a surrogate pair, from its second digit to the second digit of its partner.
        case afterD, high2, high1, pairSlash, pairU, pairD, pairLow
    }

    struct State {
        var phase = Phase.opening
        /// The characters that have been started.
        var length = 0
        /// FNV-1a of the bytes between the quotes.
        var hash: UInt64 = 0xcbf2_9ce4_8422_2325

        fileprivate mutating func mix(_ byte: UInt8) { hash = (hash ^ UInt64(byte)) &* 0x100_0000_01b3 }
    }

    /// The bounds of its length, in Unicode scalars.
    var least = 0, most = Int.max
    /// The hashes of the texts that it may not be.
    private var excluded: Set<UInt64> = []

    init(least: Int, most: Int) { (self.least, self.most) = (least, most) }

    /// Makes the rule for the key of a property that is none of those listed.
    init(otherThan keys: [String]) {
        for key in keys {
            var state = State()
            for byte in JSONValue.string(key).description.utf8.dropFirst().dropLast() { state.mix(byte) }
            excluded.insert(state.hash)
        }
    }

    /// Takes a byte, and returns whether the string may have it.
    func advance(_ state: inout State, by byte: UInt8) -> Bool {
        guard let next = phase(after: byte, in: state) else { return false }
        if state.phase == .body && next != .closed { state.length += 1 }
        if state.phase != .opening { state.mix(byte) }
        state.phase = next
        return true
    }

    private func phase(after byte: UInt8, in state: State) -> Phase? {
        func expect(_ range: ClosedRange<UInt8>, _ next: Phase) -> Phase? { range.contains(byte) ? next : nil }
        func expect(_ sign: Unicode.Scalar, _ next: Phase) -> Phase? { byte == UInt8(ascii: sign) ? next : nil }
        func digit(_ range: ClosedRange<UInt8>, _ next: Phase) -> Phase? {
            switch byte {
            case 0x30...0x39: range.contains(byte - 0x30) ? next : nil
            case 0x41...0x46, 0x61...0x66: range.contains(byte & 0xf + 9) ? next : nil
            default: nil
            }
        }

        switch state.phase {
        case .opening: return expect("\"", .body)
        case .closed: return nil
        case .body where byte == UInt8(ascii: "\""):
            return state.length >= least && !excluded.contains(state.hash) ? .closed : nil
        case .body: return state.length < most ? Self.phase(afterFirst: byte) : nil
        case .escape:
            if #""\bfnrt"#.utf8.contains(byte) { return .body }
            // With these two, an excluded key could be spelled another way.
            return excluded.isEmpty ? expect("/", .body) ?? expect("u", .hex4) : nil
        case .tail1: return expect(0x80...0xbf, .body)
        case .tail2: return expect(0x80...0xbf, .tail1)
        case .tail3: return expect(0x80...0xbf, .tail2)
        case .afterE0: return expect(0xa0...0xbf, .tail1)
        case .afterED: return expect(0x80...0x9f, .tail1)
        case .afterF0: return expect(0x90...0xbf, .tail2)
        case .afterF4: return expect(0x80...0x8f, .tail2)
        case .hex1: return digit(0...15, .body)
        case .hex2: return digit(0...15, .hex1)
        case .hex3: return digit(0...15, .hex2)
        case .hex4: return digit(13...13, .afterD) ?? digit(0...15, .hex3)
        case .afterD: return digit(0...7, .hex2) ?? digit(8...11, .high2)
        case .high2: return digit(0...15, .high1)
        case .high1: return digit(0...15, .pairSlash)
        case .pairSlash: return expect("\\", .pairU)
        case .pairU: return expect("u", .pairD)
        case .pairD: return digit(13...13, .pairLow)
        case .pairLow: return digit(12...15, .hex2)
        }
    }

    private static func phase(afterFirst byte: UInt8) -> Phase? {
        switch byte {
        case UInt8(ascii: "\\"): .escape
        case 0x20...0x7f: .body
        case 0xc2...0xdf: .tail1
        case 0xe0: .afterE0
        case 0xed: .afterED
        case 0xe1...0xef: .tail2
        case 0xf0: .afterF0
        case 0xf1...0xf3: .tail3
        case 0xf4: .afterF4
        default: nil
        }
    }
}
