import Foundation
import Synchronization
import Testing

@testable import CoreMill

/// What `tests/swift/fixtures.py` writes. It runs in the interpreter that `COREMILL_PYTHON` names, and only
/// if the Python sources have changed since the last time.
struct Fixtures: Decodable {
    struct Reply: Decodable {
        let prompt: [Int]
        let tokens: [Int]
        let stop: String
        let step: Int
        let logits: [[Float]]
    }

    struct Sample: Decodable {
        let seed: UInt64
        let tokens: [Int]
        let text: String
        let temperature, topP, minP, repetitionPenalty, presencePenalty, frequencyPenalty: Double?
        let topK: Int?
        let logitBias: [Int: Double]?
    }

    struct Texts: Decodable {
        struct Pair: Decodable {
            let text: String
            let ids: [Int]
        }

        let kind, template: String
        let encoded, decoded: [Pair]
    }

    struct Danish: Decodable {
        let text: String
        let splits: Bool
        let utterances: [String]
    }

    struct Pixels: Decodable {
        let width, height: Int
        let bytes: [UInt8]
    }

    struct Strips: Decodable {
        let picture: Pixels
        /// Left, top, right, bottom, and 1 for an overlap.
        let strips: [[Int]]
    }

    struct Backdrop: Decodable {
        let picture: Pixels
        let rgb: [UInt8]
    }

    let danish: [Danish]
    let strips: [Strips]
    let backdrops: [Backdrop]
    let replies: [String: [Reply]]
    let samples: [Sample]
    let toolPrompt: [Int]
    let texts: [Texts]

    static let root = (0..<4).reduce(URL(fileURLWithPath: #filePath)) { url, _ in
        url.deletingLastPathComponent()
    }
    static let folder = root.appendingPathComponent(".build/fixtures")

    static let shared: Fixtures = {
        do {
            try python("-m", "tests.swift.cached_fixtures", folder.path)
            let decoder = JSONDecoder()
            decoder.keyDecodingStrategy = .convertFromSnakeCase
            return try decoder.decode(Self.self, from: Data(contentsOf: folder.appendingPathComponent("expected.json")))
        } catch {
            fatalError("Python wrote no fixtures. Run `make test-all`, or set COREMILL_PYTHON. \(error)")
        }
    }()

    static func url(_ name: String) -> URL { withExtendedLifetime(shared) { folder.appendingPathComponent(name) } }

    static func scratch() -> URL { url("scratch/\(UUID().uuidString)") }

    /// A copy of a bundle, with each `old` in its manifest replaced.
    static func copy(_ name: String, replacing old: String = "", with new: String = "") throws -> URL {
        let copy = scratch()
        try FileManager.default.createDirectory(at: url("scratch"), withIntermediateDirectories: true)
        try FileManager.default.copyItem(at: url(name), to: copy)
        let manifest = copy.appendingPathComponent("coremill.json")
        let json = try #require(JSONValue(parsing: String(contentsOf: manifest, encoding: .utf8))).description
        try #require(old.isEmpty || json.contains(old))
        try Data(json.replacingOccurrences(of: old, with: new).utf8).write(to: manifest)
        return copy
    }
}

/// Runs the interpreter that `COREMILL_PYTHON` names in the checkout, and returns what it printed.
@discardableResult
func python(_ arguments: String...) throws -> String {
    setenv("COREMILL_PYTHON", Fixtures.root.appendingPathComponent(".venv/bin/python").path, 0)
    let (process, output) = (Process(), Pipe())
    (process.executableURL, process.currentDirectoryURL) = (URL(fileURLWithPath: "/usr/bin/env"), Fixtures.root)
    (process.arguments, process.standardOutput) = ([String(cString: getenv("COREMILL_PYTHON"))] + arguments, output)
    try process.run()
    let printed = try output.fileHandleForReading.readToEnd() ?? Data()
    process.waitUntilExit()
    guard process.terminationStatus == 0 else { throw CoreMillError.invalidInput("Python failed on \(arguments).") }
    return String(decoding: printed, as: UTF8.self)
}

func load(_ name: String) async throws -> ModelBundle { try await load(Fixtures.url(name)) }

func load(_ folder: URL, storage: URL = Fixtures.scratch()) async throws -> ModelBundle {
    try await .load(contentsOf: folder, configuration: .testing(storage: storage))
}

extension ModelBundle.Configuration {
    /// Uses only the CPU, as other units are reported to hang on hosted Macs. Nothing depends on timing.
    static func testing(storage: URL = Fixtures.scratch()) -> Self {
        var configuration = Self(computeUnits: .cpuOnly, storage: storage)
        configuration.loadsInBackground = false
        return configuration
    }
}

/// Returns the text settings that a manifest of format 2 with this chat template is migrated to.
func settings(template: String) throws -> Manifest.Text {
    var manifest: [String: Any] = ["text": ["chat_template": template]]
    OldFormats.migrate(&manifest)
    return try JSONDecoder().decode(
        Manifest.Text.self, from: JSONSerialization.data(withJSONObject: manifest["text"] ?? [:]))
}

func tokenizer(_ folder: String, template: String) throws -> BundleTokenizer {
    let settings = try settings(template: template)
    return try BundleTokenizer(
        file: Fixtures.url("\(folder)/tokenizer.json"), settings: settings,
        markup: .init(replyMarks: ReplyFormat(settings).marks))
}

/// Collects values from any thread.
final class Log<Value: Sendable>: Sendable {
    private let kept = Mutex<[Value]>([])

    var values: [Value] { kept.withLock { $0 } }

    func add(_ value: Value) { kept.withLock { $0.append(value) } }
}

extension GenerationOptions {
    /// Only id 0 ends a reply, which a random model seldom chooses.
    static func tokens(_ count: Int) -> Self {
        var options = Self(maxTokens: count)
        options.endIDs = [0]
        return options
    }

    /// Makes a random model say `text`, and end.
    func saying(_ text: String, in bundle: ModelBundle) throws -> Self {
        var (options, ids) = (self, try bundle.encode(.raw(text)) + [2])
        ids.removeAll { $0 == bundle.manifest.text.startID }
        options.logitProcessors.append { [ids] scores, tokens in scores[ids[tokens.count]] = 1e4 }
        return options
    }

    func logging(to log: Log<[Float]>) -> Self {
        var options = self
        options.logitProcessors.append { scores, _ in log.add(scores) }
        return options
    }
}

/// The largest RMS error of any row, as a share of the expected values' standard deviation.
func worstError(_ ours: [[Float]], _ expected: [[Float]]) -> Float {
    guard !expected.isEmpty, ours.map(\.count) == expected.map(\.count) else { return .infinity }
    func rms(_ values: [Float]) -> Float { (values.reduce(0) { $0 + $1 * $1 } / Float(values.count)).squareRoot() }
    let all = expected.flatMap(\.self)
    let mean = all.reduce(0, +) / Float(all.count)
    return zip(ours, expected).map { rms(zip($0, $1).map(-)) }.reduce(0, max) / rms(all.map { $0 - mean })
}

func expectRefusal(
    _ phrase: String, sourceLocation: SourceLocation = #_sourceLocation, _ work: () async throws -> Any
) async {
    let error = await #expect(throws: CoreMillError.self, sourceLocation: sourceLocation) { try await work() }
    #expect(
        error?.localizedDescription.contains(phrase) == true, "\(error?.localizedDescription ?? "")",
        sourceLocation: sourceLocation)
}
