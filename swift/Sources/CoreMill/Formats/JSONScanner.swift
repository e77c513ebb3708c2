import Foundation

/// UTF-8 text. Marks are looked for in bytes, as `String` would join one with an accent that follows it.
typealias Bytes = ArraySlice<UInt8>

extension Bytes {
    private static func isSpace(_ byte: UInt8) -> Bool { byte == 32 || (9...13).contains(byte) }

    var string: String { String(decoding: self, as: UTF8.self) }
    var trimmedAtStart: Bytes { drop(while: Self.isSpace) }
    var trimmedAtEnd: Bytes { self[..<((lastIndex { !Self.isSpace($0) } ?? startIndex - 1) + 1)] }

    func index(of mark: String) -> Int? { indices.first { self[$0...].starts(with: mark.utf8) } }

    /// Where an ending starts that may grow into one of `marks`; or the end.
    func index(ofPartial marks: [String]) -> Int {
        let longest = marks.map(\.utf8.count).max() ?? 0
        return indices.suffix(longest).first { start in marks.contains { $0.utf8.starts(with: self[start...]) } }
            ?? endIndex
    }
}

/// Reads JSON, and notations that differ from it only in their leaves. Foundation's decoders lose an object's order.
struct LiteralScanner {
    var rest: Bytes
    /// Reads a key or a value that JSON does not have, or gives nil and reads nothing.
    private let leaf: (inout LiteralScanner) -> JSONValue?

    init(_ text: Bytes, leaf: @escaping (inout LiteralScanner) -> JSONValue? = { _ in nil }) {
        (rest, self.leaf) = (text, leaf)
    }

    var isAtEnd: Bool { rest.trimmedAtStart.isEmpty }

    /// Passes white space, and `sign` if it comes next.
    mutating func skip(_ sign: String) -> Bool {
        rest = rest.trimmedAtStart
        guard rest.starts(with: sign.utf8) else { return false }
        rest = rest.dropFirst(sign.utf8.count)
        return true
    }

    /// What comes before `mark`, which is passed too.
    mutating func take(through mark: String) -> Bytes? {
        guard let end = rest.index(of: mark) else { return nil }
        defer { rest = rest[end...].dropFirst(mark.utf8.count) }
        return rest[..<end]
    }

    /// Up to white space or punctuation.
    mutating func word() -> String {
        let word = rest.trimmedAtStart.prefix { $0 > 32 && !",:=()[]{}\"'".utf8.contains($0) }
        rest = rest[word.endIndex...]
        return word.string
    }

    /// Items with commas between them, through `close`.
    mutating func list<Item>(until close: String, _ item: (inout LiteralScanner) -> Item?) -> [Item]? {
        var items: [Item] = []
        while !skip(close) {
            guard items.isEmpty || skip(","), let next = item(&self) else { return nil }
            items.append(next)
        }
        return items
    }

    /// After its opening `quote`. Models write line breaks within strings, so those are taken.
    mutating func string(closedBy quote: Unicode.Scalar) -> JSONValue? {
        var json = Array("\"".utf8)
        while let byte = rest.popFirst() {
            switch Unicode.Scalar(byte) {
            case quote: return (try? JSONDecoder().decode(String.self, from: Data(json + [34]))).map(JSONValue.string)
            case "\\": json += rest.popFirst().map { $0 == 39 ? [$0] : [byte, $0] } ?? []
            case "\"", ..<" ": json += String(format: "\\u%04x", byte).utf8
            default: json.append(byte)
            }
        }
        return nil
    }

    mutating func value(level: Int = 0) -> JSONValue? {
        guard level <= 100 else { return nil }
        if let own = leaf(&self) { return own }
        if skip("\"") { return string(closedBy: "\"") }
        if skip("[") { return list(until: "]") { $0.value(level: level + 1) }.map(JSONValue.array) }
        if skip("{") {
            return list(until: "}") { scanner -> (key: String, value: JSONValue)? in
                guard let key = scanner.value(level: level + 1)?.stringValue, scanner.skip(":") else { return nil }
                return scanner.value(level: level + 1).map { (key, $0) }
            }.map(JSONValue.object)
        }
        let text = word()
        if let number = try? JSONDecoder().decode(Double.self, from: Data(text.utf8)) {
            return Int(text).map(JSONValue.integer) ?? .number(number)
        }
        return text == "null" ? JSONValue.null : Bool(text).map(JSONValue.bool)
    }
}
