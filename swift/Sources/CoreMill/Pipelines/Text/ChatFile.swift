import CryptoKit
import Foundation

/// A saved chat, as docs/reference/bundle-format.md specifies it. Python reads and writes the same file.
struct ChatFile {
    /// A sequence's KV cache and recurrent states.
    struct Cache {
        /// The content hash of the bundle that made it.
        let bundle: String
        let ids: [Int]
        let fork: Int
        var arrays: [String: CacheArray]
    }

    private static let version = 1
    private static let magic = Data("coremill-chat\n".utf8)
    private static let newline = UInt8(ascii: "\n")

    var messages: [Message]
    /// How many turns the cache's prompt held.
    var turns = 1
    var cache: Cache?
    /// Whether any part of the file was found damaged.
    private(set) var isDamaged = false

    init(messages: [Message]) { self.messages = messages }

    /// Writes the file. An earlier one stays until this one is whole.
    func write(to url: URL) throws {
        var blobs = BlobWriter()
        var record: [(key: String, value: JSONValue)] = [
            ("version", .integer(Self.version)), ("messages", .array(messages.map { $0.saved(in: &blobs) })),
            ("turns", .integer(turns)),
        ]
        if let cache {
            let arrays = cache.arrays.sorted { $0.key < $1.key }.map { name, array -> (String, JSONValue) in
                let shape = JSONValue.array(array.shape.map(JSONValue.integer))
                return (name, ["type": .string(array.type.rawValue), "shape": shape, "data": blobs.add(array.data)])
            }
            let ids = JSONValue.array(cache.ids.map(JSONValue.integer))
            record.append(
                (
                    "cache",
                    [
                        "bundle": .string(cache.bundle), "ids": ids, "fork": .integer(cache.fork),
                        "arrays": .object(arrays),
                    ]
                ))
        }
        let json = Data(JSONValue.object(record).description.utf8)
        let line = Data("\(SHA256.hexadecimal(of: json)) ".utf8) + json + [Self.newline]
        var file = Data(capacity: blobs.size + 2 * line.count + 64)
        for piece in [Self.magic, line] + blobs.pieces + [Data([Self.newline]), line] { file.append(piece) }
        try translating(to: CoreMillError.storage, "Cannot write \(url.path)") {
            let target = url.resolvingSymlinksInPath()
            try FileManager.default.createDirectory(
                at: target.deletingLastPathComponent(), withIntermediateDirectories: true)
            try file.write(to: target, options: .atomic)
        }
    }

    /// Reads a file. The cache's arrays are read only if it is of `bundle`.
    /// - Throws: ``CoreMillError`` if the file is missing or newer, or if neither copy of its history is whole.
    init(contentsOf url: URL, bundle: String? = nil) throws {
        let file = try translating(to: CoreMillError.storage, "Cannot read \(url.path)") {
            try Data(contentsOf: url, options: .mappedIfSafe)
        }
        let first = file.dropFirst(Self.magic.count).prefix { $0 != Self.newline }
        let body = file.dropLast()
        let last = body[(body.lastIndex(of: Self.newline).map { $0 + 1 } ?? body.endIndex)...]
        let unreadable = CoreMillError.invalidInput("\(url.path) is not a saved chat, or is too damaged to read.")
        guard let (record, length) = Self.record(in: first) ?? Self.record(in: last),
            let version = record["version"]?.integerValue
        else { throw unreadable }
        guard version <= Self.version else {
            throw CoreMillError.unsupported(
                "\(url.path) is a chat of version \(version), and this CoreMill reads up to \(Self.version). "
                    + "Upgrade CoreMill.")
        }
        var blobs = BlobReader(data: file.dropFirst(Self.magic.count + length + 1))
        messages = []
        for saved in record["messages"]?.items ?? [] {
            guard let message = Message(saved: saved, after: messages, blobs: &blobs) else { throw unreadable }
            messages.append(message)
        }
        turns = max(1, min(record["turns"]?.integerValue ?? 1, messages.count + 1))
        if let saved = record["cache"], let owner = saved["bundle"]?.stringValue {
            let listed = owner == bundle ? saved["arrays"]?.members ?? [] : []
            cache = Cache(
                bundle: owner, ids: saved["ids"]?.integers ?? [], fork: saved["fork"]?.integerValue ?? 0, arrays: [:])
            for (name, array) in listed {
                guard let type = Scalar(rawValue: array["type"]?.stringValue ?? ""),
                    let data = blobs.read(array["data"])
                else { continue }
                cache?.arrays[name] = CacheArray(type: type, shape: array["shape"]?.integers ?? [], data: data)
            }
        }
        let isFramed = file.starts(with: Self.magic) && first == last && file.last == Self.newline
        isDamaged = blobs.foundDamage || !isFramed || last.startIndex == first.startIndex
    }

