/// A schema within another, with its place there.
struct Subschema {
    /// Keywords that restrict a value, and that no grammar here enforces.
    private static let refused: Set = [
        "pattern", "format", "multipleOf", "uniqueItems", "contains", "patternProperties", "propertyNames",
        "minProperties", "maxProperties", "not", "if", "dependencies", "dependentRequired", "dependentSchemas",
        "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
    ]
    static let bounds: [(keyword: String, isUpper: Bool, isExclusive: Bool)] = [
        ("minimum", false, false), ("exclusiveMinimum", false, true),
        ("maximum", true, false), ("exclusiveMaximum", true, true),
    ]

    let json: JSONValue
    /// Its JSON pointer, such as `#/properties/age`.
    let path: String
    /// The places of the schemas for the same value that led here, by `$ref` or by a keyword such as `anyOf`.
    private var route: [String] = []

    init(_ json: JSONValue, at path: String = "#") { (self.json, self.path) = (json, path) }

    func refusal(_ cause: String) -> CoreMillError {
        .invalidInput("The schema cannot be enforced: at \(path), \(cause).")
    }

    /// Returns the schema that a keyword holds.
    subscript(keyword: String) -> Subschema? { json[keyword].map { Subschema($0, at: "\(path)/\(keyword)") } }

    /// Returns the schemas that a keyword lists.
    func list(_ keyword: String) -> [Subschema] {
        (json[keyword]?.items ?? []).enumerated().map { Subschema($1, at: "\(path)/\(keyword)/\($0)") }
    }

    /// Returns the schemas that a keyword such as `anyOf` lists for the same value.
    func branches(_ keyword: String) -> [Subschema] {
        list(keyword).map { branch in
            var branch = branch
            branch.route = route + [path]
            return branch
        }
    }

    /// The schemas of the listed properties, in the order in which they are written. `@Generable` gives it in `x-order`.
    var properties: [(key: String, schema: Subschema)] {
        let order = Dictionary(zip((json["x-order"]?.items ?? []).compactMap(\.stringValue), 0...)) { first, _ in first
        }
        return (json["properties"]?.members ?? []).sorted { order[$0.key] ?? .max < order[$1.key] ?? .max }
            .map { key, value in
                let step = key.replacing("~", with: "~0").replacing("/", with: "~1")
                return (key, Subschema(value, at: "\(path)/properties/\(step)"))
            }
    }

    var required: [String] { (json["required"]?.items ?? []).compactMap(\.stringValue) }

    /// The schemas of an array's first items, and that of the others, in the spelling of any draft.
    var items: (leading: [Subschema], rest: Subschema?) {
        json["items"]?.items == nil ? (list("prefixItems"), self["items"]) : (list("items"), self["additionalItems"])
    }

    /// Returns a keyword's count, such as a length.
    func count(_ keyword: String) -> Int? { json[keyword]?.numberValue.map { Int(min($0, 0x1p62)) } }

    /// Returns the schema that `$ref` points to.
    func target(in root: JSONValue) throws -> Subschema? {
        guard let reference = json["$ref"]?.stringValue else { return nil }
        guard let json = SchemaView.resolve(reference, in: root) else {
            throw refusal("the $ref \(reference) points to nothing in this schema")
        }
        guard reference != path, !route.contains(reference), route.count < 100 else {
            throw refusal("the $ref \(reference) leads back to itself, or through more than 100 others")
        }
        var target = Subschema(json, at: reference)
        target.route = route + [path]
        return target
    }

    /// Refuses a keyword that is not enforced, or whose value is malformed. Unknown ones are annotations.
    func check() throws {
        if case .bool = json { return }
        guard let members = json.members else { throw refusal("a schema must be an object or a boolean") }
        for (keyword, value) in members {
            let isIdle =
                keyword == "uniqueItems" && value == false || keyword == "propertyNames" && value == ["type": "string"]
            if Self.refused.contains(keyword) && !isIdle { throw refusal("the keyword \(keyword) is not supported") }
            if !Self.isWellFormed(value, for: keyword) {
                throw refusal("\(keyword) cannot be \(value.description.prefix(80))")
            }
        }
    }

    private static func isWellFormed(_ value: JSONValue, for keyword: String) -> Bool {
        switch keyword {
        case "type": (value.items ?? [value]).allSatisfy { JSONType(rawValue: $0.stringValue ?? "") != nil }
        case "enum", "anyOf", "oneOf", "allOf", "prefixItems": value.items != nil
        case "required": value.items?.allSatisfy { $0.stringValue != nil } ?? false
        case "properties": value.members != nil
        case "$ref": value.stringValue != nil
        case "minLength", "maxLength", "minItems", "maxItems":
            value.numberValue.map { $0 >= 0 && $0 == $0.rounded() } ?? false
        case _ where bounds.contains { $0.keyword == keyword }: value.numberValue?.isFinite ?? false
        default: true
        }
    }
}

/// Schemas that all apply to one value, with their `$ref` and `allOf` followed.
struct Conjunction {
    private(set) var parts: [Subschema] = []

    init(_ schemas: [Subschema], root: JSONValue) throws {
        var (waiting, seen) = (Array(schemas.reversed()), Set<String>())
        while let part = waiting.popLast() {
            guard seen.insert(part.path).inserted else { continue }
            try part.check()
            parts.append(part)
            waiting += part.branches("allOf").reversed() + [try part.target(in: root)].compactMap(\.self)
        }
    }

    /// The types that every part allows.
    var types: Set<JSONType> {
        parts.reduce(Set(JSONType.allCases)) { types, part in
            if case .bool(false) = part.json { return [] }
            guard let stated = part.json["type"] else { return types }
            let own = (stated.items ?? [stated]).compactMap { JSONType(rawValue: $0.stringValue ?? "") }
            return types.intersection(own.contains(.number) ? own + [.integer] : own)
        }
    }

    /// The values that every `enum` and `const` has, or nil if there is no such keyword.
    var constants: [JSONValue]? {
        let lists = parts.flatMap { [$0.json["enum"]?.items, $0.json["const"].map { [$0] }].compactMap(\.self) }
        let others = lists.dropFirst().map { Set($0.map(\.canonicalText)) }
        return lists.first?.filter { value in others.allSatisfy { $0.contains(value.canonicalText) } }
    }

    func range(_ lower: String, _ upper: String) -> (least: Int, most: Int) {
        (parts.compactMap { $0.count(lower) }.max() ?? 0, parts.compactMap { $0.count(upper) }.min() ?? .max)
    }

    /// The keys of an object's listed and required properties, in order, each with the schemas of its value.
    var properties: [(key: String, schemas: [Subschema])] {
        let listed = parts.map(\.properties)
        let lookups = listed.map { Dictionary($0.map { ($0.key, $0.schema) }) { $1 } }
        var seen: Set<String> = []
        let keys = (listed.joined().map(\.key) + parts.flatMap(\.required)).filter { seen.insert($0).inserted }
        return keys.map { key in (key, zip(parts, lookups).compactMap { $1[key] ?? $0["additionalProperties"] }) }
    }
}

extension JSONValue {
    /// A text that is the same for values that JSON Schema takes as equal, such as 1 and 1.0.
    var canonicalText: String {
        switch self {
        case .number(let value): Int(exactly: value).map(String.init) ?? description
        case .array(let items): "[\(items.map(\.canonicalText).joined(separator: ","))]"
        case .object(let members):
            "{\(members.map { "\(Self.string($0.key)):\($0.value.canonicalText)" }.sorted().joined(separator: ","))}"
        default: description
        }
    }
}
