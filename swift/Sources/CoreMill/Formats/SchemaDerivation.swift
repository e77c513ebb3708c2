import Foundation

extension JSONSchema {
    /// Derives the schema of a `Decodable` type, by noting what its `init(from:)` asks for.
    ///
    /// Properties come in the order in which they are decoded, and an optional one may be absent or `null`. An enum
    /// must be `CaseIterable`. Any type can state its own schema, through ``SchemaProviding``.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` with the name of a type whose schema cannot be derived.
    public init(for type: (some Decodable).Type) throws {
        let derivation = Derivation()
        let root = try derivation.probe(type).schema
        self = derivation.definitions.isEmpty ? root : root.adding("$defs", .object(derivation.definitions))
    }
}

/// A type's schema, and a value of it with which the type that holds it can go on decoding.
private typealias Probed<Value> = (schema: JSONSchema, sample: Value?)

private final class Derivation {
    private(set) var definitions: [(key: String, value: JSONValue)] = []
    /// The types that are being decoded, outermost first.
    private var open: [ObjectIdentifier] = []
    /// The names of the types that need a definition.
    private var names: [ObjectIdentifier: String] = [:]
    private var root: ObjectIdentifier?
    private var depth = 0

    init(within outer: Derivation? = nil) { (open, depth) = (outer?.open ?? [], outer?.depth ?? 0) }

    static func refusal(_ type: Any.Type, _ cause: String) -> CoreMillError {
        .invalidInput("No schema can be derived for \(type): \(cause).")
    }

    func probe<Value: Decodable>(_ type: Value.Type) throws -> Probed<Value> {
        depth += 1
        defer { depth -= 1 }
        guard depth <= 50 else { throw Self.refusal(type, "it is nested more than 50 deep") }
        guard let provider = type as? any SchemaProviding.Type else { return try derive(type) }
        // Its sample comes from a derivation of its own, so that no definition is left behind.
        let sample = open.contains(ObjectIdentifier(type)) ? nil : try? Derivation(within: self).derive(type).sample
        let schema = provider.jsonSchema
        guard depth > 1, schema.json.description.contains(#""$ref""#) else { return (schema, sample) }
        let name = name(of: type)
        define(name, as: schema.json.rebasingReferences(to: "#/$defs/" + name))
        return (.reference(name), sample)
    }

    private func derive<Value: Decodable>(_ type: Value.Type) throws -> Probed<Value> {
        if let (schema, sample) = try known(type) { return (schema, sample as? Value) }
        let id = ObjectIdentifier(type)
        if open.contains(id) { return (.reference(id == root ? nil : name(of: type)), nil) }
        if depth == 1 { root = id }
        open.append(id)
        defer { open.removeLast() }
        let decoder = ProbingDecoder(derivation: self)
        let sample: Value
        do {
            sample = try Value(from: decoder)
        } catch let error where !(error is CoreMillError) {
            throw Self.refusal(type, "make it CaseIterable if it is a plain enum, or else SchemaProviding")
        }
        let schema = decoder.single ?? .object(decoder.properties, optional: decoder.optional)
        guard let name = names[id] else { return (schema, sample) }
        define(name, as: schema.json)
        return (.reference(name), sample)
    }

    private func name(of type: Any.Type) -> String {
        let plain = "\(type)".filter { $0.isASCII && ($0.isLetter || $0.isNumber) }
        let name = names[ObjectIdentifier(type)] ?? (names.values.contains(plain) ? "\(plain)_\(names.count)" : plain)
        names[ObjectIdentifier(type)] = name
        return name
    }

    private func define(_ name: String, as schema: JSONValue) {
        if !definitions.contains(where: { $0.key == name }) { definitions.append((name, schema)) }
    }

    /// Returns the schema and a sample of a type that needs no decoding to find them.
    private func known(_ type: any Decodable.Type) throws -> (JSONSchema, Any)? {
        switch type {
        case is String.Type: return (.string(), "")
        case is Bool.Type: return (.boolean, false)
        case is Double.Type: return (.number(), 0.0)
        case is Float.Type: return (.number(minimum: -1e18, maximum: 1e18), Float(0))
        case is Decimal.Type: return (.number(minimum: -1e18, maximum: 1e18), Decimal(0))
        case is JSONValue.Type: return ([:], JSONValue.null)
        case is Date.Type, is URL.Type, is UUID.Type, is Data.Type:
            throw Self.refusal(type, "a reply cannot be held to its format. Use a String, and convert that")
        case let integer as any FixedWidthInteger.Type: return Self.bounds(of: integer)
        case let wrapper as any Wrapper.Type: return try wrapped(wrapper)
        case let cases as any CaseIterable.Type: return try Self.cases(of: cases)
        default: return nil
        }
    }

    private func wrapped<Outer: Wrapper>(_: Outer.Type) throws -> (JSONSchema, Any) {
        (Outer.schema(around: try probe(Outer.Inner.self).schema), Outer.empty)
    }

    private static func bounds<Value: FixedWidthInteger>(of _: Value.Type) -> (JSONSchema, Any) {
        let (least, most) = (Int(clamping: Value.min), Int(clamping: Value.max))
        return (.integer(minimum: least == .min ? nil : least, maximum: most == .max ? nil : most), Value.zero)
    }

    private static func cases<Value: CaseIterable>(of _: Value.Type) throws -> (JSONSchema, Any)? {
        let encodable = Value.allCases.compactMap {
            $0 as? any Encodable ?? ($0 as? any RawRepresentable)?.rawValue as? any Encodable
        }
        guard !encodable.isEmpty, let first = Value.allCases.first else { return nil }
        return (.enumeration(try encodable.map { try JSONValue(encoding: $0) }), first)
    }
}

/// A generic type of the standard library, whose schema follows from that of what it holds.
private protocol Wrapper {
    associatedtype Inner: Decodable
    static var empty: Self { get }
    static func schema(around inner: JSONSchema) -> JSONSchema
}

extension Optional: Wrapper where Wrapped: Decodable {
    fileprivate typealias Inner = Wrapped
    fileprivate static var empty: Self { nil }
    fileprivate static func schema(around inner: JSONSchema) -> JSONSchema { .anyOf([inner, .null]) }
}

extension Array: Wrapper where Element: Decodable {
    fileprivate typealias Inner = Element
    fileprivate static var empty: Self { [] }
    fileprivate static func schema(around inner: JSONSchema) -> JSONSchema { .array(of: inner) }
}

extension Set: Wrapper where Element: Decodable {
    fileprivate typealias Inner = Element
    fileprivate static var empty: Self { [] }
    fileprivate static func schema(around inner: JSONSchema) -> JSONSchema { .array(of: inner) }
}

extension Dictionary: Wrapper where Key == String, Value: Decodable {
    fileprivate typealias Inner = Value
    fileprivate static var empty: Self { [:] }
    fileprivate static func schema(around inner: JSONSchema) -> JSONSchema { .dictionary(of: inner) }
}

/// Answers one type's `init(from:)` with samples, and notes what it asked for.
private final class ProbingDecoder: Decoder, SingleValueDecodingContainer {
    /// The type decodes in a way that a sample cannot stand for.
    struct Opaque: Error {}

