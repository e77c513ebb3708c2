import Foundation

/// `coremill.json`, as docs/reference/bundle-format.md specifies it.
struct Manifest: Decodable, Sendable {
    static let fileName = "coremill.json"
    static let newestFormat = 3

    struct Port: Decodable, Sendable {
        let name: String
        let type: Scalar
        let shape: [Int]
        let role: Role
        let otherShapes: [[Int]]?

        enum CodingKeys: String, CodingKey {
            case name, type, shape, role
            case otherShapes = "other_shapes"
        }

        /// Returns the one among the port's enumerated shapes that holds `tokens` tokens.
        func shape(forTokens tokens: Int) -> [Int] {
            let fitting = otherShapes?.first { other in zip(other, shape).contains { $0 == tokens && $0 != $1 } }
            return fitting ?? shape
        }
    }

    struct State: Decodable, Hashable, Sendable {
        let name: String
        let shape: [Int]
    }

    struct Function: Decodable, Sendable {
        let name: String
        let inputs: [Port]
        let outputs: [Port]
        let states: [State]?
    }

    struct Package: Decodable, Sendable {
        let path: String
        let functions: [Function]
    }

    struct Call: Decodable, Hashable, Sendable {
        let package: String
        let function: String
    }

    struct Plan: Decodable, Sendable {
        let tokens: Int
        let calls: [Call]
        let wholePrompt: Bool?
        let context: Int?
        let caches: [String: Int]?
        let phase: String?
        let fullBlocks: Bool?

        enum CodingKeys: String, CodingKey {
            case tokens, calls, context, caches, phase
            case wholePrompt = "whole_prompt"
            case fullBlocks = "full_blocks"
        }
    }

    struct Table: Decodable, Sendable {
        struct Piece: Decodable, Sendable {
            let package: String
            let rows: Int
            let type: String
            let values: Int
            let palettes: Int?
            let group: Int?
            let rowScales: Int?
            let columnScales: Int?

            enum CodingKeys: String, CodingKey {
                case package, rows, type, values, palettes, group
                case rowScales = "row_scales"
                case columnScales = "column_scales"
            }
        }

        let file: String?
        let key: String?
        let pieces: [Piece]?
        let shape: [Int]
        let scale: Double?
        let bits: Int?
    }

    struct SamplingDefaults: Decodable, Sendable {
        let temperature: Double?
        let topK: Int?
        let topP: Double?
        let minP: Double?
        let repetitionPenalty: Double?

        enum CodingKeys: String, CodingKey {
            case temperature
            case topK = "top_k"
            case topP = "top_p"
            case minP = "min_p"
            case repetitionPenalty = "repetition_penalty"
        }
    }

    struct Text: Decodable, Sendable {
        let tokenizer: String?
        let chatTemplate: String?
        let specialTokens: [String: String]?
        let startID: Int?
        let endIDs: [Int]?
        let sampling: SamplingDefaults?
        /// The names of the forms in which the model writes tool calls and thinking.
        let callFormat, thinkingFormat: String?
        /// Added tokens that the chat template writes, and that a user's text must not spell.
        let templateIDs: [Int]?
        let promptTest: PromptTest?

        enum CodingKeys: String, CodingKey {
            case tokenizer, sampling
            case chatTemplate = "chat_template"
            case specialTokens = "special_tokens"
            case startID = "start_id"
            case endIDs = "end_ids"
            case callFormat = "call_format"
            case thinkingFormat = "thinking_format"
            case templateIDs = "template_ids"
            case promptTest = "prompt_test"
        }
    }

    struct Source: Decodable, Sendable {
        let model: String
        let architecture: String?
    }

    struct File: Decodable, Sendable {
        let size: Int
        let sha256: String
    }

    struct SelfTest: Decodable, Sendable {
        let ids: [Int]
        let start: Int
        let topIDs: [[Int]]
        let topLogits: [[Float]]
        let tolerance: Double

        enum CodingKeys: String, CodingKey {
            case ids, start, tolerance
            case topIDs = "top_ids"
            case topLogits = "top_logits"
        }
    }

    let pipeline: String
    /// Folders that each hold a whole bundle, among which this one chooses.
    let routes: [String]?
    let layout: String
    let source: Source?
    let precision: Scalar?
    let context: Int
    let vocabulary: Int
    let text: Text
    let plans: [String: Plan]
    let tables: [String: Table]
    let packages: [Package]
    let files: [String: File]?
    let selfTest: SelfTest?
    let memory: [MemoryNeed]?
    /// The weights and bytes that a decode step reads, by name.
    let stepSize: [String: Double]?
    let loss: CompressionLoss?
    /// The recipe, which its own pipeline decodes. So a bad one fails only the task that needs it.
    private(set) var recipeJSON: Data?
    /// Whether the file is in an earlier format.
    private(set) var wasMigrated = false

    enum CodingKeys: String, CodingKey {
        case pipeline, routes, layout, source, precision, context, vocabulary, text, plans, tables, packages, files
        case memory, loss
        case selfTest = "self_test"
        case stepSize = "step_size"
    }

