// A stand-in for the part of swift-transformers' Hub that CoreMill calls.

import Foundation
import PythonBridge

/// Unlike `String`, it tells "é" from "e" with an accent.
public struct BinaryDistinctString: Hashable, Sendable, ExpressibleByStringLiteral {
    private let value: [UInt16]

    public init(_ text: String) { value = Array(text.utf16) }
    public init(stringLiteral text: String) { self.init(text) }

    public var string: String { String(decoding: value, as: UTF16.self) }
}

public struct Config: @unchecked Sendable {
    /// Not in Hub: its JSON, in which an object is `{"keys": […], "values": […]}`, so that no two keys become one.
    public let standInJSON: Any

    fileprivate init(json: Any) { standInJSON = json }

    public init(_ value: String) { standInJSON = value }
    public init(_ value: Bool) { standInJSON = value }
    public init(_ value: [Config]) { standInJSON = value.map(\.standInJSON) }
    public init(_ value: [BinaryDistinctString: Config]) {
        standInJSON = ["keys": value.keys.map(\.string), "values": value.values.map(\.standInJSON)] as [String: Any]
    }

    public func string() -> String? { standInJSON as? String }
    public func integer() -> Int? { standInJSON as? Int }
    public func boolean(or: Bool) -> Bool { standInJSON as? Bool ?? or }
    public func array() -> [Config]? { (standInJSON as? [Any])?.map(Config.init(json:)) }
    public func array(or: [Config]) -> [Config] { array() ?? or }

    public func dictionary(or: [BinaryDistinctString: Config]) -> [BinaryDistinctString: Config] {
        guard let object = standInJSON as? [String: Any], let keys = object["keys"] as? [String],
            let values = object["values"] as? [Any]
        else { return or }
        return Dictionary(zip(keys, values).map { (BinaryDistinctString($0), Config(json: $1)) }) { $1 }
    }

    public subscript(index: BinaryDistinctString) -> Config { dictionary(or: [:])[index] ?? Config(json: NSNull()) }
}

public struct HubApi: Sendable {
    public static let shared = HubApi()

    public func configuration(fileURL: URL) throws -> Config {
        Config(json: try PythonBridge.shared.call("read_json", ["path": fileURL.path]).value as Any)
    }
}
