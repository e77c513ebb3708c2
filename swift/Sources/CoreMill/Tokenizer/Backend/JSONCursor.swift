import Foundation

/// Why a `tokenizer.json` cannot be read.
struct MalformedTokenizer: LocalizedError {
    let errorDescription: String?

    init(_ reason: String) { errorDescription = reason + "." }
}

/// Reads JSON in place, so that a vocabulary and its merges never become a tree of values.
struct JSONCursor {
    private static let deepest = 32
    private static let powersOfTen = (0...308).map { Double("1e\($0)") ?? .infinity }
    private static let escapes = Dictionary(uniqueKeysWithValues: zip(#""\/bfnrt"#.utf8, "\"\\/\u{8}\u{c}\n\r\t".utf8))

    private let bytes: UnsafeRawBufferPointer
    private var index = 0

    /// Starts at the first byte. The cursor and its copies must not outlive `bytes`.
    init(_ bytes: UnsafeRawBufferPointer) { self.bytes = bytes }

    private var current: UInt8 { index < bytes.count ? bytes[index] : 0 }
    private var fault: MalformedTokenizer { MalformedTokenizer("its JSON is not as expected at byte \(index)") }

    private mutating func skipSpace() {
        while current == 0x20 || current == 0x0a || current == 0x0d || current == 0x09 { index += 1 }
    }

    /// Returns whether `sign` comes next, after any white space.
    mutating func isAt(_ sign: Unicode.Scalar) -> Bool {
        skipSpace()
        return current == sign.value
    }

    private mutating func take(_ sign: Unicode.Scalar) -> Bool {
        guard isAt(sign) else { return false }
        index += 1
        return true
    }

    /// Passes `sign`, which must come next.
    mutating func expect(_ sign: Unicode.Scalar) throws {
        guard take(sign) else { throw fault }
    }

    /// Checks that only white space is left.
    mutating func expectEnd() throws {
        skipSpace()
        guard index == bytes.count else { throw fault }
    }

    /// Calls `read` at each item between two brackets.
    mutating func list(_ open: Unicode.Scalar, _ close: Unicode.Scalar, _ read: (inout Self) throws -> Void) throws {
        try expect(open)
        if take(close) { return }
        repeat { try read(&self) } while take(",")
        try expect(close)
    }

    /// Calls `read` at the value of each member of an object, with its key.
    mutating func members(_ read: (String, inout Self) throws -> Void) throws {
        try list("{", "}") { cursor in
            let key = try cursor.string()
            try cursor.expect(":")
            try read(key, &cursor)
        }
    }

    /// Passes an array or an object, checking only that it ends. Returns how many items it has at most.
    mutating func skipList() throws -> Int {
        guard isAt("[") || isAt("{") else { throw fault }
        var depth = 0
        var items = 1
        repeat {
            guard index < bytes.count else { throw fault }
            switch bytes[index] {
            case UInt8(ascii: "["), UInt8(ascii: "{"): depth += 1
            case UInt8(ascii: "]"), UInt8(ascii: "}"): depth -= 1
            case UInt8(ascii: ",") where depth == 1: items += 1
            case UInt8(ascii: "\""):
                index += 1
                while index < bytes.count && current != UInt8(ascii: "\"") {
                    index += current == UInt8(ascii: "\\") ? 2 : 1
                }
            default: break
            }
            index += 1
        } while depth > 0
        return items
    }

    /// Reads a string, and appends its bytes to `text`. They are not checked to be UTF-8.
    mutating func string(into text: inout [UInt8]) throws {
        try expect("\"")
        while current != UInt8(ascii: "\"") {
            let byte = current
            guard byte >= 0x20 else { throw fault }
            index += 1
            if byte != UInt8(ascii: "\\") {
                text.append(byte)
            } else if let plain = Self.escapes[current] {
                text.append(plain)
                index += 1
            } else {
                text.append(contentsOf: try escapedScalar().utf8)
            }
        }
        index += 1
    }

    private mutating func codeUnit() throws -> UInt32 {
        guard current == UInt8(ascii: "u") else { throw fault }
        var unit: UInt32 = 0
        for _ in 0..<4 {
            index += 1
            guard let digit = Character(Unicode.Scalar(current)).hexDigitValue else { throw fault }
            unit = unit << 4 | UInt32(digit)
        }
        index += 1
        return unit
    }

    private mutating func escapedScalar() throws -> Unicode.Scalar {
        var value = try codeUnit()
        if (0xd800..<0xdc00).contains(value) && current == UInt8(ascii: "\\") {
            index += 1
            let low = try codeUnit()
            guard (0xdc00..<0xe000).contains(low) else { throw fault }
            value = 0x10000 + (value - 0xd800) << 10 + (low - 0xdc00)
        }
        guard let scalar = Unicode.Scalar(value) else { throw fault }
        return scalar
    }

    private mutating func string() throws -> String {
        var bytes: [UInt8] = []
        try string(into: &bytes)
        guard let text = String(validating: bytes, as: UTF8.self) else { throw fault }
        return text
    }

    /// Appends a run of digits to `value` while it has room, and counts those that it took and left.
    private mutating func digits(onto value: inout UInt64) throws -> (taken: Int, left: Int) {
        var count = (taken: 0, left: 0)
        while (0x30...0x39).contains(current) {
            let digit = UInt64(current - 0x30)
            if count.left == 0 && value <= (UInt64.max - digit) / 10 {
                value = value * 10 + digit
                count.taken += 1
            } else {
                count.left += 1
            }
            index += 1
        }
        guard count.taken + count.left > 0 else { throw fault }
        return count
    }

    /// Reads a number as Hugging Face's `tokenizers` does: its digits as an integer, scaled by a power of ten.
    ///
    /// That may be one bit off the nearest `Double`, and the bit decides between Unigram paths that would tie.
    mutating func number() throws -> Double {
        let sign: Double = take("-") ? -1 : 1
        var significand: UInt64 = 0
        var exponent = try digits(onto: &significand).left
        if current == UInt8(ascii: ".") {
            index += 1
            exponent -= try digits(onto: &significand).taken
        }
        if current | 0x20 == UInt8(ascii: "e") {
            index += 1
            let direction = take("-") ? -1 : 1
            _ = take("+")
            var stated: UInt64 = 0
            _ = try digits(onto: &stated)
            exponent += direction * Int(min(stated, 1000))
        }
        let scale = abs(exponent) < Self.powersOfTen.count ? Self.powersOfTen[abs(exponent)] : .infinity
        let size = exponent < 0 ? Double(significand) / scale : Double(significand) * scale
        guard size.isFinite else { throw fault }
        return sign * size
    }

    /// Reads any value as a tree.
    mutating func value(depth: Int = 0) throws -> JSONValue {
        guard depth < Self.deepest else { throw fault }
        if isAt("\"") { return .string(try string()) }
        if isAt("[") {
            var items: [JSONValue] = []
            try list("[", "]") { items.append(try $0.value(depth: depth + 1)) }
            return .array(items)
        }
        if isAt("{") {
            var found: [(key: String, value: JSONValue)] = []
            try members { found.append(($0, try $1.value(depth: depth + 1))) }
            return .object(found)
        }
        for (word, value) in [("null", JSONValue.null), ("true", true), ("false", false)]
        where bytes[index...].starts(with: word.utf8) {
            index += word.utf8.count
            return value
        }
        let number = try number()
        return Int(exactly: number).map(JSONValue.integer) ?? .number(number)
    }
}
