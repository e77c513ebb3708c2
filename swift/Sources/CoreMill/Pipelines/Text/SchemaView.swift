import Foundation

/// A type of JSON Schema.
enum JSONType: String, CaseIterable {
    case null, boolean, integer, number, string, array, object

    /// Tools that were described from Python's annotations often have these names.
    private static let aliases: [String: JSONType] = [
        "bool": .boolean, "int": .integer, "float": .number, "str": .string, "list": .array, "tuple": .array,
        "dict": .object, "none": .null,
    ]

    static func named(_ name: String) -> JSONType? {
        JSONType(rawValue: name.lowercased()) ?? aliases[name.lowercased()]
    }

    init(of value: JSONValue) {
        self =
            switch value {
            case .null: .null
            case .bool: .boolean
            case .integer: .integer
            case .number: .number
            case .string: .string
            case .array: .array
            case .object: .object
            }
    }
}

/// All that a JSON schema may allow at one place in a value, across its references and alternatives.
///
/// It only guides the reading of a model's text, so it passes over whatever is malformed.
struct SchemaView {
    /// The values of `enum` and `const`.
    let constants: [JSONValue]
    /// The allowed types. It has them all if the schema names none.
    let types: Set<JSONType>
    private let root: JSONValue
    private let nodes: [JSONValue]

    /// Makes the view of a whole schema.
    init(_ schema: JSONValue) { self.init(root: schema, [schema]) }

    private init(root: JSONValue, _ schemas: [JSONValue]) {
        var waiting = schemas
        var nodes: [JSONValue] = []
        var followed: Set<String> = []
        while let node = waiting.popLast() {
            guard node.members != nil else { continue }
            nodes.append(node)
            if let reference = node["$ref"]?.stringValue, followed.insert(reference).inserted,
                let target = Self.resolve(reference, in: root)
            {
                waiting.append(target)
            }
            waiting += ["anyOf", "oneOf", "allOf"].flatMap { node[$0]?.items ?? [] }
        }
        self.root = root
        self.nodes = nodes
        constants = nodes.flatMap { $0["enum"]?.items ?? [] } + nodes.compactMap { $0["const"] }

        let stated = nodes.compactMap { $0["type"] }.flatMap { $0.items ?? [$0] }.compactMap(\.stringValue)
        var types = Set(constants.map(JSONType.init(of:)) + stated.compactMap(JSONType.named))
        let alternatives = nodes.flatMap { $0["anyOf"]?.items ?? [] }
        if types.isEmpty || alternatives.contains(where: { $0.members?.isEmpty == true }) {
            types = Set(JSONType.allCases)
        }
        if nodes.contains(where: { $0["nullable"] == .bool(true) }) { types.insert(.null) }  // OpenAPI's spelling
        if types.contains(.number) { types.insert(.integer) }
        self.types = types
    }

    /// Returns what a reference such as `#/$defs/Name` points to.
    static func resolve(_ reference: String, in root: JSONValue) -> JSONValue? {
        guard reference == "#" || reference.hasPrefix("#/") else { return nil }
        let steps = (reference.removingPercentEncoding ?? reference).components(separatedBy: "/").dropFirst()
        return steps.reduce(Optional(root)) { target, step in
            if let items = target?.items { return Int(step).flatMap { items.indices.contains($0) ? items[$0] : nil } }
            return target?[step.replacingOccurrences(of: "~1", with: "/").replacingOccurrences(of: "~0", with: "~")]
        }
    }

    /// Whether the schema says nothing about the type.
    var takesAnything: Bool { types.count == JSONType.allCases.count }

    /// The names of an object's listed properties.
    var keys: Set<String> { Set(nodes.flatMap { $0["properties"]?.members ?? [] }.map(\.key)) }

    func allows(_ value: JSONValue) -> Bool { types.contains(JSONType(of: value)) }

    /// Returns the view of an object's property.
    func member(_ key: String) -> SchemaView {
        let listed = nodes.compactMap { $0["properties"]?[key] }
        return SchemaView(root: root, listed.isEmpty ? nodes.compactMap { $0["additionalProperties"] } : listed)
    }

    /// Returns the view of an array's item, in the spelling of any draft.
    func item(_ index: Int) -> SchemaView {
        let schemas = nodes.compactMap { node in
            let first = node["prefixItems"]?.items ?? node["items"]?.items ?? []
            return index < first.count ? first[index] : node[node["items"]?.items == nil ? "items" : "additionalItems"]
        }
        return SchemaView(root: root, schemas)
    }
}