    let derivation: Derivation
    var single: JSONSchema?
    var properties: [(key: String, value: JSONValue)] = []
    var optional: Set<String> = []
    var codingPath: [any CodingKey] { [] }
    var userInfo: [CodingUserInfoKey: Any] { [:] }

    init(derivation: Derivation) { self.derivation = derivation }

    func container<Key: CodingKey>(keyedBy: Key.Type) -> KeyedDecodingContainer<Key> { .init(Keyed(decoder: self)) }
    func unkeyedContainer() throws -> any UnkeyedDecodingContainer { throw Opaque() }
    func singleValueContainer() -> any SingleValueDecodingContainer { self }
    func decodeNil() -> Bool { false }

    func decode<Value: Decodable>(_ type: Value.Type) throws -> Value {
        guard case (let schema, let sample?) = try derivation.probe(type) else { throw Opaque() }
        single = schema
        return sample
    }

    struct Keyed<Key: CodingKey>: KeyedDecodingContainerProtocol {
        let decoder: ProbingDecoder
        var codingPath: [any CodingKey] { [] }
        var allKeys: [Key] { [] }

        func contains(_ key: Key) -> Bool { true }

        /// `decodeIfPresent` asks this first.
        func decodeNil(forKey key: Key) -> Bool {
            decoder.optional.insert(key.stringValue)
            return false
        }

        private func note<Value: Decodable>(_ type: Value.Type, as key: Key) throws -> Value? {
            let (schema, sample) = try decoder.derivation.probe(type)
            let isOptional = decoder.optional.contains(key.stringValue)
            decoder.properties.removeAll { $0.key == key.stringValue }
            decoder.properties.append((key.stringValue, (isOptional ? .anyOf([schema, .null]) : schema).json))
            return sample
        }

        func decode<Value: Decodable>(_ type: Value.Type, forKey key: Key) throws -> Value {
            guard let sample = try note(type, as: key) else { throw Opaque() }
            return sample
        }

        func decodeIfPresent<Value: Decodable>(_ type: Value.Type, forKey key: Key) throws -> Value? {
            decoder.optional.insert(key.stringValue)
            return try note(type, as: key)
        }

        func nestedContainer<Inner: CodingKey>(keyedBy: Inner.Type, forKey: Key) throws -> KeyedDecodingContainer<Inner>
        {
            throw Opaque()
        }
        func nestedUnkeyedContainer(forKey: Key) throws -> any UnkeyedDecodingContainer { throw Opaque() }
        func superDecoder() throws -> any Decoder { throw Opaque() }
        func superDecoder(forKey: Key) throws -> any Decoder { throw Opaque() }
    }
}

extension JSONValue {
    /// Returns this schema as it reads when it is moved to `place` in another.
    fileprivate func rebasingReferences(to place: String) -> JSONValue {
        if let items { return .array(items.map { $0.rebasingReferences(to: place) }) }
        guard let members else { return self }
        return .object(
            members.map { key, value in
                guard key == "$ref", let target = value.stringValue, target.hasPrefix("#") else {
                    return (key, value.rebasingReferences(to: place))
                }
                return (key, .string(place + target.dropFirst()))
            })
    }
}
