// A stand-in for the part of swift-jinja that CoreMill calls. `swift_jinja.py` renders, with its known differences.

import Foundation
import PythonBridge

public struct OrderedDictionary<Key: Hashable & Sendable, Value: Sendable>: Sequence, Sendable {
    private let pairs: [(key: Key, value: Value)]

    public init(_ keysAndValues: some Sequence<(Key, Value)>, uniquingKeysWith combine: (Value, Value) -> Value) {
        pairs = keysAndValues.reduce(into: []) { pairs, new in
            if let index = pairs.firstIndex(where: { $0.key == new.0 }) {
                pairs[index].value = combine(pairs[index].value, new.1)
            } else {
                pairs.append(new)
            }
        }
    }

    public func makeIterator() -> Array<(key: Key, value: Value)>.Iterator { pairs.makeIterator() }
}

public enum ObjectKey: Hashable, Sendable {
    case string(String)
    case int(Int)

    public var stringValue: String {
        switch self {
        case .string(let key): key
        case .int(let key): String(key)
        }
    }
}

public final class Environment: Sendable {}

public enum Value: Sendable {
    case null, undefined
    case boolean(Bool)
    case int(Int)
    case double(Double)
    case string(String)
    case array([Value])
    case object(OrderedDictionary<ObjectKey, Value>)
    case function(@Sendable ([Value], [String: Value], Environment) throws -> Value)

    public init(_ key: ObjectKey) {
        switch key {
        case .string(let text): self = .string(text)
        case .int(let number): self = .int(number)
        }
    }

    public var isNull: Bool { if case .null = self { true } else { false } }

    public var isUndefined: Bool { if case .undefined = self { true } else { false } }

    public var isTruthy: Bool {
        switch self {
        case .null, .undefined: false
        case .boolean(let value): value
        case .int(let value): value != 0
        case .double(let value): value != 0
        case .string(let text): !text.isEmpty
        case .array(let items): !items.isEmpty
        case .object(let pairs): pairs.contains { _ in true }
        case .function: true
        }
    }

    fileprivate var sent: [Any] {
        switch self {
        case .null: ["null", NSNull()]
        case .undefined: ["undefined", NSNull()]
        case .boolean(let value): ["boolean", value]
        case .int(let value): ["int", value]
        case .double(let value): ["double", String(value)]
        case .string(let value): ["string", " " + value]
        case .array(let values): ["array", values.map(\.sent)]
        case .object(let pairs): ["object", pairs.map { [Value($0.key).sent, $0.value.sent] as [Any] }]
        case .function: ["function", NSNull()]
        }
    }

    private var key: ObjectKey {
        if case .int(let number) = self { .int(number) } else { .string(text) }
    }

    fileprivate var text: String { if case .string(let text) = self { text } else { "" } }

    fileprivate init(received: Any) {
        let (kind, content) = ((received as? [Any])?.first as? String, (received as? [Any])?.last)
        switch kind {
        case "boolean": self = .boolean(content as? Bool ?? false)
        case "int": self = .int(content as? Int ?? 0)
        case "double": self = .double(Double(content as? String ?? "") ?? 0)
        case "string": self = .string(String(decoding: (content as? String ?? "").utf8.dropFirst(), as: UTF8.self))
        case "undefined": self = .undefined
        case "array": self = .array((content as? [Any] ?? []).map(Value.init(received:)))
        case "object":
            let pairs = (content as? [[Any]] ?? []).map {
                (Value(received: $0[0]).key, Value(received: $0[1]))
            }
            self = .object(OrderedDictionary(pairs) { $1 })
        default: self = .null
        }
    }
}

public struct Template: Sendable {
    public struct Options: Sendable {
        public var lstripBlocks: Bool
        public var trimBlocks: Bool

        public init(lstripBlocks: Bool = false, trimBlocks: Bool = false) {
            (self.lstripBlocks, self.trimBlocks) = (lstripBlocks, trimBlocks)
        }
    }

    private let source: String
    private let options: Options

    public init(_ template: String, with options: Options = .init()) throws {
        (source, self.options) = (template, options)
    }

    public func render(_ context: [String: Value], environment: Environment? = nil) throws -> String {
        let variables: [[Any]] = context.map { [Value.string($0.key).sent, $0.value.sent] }
        let arguments: PythonBridge.Fields = [
            "template": source, "context": ["object", variables] as [Any],
            "trim": options.trimBlocks, "lstrip": options.lstripBlocks,
        ]
        let reply = try PythonBridge.shared.call("render", arguments) { question in
            guard let parts = question as? [Any], case .function(let function) = context[parts[0] as? String ?? ""],
                case .array(let values) = Value(received: parts[1]), case .object(let named) = Value(received: parts[2])
            else { return ["error": "There is no such function."] }
            do {
                let keywords = Dictionary(named.map { ($0.key.stringValue, $0.value) }) { $1 }
                return ["value": try function(values, keywords, Environment()).sent]
            } catch {
                return ["error": "\(error)"]
            }
        }
        return Value(received: reply.value).text
    }
}
