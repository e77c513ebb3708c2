// A stand-in for the part of swift-transformers' Tokenizers that CoreMill calls, with its habits.

import Foundation
import Hub
import PythonBridge

public protocol Tokenizer: Sendable {
    func tokenize(text: String) -> [String]
    func convertTokenToId(_ token: String) -> Int?
    func decode(tokens: [Int], skipSpecialTokens: Bool) -> String
    func convertIdToToken(_ id: Int) -> String?
}

public enum AutoTokenizer {
    public static func from(tokenizerConfig: Config, tokenizerData: Config, strict: Bool = true) throws -> Tokenizer {
        guard tokenizerConfig["tokenizer_class"].string() != nil else {
            throw BridgeError("The tokenizer class is not specified in the configuration.")
        }
        return try Bridged(tokenizerData, cleansUp: tokenizerConfig["clean_up_tokenization_spaces"].boolean(or: true))
    }
}

private struct Bridged: Tokenizer {
    private let handle: PythonBridge.Handle
    private let tokens: [Int: String]
    private let ids: [BinaryDistinctString: Int]
    private let cleansUp: Bool

    init(_ data: Config, cleansUp: Bool) throws {
        handle = try .init("load_tokenizer", ["data": data.standInJSON])
        let pairs = try PythonBridge.shared.call("vocabulary", ["tokenizer": handle.number]).value as? [[Any]] ?? []
        tokens = Dictionary(pairs.map { ($0[0] as? Int ?? 0, $0[1] as? String ?? "") }) { $1 }
        ids = Dictionary(tokens.map { (BinaryDistinctString($0.value), $0.key) }) { $1 }
        self.cleansUp = cleansUp
    }

    func tokenize(text: String) -> [String] {
        let ids = try? PythonBridge.shared.call("encode", ["tokenizer": handle.number, "text": text]).value as? [Int]
        return (ids ?? []).compactMap(convertIdToToken)
    }

    func convertTokenToId(_ token: String) -> Int? { ids[BinaryDistinctString(token)] }

    func decode(tokens: [Int], skipSpecialTokens: Bool) -> String {
        let arguments: PythonBridge.Fields = ["tokenizer": handle.number, "ids": tokens, "skip": skipSpecialTokens]
        let text = (try? PythonBridge.shared.call("decode", arguments).value as? String) ?? ""
        return cleansUp ? [".", "?", "!", ","].reduce(text) { $0.replacingOccurrences(of: " " + $1, with: $1) } : text
    }

    func convertIdToToken(_ id: Int) -> String? { tokens[id] }
}
