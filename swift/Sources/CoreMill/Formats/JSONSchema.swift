/// A JSON schema, which a reply or a tool's arguments can be held to.
///
/// Build one from the static functions, derive it from a type with ``init(for:)``, or write its JSON as a literal.
public struct JSONSchema: Sendable, Equatable, ExpressibleByDictionaryLiteral {
    /// The schema's JSON.
    public var json: JSONValue

    /// Wraps a schema's JSON. It is checked when a reply is held to it.
    public init(_ json: JSONValue) { self.json = json }

    /// Creates a schema from its keywords.
    public init(dictionaryLiteral keywords: (String, JSONValue)...) { json = .object(keywords) }

    private init(type: String, _ keywords: KeyValuePairs<String, JSONValue?>) {
        json = .object([("type", .string(type))] + keywords.compactMap { key, value in value.map { (key, $0) } })
    }

    /// Allows `true` and `false`.
    public static let boolean: JSONSchema = ["type": "boolean"]

    /// Allows only `null`.
    public static let null: JSONSchema = ["type": "null"]

    /// Allows strings. Their length is counted in Unicode scalars.
    public static func string(minLength: Int? = nil, maxLength: Int? = nil) -> Self {
        Self(
            type: "string",
            ["minLength": minLength.map(JSONValue.integer), "maxLength": maxLength.map(JSONValue.integer)])
    }

    /// Allows integers. The bounds are inclusive.
    public static func integer(minimum: Int? = nil, maximum: Int? = nil) -> Self {
        Self(type: "integer", ["minimum": minimum.map(JSONValue.integer), "maximum": maximum.map(JSONValue.integer)])
    }

    /// Allows numbers. The bounds are inclusive.
    public static func number(minimum: Double? = nil, maximum: Double? = nil) -> Self {
        Self(type: "number", ["minimum": minimum.map(JSONValue.number), "maximum": maximum.map(JSONValue.number)])
    }

    /// Allows only these values.
    public static func enumeration(_ values: [JSONValue]) -> Self { ["enum": .array(values)] }

    /// Allows only this value.
    public static func constant(_ value: JSONValue) -> Self { ["const": value] }

    /// Allows arrays whose items follow `item`.
    public static func array(of item: JSONSchema, minItems: Int? = nil, maxItems: Int? = nil) -> Self {
        let (least, most) = (minItems.map(JSONValue.integer), maxItems.map(JSONValue.integer))
        return Self(type: "array", ["items": item.json, "minItems": least, "maxItems": most])
    }

    /// Allows objects with these properties, in this order. All are required but those in `optional`.
    public static func object(_ properties: KeyValuePairs<String, JSONSchema>, optional: Set<String> = []) -> Self {
        object(properties.map { ($0.key, $0.value.json) }, optional: optional)
    }

    static func object(_ properties: [(key: String, value: JSONValue)], optional: Set<String>) -> Self {
        let required = properties.map(\.key).filter { !optional.contains($0) }.map(JSONValue.string)
        return Self(type: "object", ["properties": .object(properties), "required": .array(required)])
    }

    /// Allows objects with any keys, whose values follow `value`.
    public static func dictionary(of value: JSONSchema) -> Self {
        Self(type: "object", ["additionalProperties": value.json])
    }

    /// Allows what any of the alternatives does.
    public static func anyOf(_ alternatives: [JSONSchema]) -> Self { ["anyOf": .array(alternatives.map(\.json))] }

    /// Stands for a schema that ``defining(_:)`` names, or with no name for the whole schema.
    public static func reference(_ name: String? = nil) -> Self {
        ["$ref": .string(name.map { "#/$defs/" + $0 } ?? "#")]
    }

    /// Adds named schemas for ``reference(_:)``. Call it on the outermost schema.
    public func defining(_ definitions: KeyValuePairs<String, JSONSchema>) -> Self {
        adding("$defs", .object((json["$defs"]?.members ?? []) + definitions.map { ($0.key, $0.value.json) }))
    }

    /// Adds a description. A model reads those of a tool's arguments.
    public func described(_ description: String) -> Self { adding("description", .string(description)) }

    func adding(_ keyword: String, _ value: JSONValue) -> Self {
        Self(.object((json.members ?? []).filter { $0.key != keyword } + [(keyword, value)]))
    }
}

extension JSONSchema: Codable {
    /// Decodes a schema from its JSON text.
    public init(from decoder: any Decoder) throws { json = try JSONText(from: decoder).value }

    /// Encodes the schema as JSON text, which keeps the order of its properties.
    public func encode(to encoder: any Encoder) throws { try JSONText(json).encode(to: encoder) }
}

/// A type that states its own schema, such as one with bounds, in place of the one that would be derived.
public protocol SchemaProviding: Decodable {
    /// The schema of the JSON that the type decodes.
    static var jsonSchema: JSONSchema { get }
}
