import Foundation

/// Parses JSON and keeps the order of an object's members, which Foundation's decoders lose.
struct JSONScanner {
    private var rest: ArraySlice<UInt8>

    /// Whether the text may end anywhere. What is open then is closed, and an unfinished key or number is left out.
    private let isPartial: Bool

    init(_ text: String, isPartial: Bool = false) { (rest, self.isPartial) = (Array(text.utf8)[...], isPartial) }

    private static func isSpace(_ byte: UInt8) -> Bool { byte == 32 || (9...13).contains(byte) }

    var isAtEnd: Bool { rest.allSatisfy(Self.isSpace) }

    /// Skips white space, and consumes `sign` if it comes next.
    private mutating func skip(_ sign: Unicode.Scalar) -> Bool {
        rest = rest.drop(while: Self.isSpace)
        guard rest.first == UInt8(ascii: sign) else { return false }
        rest.removeFirst()
        return true
    }

    /// Reads items with commas between them, through `closing`.
    private mutating func list<Item>(until closing: Unicode.Scalar, _ item: (inout JSONScanner) -> Item?) -> [Item]? {
        var items: [Item] = []
        while !skip(closing) {
            guard items.isEmpty || skip(","), let next = item(&self) else { return isPartial && isAtEnd ? items : nil }
            items.append(next)
        }
        return items
    }

    /// Reads a string after its opening quote. Raw line breaks are accepted.
    private mutating func string() -> String? {
        var json = [UInt8(ascii: "\"")]
        while let byte = rest.popFirst() {
            if byte < 32 { json += String(format: "\\u%04x", byte).utf8 } else { json.append(byte) }
            if byte == UInt8(ascii: "\"") { return try? JSONDecoder().decode(String.self, from: Data(json)) }
            if byte == UInt8(ascii: "\\"), let escaped = rest.popFirst() { json.append(escaped) }
        }
        // The longest escape is a surrogate pair, of 12 bytes.
        let closed = (0..<12).lazy.map { Data(json.dropLast($0) + [UInt8(ascii: "\"")]) }
        return isPartial ? closed.compactMap { try? JSONDecoder().decode(String.self, from: $0) }.first : nil
    }

    /// Reads one value, or returns nil if none comes next.
    mutating func value(level: Int = 0) -> JSONValue? {
        guard level <= 100 else { return nil }
        if skip("\"") { return string().map(JSONValue.string) }
        if skip("[") { return list(until: "]") { $0.value(level: level + 1) }.map(JSONValue.array) }
        if skip("{") {
            return list(until: "}") { scanner -> (key: String, value: JSONValue)? in
                guard scanner.skip("\""), let key = scanner.string(), scanner.skip(":") else { return nil }
                return scanner.value(level: level + 1).map { (key, $0) }
            }.map(JSONValue.object)
        }
        let word = rest.prefix { $0 > 32 && !",:[]{}\"".utf8.contains($0) }
        rest = rest[word.endIndex...]
        let text = String(decoding: word, as: UTF8.self)
        if !(isPartial && rest.isEmpty), let number = try? JSONDecoder().decode(Double.self, from: Data(word)) {
            return Int(text).map(JSONValue.integer) ?? .number(number)
        }
        return text == "null" ? JSONValue.null : Bool(text).map(JSONValue.bool)
    }
}
