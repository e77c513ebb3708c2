/// What a model's input or output means, as docs/reference/bundle-format.md defines it.
enum Role: Hashable, Sendable {
    enum Span: String, Decodable, Sendable {
        case cache, block
        case cacheAndBlock = "cache+block"
        case bothWays = "both_ways"
    }

    case tokenIDs
    case tableRows(table: String)
    case extraEmbeddings(index: Int)
    case rotaryRows(table: String, axes: [Int])
    case positions
    case writeIndex
    case writeMask
    case valid
    case mask(Span, window: Int?)
    case link(key: String)
    case memory(key: String)
    case newRows(key: String)
    case newColumns(key: String)
    case logits(first: Int)
    case argmaxIndex(firsts: [Int])
    case argmaxValue
    case given(key: String)
    case result(key: String)
    case speaker
    case speakerStep
    case unused
}

extension Role: Decodable {
    private struct Key: CodingKey, ExpressibleByStringLiteral {
        let stringValue: String
        var intValue: Int? { nil }

        init(stringValue: String) { self.stringValue = stringValue }
        init(stringLiteral value: String) { stringValue = value }
        init?(intValue: Int) { nil }
    }

    /// An unknown kind or field may change what a port needs, so it is refused.
    init(from decoder: any Decoder) throws {
        let fields = try decoder.container(keyedBy: Key.self)
        var unread = Set(fields.allKeys.map(\.stringValue))
        func field<Value: Decodable>(_ key: Key) throws -> Value {
            unread.remove(key.stringValue)
            return try fields.decode(Value.self, forKey: key)
        }
        func unknown(_ what: String) -> CoreMillError {
            .unsupported("The manifest has \(what), which this CoreMill does not know. Upgrade CoreMill.")
        }

        let kind: String = try field("kind")
        switch kind {
        case "token_ids": self = .tokenIDs
        case "embeddings": self = .tableRows(table: "embeddings")
        case "extra_embeddings": self = .extraEmbeddings(index: try field("index"))
        case "table_rows": self = .tableRows(table: try field("table"))
        case "rotary_rows":
            self = .rotaryRows(table: try field("table"), axes: fields.contains("axes") ? try field("axes") : [])
        case "positions": self = .positions
        case "write_index": self = .writeIndex
        case "write_mask": self = .writeMask
        case "valid": self = .valid
        case "mask": self = .mask(try field("span"), window: fields.contains("window") ? try field("window") : nil)
        case "link": self = .link(key: try field("key"))
        case "memory": self = .memory(key: try field("key"))
        case "new_rows": self = .newRows(key: try field("key"))
        case "new_columns": self = .newColumns(key: try field("key"))
        case "logits": self = .logits(first: try field("first"))
        case "argmax_index": self = .argmaxIndex(firsts: try field("firsts"))
        case "argmax_value": self = .argmaxValue
        case "given": self = .given(key: try field("key"))
        case "result": self = .result(key: try field("key"))
        case "speaker":
            self = .speaker
            unread.remove("width")  // the port's shape has it
        case "speaker_step": self = .speakerStep
        case "unused": self = .unused
        default: throw unknown("the role \(kind)")
        }
        if let extra = unread.first { throw unknown("the field \(extra) in the role \(kind)") }
    }
}