    /// Returns the plans for a phase such as "decode", one for each context length, shortest first.
    func plans(of phase: String) -> [(plan: Plan, context: Int)] {
        let own = plans.filter { $0.value.phase ?? $0.key == phase }.values
        return own.map { ($0, $0.context ?? context) }.sorted { $0.context < $1.context }
    }

    /// Refuses `subject`, such as an option, if the head gives only its argmax.
    func requireLogits(for subject: String) throws {
        let outputs = try (plans["decode"]?.calls ?? []).flatMap { try function($0).outputs }
        guard outputs.contains(where: { $0.role == .argmaxValue }) else { return }
        throw CoreMillError.unsupported(
            "\(subject) needs logits, but this bundle's head gives only their argmax, so it can only generate "
                + "greedily. Use a bundle with a whole head, as `coremill convert` makes.")
    }

    func plan(named name: String) throws -> Plan {
        guard let plan = plans[name] else {
            throw CoreMillError.damagedBundle("The manifest's recipe needs the plan \(name), which it lacks.")
        }
        return plan
    }

    func function(_ call: Call) throws -> Function {
        let package = packages.first { $0.path == call.package }
        guard let function = package?.functions.first(where: { $0.name == call.function }) else {
            throw CoreMillError.damagedBundle(
                "The manifest calls \(call.function) of \(call.package), but does not list it.")
        }
        return function
    }
}

extension Manifest {
    private struct Version: Decodable {
        let number: Int

        enum CodingKeys: String, CodingKey {
            case number = "format_version"
        }
    }

    /// Decodes a manifest. Refuses a newer format, and any size or path that later code could not safely use.
    init(json: Data, origin: String) throws {
        do {
            let version = try JSONDecoder().decode(Version.self, from: json).number
            guard version <= Self.newestFormat else {
                throw CoreMillError.unsupported(
                    "\(origin) is in format version \(version), and this CoreMill reads up to \(Self.newestFormat). "
                        + "Upgrade CoreMill.")
            }
            var fields = try JSONSerialization.jsonObject(with: json) as? [String: Any] ?? [:]
            let isOld = version < Self.newestFormat
            if isOld { OldFormats.migrate(&fields) }
            self = try JSONDecoder().decode(
                Self.self, from: isOld ? JSONSerialization.data(withJSONObject: fields) : json)
            recipeJSON = try (fields["recipe"] as? [String: Any]).map { try JSONSerialization.data(withJSONObject: $0) }
            wasMigrated = isOld
        } catch let error where !(error is CoreMillError) {
            let cause = (error as? DecodingError)?.place ?? error.localizedDescription
            throw CoreMillError.damagedBundle("\(origin) is not a valid manifest: \(cause).")
        }
        let functions = packages.flatMap(\.functions)
        let shapes = functions.flatMap { $0.inputs + $0.outputs }.flatMap { [$0.shape] + ($0.otherShapes ?? []) }
        let lengths = [context] + plans.values.flatMap { [$0.tokens, $0.context ?? 1] }
        guard (shapes + tables.values.map(\.shape)).allSatisfy({ elementCount(of: $0) != nil }),
            lengths.allSatisfy((1...1 << 18).contains), (0...1 << 24).contains(vocabulary),
            (files ?? [:]).values.allSatisfy({ (0...1 << 40).contains($0.size) })
        else { throw CoreMillError.damagedBundle("\(origin) has a size that no model has.") }
        let tablePaths = tables.values.flatMap { [$0.file ?? "x"] + ($0.pieces ?? []).map(\.package) }
        var paths = packages.map(\.path) + tablePaths + (files ?? [:]).keys
        paths += [text.tokenizer ?? "x"] + (routes ?? [])
        if let path = paths.first(where: { !Self.staysInside($0) }) {
            throw CoreMillError.damagedBundle("\(origin) names \"\(path)\", which is not a path inside the bundle.")
        }
    }

    static func staysInside(_ path: String) -> Bool {
        !path.utf8.contains(0) && path.components(separatedBy: "/").allSatisfy { !["", ".", ".."].contains($0) }
    }
}

/// Counts a shape's elements. Returns nil for a shape that is empty, has an empty axis, or is absurdly large.
func elementCount(of shape: [Int]) -> Int? {
    let count = shape.reduce(1.0) { $0 * Double($1) }
    return !shape.isEmpty && shape.allSatisfy { $0 > 0 } && count <= 0x1p36 ? Int(count) : nil
}

extension DecodingError {
    /// Where the JSON is wrong, and how.
    var place: String {
        switch self {
        case .keyNotFound(let key, let context):
            "\((context.codingPath + [key]).map(\.stringValue).joined(separator: ".")) is missing"
        case .typeMismatch(_, let context), .valueNotFound(_, let context), .dataCorrupted(let context):
            "\(context.codingPath.map(\.stringValue).joined(separator: ".")) (\(context.debugDescription))"
        @unknown default: localizedDescription
        }
    }
}