    /// Parses a line of a hash and the JSON that has it, and gives the line's length too.
    private static func record(in line: Data) -> (JSONValue, length: Int)? {
        let json = line.dropFirst(65)
        guard line.starts(with: SHA256.hexadecimal(of: json).utf8) else { return nil }
        return JSONValue(parsing: String(decoding: json, as: UTF8.self)).map { ($0, line.count) }
    }
}

/// Gathers the bytes that follow the record.
private struct BlobWriter {
    private(set) var pieces: [Data] = []
    private(set) var size = 0

    /// Adds a blob, and returns the reference to it.
    mutating func add(_ data: Data) -> JSONValue {
        defer { size += data.count }
        pieces.append(data)
        return [
            "offset": .integer(size), "size": .integer(data.count), "sha256": .string(SHA256.hexadecimal(of: data)),
        ]
    }
}

private struct BlobReader {
    let data: Data
    var foundDamage = false

    /// Returns the blob that a reference names, if it is whole.
    mutating func read(_ reference: JSONValue?) -> Data? {
        let (offset, size) = (reference?["offset"]?.integerValue ?? 0, reference?["size"]?.integerValue ?? 0)
        let blob = data.dropFirst(max(0, offset)).prefix(max(0, size))
        if SHA256.hexadecimal(of: blob) == reference?["sha256"]?.stringValue { return blob }
        foundDamage = true
        return nil
    }
}

extension JSONValue {
    fileprivate var integerValue: Int? {
        if case .integer(let value) = self { value } else { nil }
    }

    fileprivate var integers: [Int]? { items?.compactMap(\.integerValue) }
}

extension Message {
    /// Returns the message in OpenAI's shape, with its pictures' pixels as blobs.
    fileprivate func saved(in blobs: inout BlobWriter) -> JSONValue {
        var message = self
        for index in toolCalls.indices {
            message.toolCalls[index].arguments = .string(toolCalls[index].arguments.description)
        }
        guard !pictures.isEmpty else { return message.json }
        let shown = pictures.map { picture -> JSONValue in
            let rgb = blobs.add(Data(picture.rgb))
            return ["type": "image", "width": .integer(picture.width), "height": .integer(picture.height), "rgb": rgb]
        }
        return message.json.setting("content", to: .array(shown + [["type": "text", "text": .string(content)]]))
    }

    /// Reads a saved message. A picture whose pixels are damaged is left out.
    fileprivate init?(saved: JSONValue, after earlier: [Message], blobs: inout BlobReader) {
        let speaker = saved["role"]?.stringValue ?? ""
        guard let role = speaker == "developer" ? .system : Role(rawValue: speaker) else { return nil }
        self.init(role: role, content: saved["content"]?.stringValue ?? "")
        for part in saved["content"]?.items ?? [] {
            content += part["text"]?.stringValue ?? ""
            if let width = part["width"]?.integerValue, let height = part["height"]?.integerValue,
                let rgb = blobs.read(part["rgb"])
            {
                guard let picture = try? RGBImage(width: width, height: height, rgb: Array(rgb)) else { return nil }
                pictures.append(picture)
            }
        }
        reasoning = (saved["reasoning_content"] ?? saved["reasoning"])?.stringValue
        for call in saved["tool_calls"]?.items ?? [] {
            guard let name = call["function"]?["name"]?.stringValue else { return nil }
            let written = call["function"]?["arguments"] ?? [:]
            let arguments = written.members == nil ? written.stringValue.flatMap(JSONValue.init(parsing:)) : written
            toolCalls.append(ToolCall(id: call["id"]?.stringValue ?? "", name: name, arguments: arguments ?? [:]))
        }
        guard let id = saved["tool_call_id"]?.stringValue else { return }
        let call = earlier.last { $0.toolCalls.contains { $0.id == id } }?.toolCalls.first { $0.id == id }
        answeredCall = call ?? ToolCall(id: id, name: saved["name"]?.stringValue ?? "", arguments: [:])
    }
}
