import Foundation

extension JSONValue: Codable {
    /// Decodes any JSON. A decoder does not keep the order of an object's members, so they are sorted.
    public init(from decoder: any Decoder) throws {
        let value = try decoder.singleValueContainer()
        if value.decodeNil() {
            self = .null
        } else if let flag = try? value.decode(Bool.self) {
            self = .bool(flag)
        } else if let number = try? value.decode(Double.self) {
            self = (try? value.decode(Int.self)).map(Self.integer) ?? .number(number)
        } else if let text = try? value.decode(String.self) {
            self = .string(text)
        } else if let items = try? value.decode([JSONValue].self) {
            self = .array(items)
        } else {
            self = .object(try value.decode([String: JSONValue].self).sorted { $0.key < $1.key })
        }
    }

    /// Encodes the value. The encoder decides the order of an object's members.
    public func encode(to encoder: any Encoder) throws {
        var value = encoder.singleValueContainer()
        switch self {
        case .null: try value.encodeNil()
        case .bool(let flag): try value.encode(flag)
        case .integer(let number): try value.encode(number)
        case .number(let number): try value.encode(number)
        case .string(let text): try value.encode(text)
        case .array(let items): try value.encode(items)
        case .object(let members): try value.encode(Dictionary(members.map { ($0.key, $0.value) }) { $1 })
        }
    }

    /// Makes the JSON of any `Encodable` value, with its keys sorted and its dates in ISO 8601.
    public init(encoding value: some Encodable) throws {
        if let json = value as? JSONValue {
            self = json
            return
        }
        let encoder = JSONEncoder()
        encoder.dateEncodingStrategy = .iso8601
        self = try JSONDecoder().decode(Self.self, from: encoder.encode(value))
    }

    /// Decodes this JSON as a Swift value.
    /// - Throws: `DecodingError`.
    public func decode<Value: Decodable>(as type: Value.Type = Value.self) throws -> Value {
        if type == JSONValue.self, let same = self as? Value { return same }
        return try JSONDecoder().decode(type, from: Data(description.utf8))
    }
}

/// A JSON value that is coded as its text, which keeps the order of its members. A model reads them in that order.
struct JSONText: Codable {
    let value: JSONValue

    init(_ value: JSONValue) { self.value = value }

    init(from decoder: any Decoder) throws {
        let parsed = JSONValue(parsing: try String(from: decoder))
        try decoder.require(parsed != nil, "it must be JSON text")
        value = parsed ?? .null
    }

    func encode(to encoder: any Encoder) throws { try value.description.encode(to: encoder) }
}
