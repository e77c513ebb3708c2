import CoreML
import Foundation

/// How fast a text bundle loads and runs on this device, as one row of a table that others can be added to.
public struct SpeedReport: Sendable, Equatable {
    /// The seconds that compiling and loading take, with nothing kept from before.
    public var firstLoad: Double
    /// The seconds that loading takes after that.
    public var laterLoad: Double
    /// The prompt's tokens a second.
    public var prefillRate: Double
    /// The reply's tokens a second, with no proposals.
    public var decodeRate: Double
    /// The tokens that a step gives with prompt lookup, as the model corrects a short text.
    public var tokensPerStep: Double
    /// The most bytes that the process has had resident. The system may hold more for the Neural Engine.
    public var peakMemory: Int
    /// The columns that describe the device and the bundle.
    private let described: JSONValue

    /// The row by column, in order. A value that is not known is null.
    public var json: JSONValue {
        let note = String(format: "%.2f tokens a step on an edit; peak %d MB", tokensPerStep, peakMemory / 1_000_000)
        let measured: [(key: String, value: JSONValue)] = [
            ("decode_tok_s", Self.rounded(decodeRate)), ("prefill_tok_s", Self.rounded(prefillRate)),
            ("first_load_s", Self.rounded(firstLoad)), ("later_load_s", Self.rounded(laterLoad)), ("in_fit", .null),
            ("source", "CoreMill's SpeedReport"), ("note", .string(note)),
        ]
        return .object((described.members ?? []) + measured)
    }

    /// The names of the columns and the row, as two lines of CSV.
    public var csv: String {
        let columns = json.members ?? []
        let cells = columns.map { column -> String in
            guard case .string(let text) = column.value else { return column.value == .null ? "" : "\(column.value)" }
            let needsQuotes = text.contains { $0 == "," || $0 == "\"" || $0.isNewline }
            return needsQuotes ? "\"\(text.replacingOccurrences(of: "\"", with: "\"\""))\"" : text
        }
        return [columns.map(\.key), cells].map { $0.joined(separator: ",") + "\n" }.joined()
    }

    private static func rounded(_ value: Double?) -> JSONValue {
        guard let value, value.isFinite else { return .null }
        return .number(Double(String(format: "%.4g", value)) ?? value)
    }

    private static let request = """
        Correct the spelling, and change nothing else.

        The night train leaves at ten and reaches the coast befor dawn. Blankets are handed out after the first stop, \
        and breakfast is served in the rear carrige an hour before arrival. Passengers who leave at an earlier station \
        should tell the guard, who will wake them in good time.
        """

    /// Compiles the bundle in `folder` anew, loads it twice and generates with it. That can take minutes.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public static func measure(contentsOf folder: URL, configuration: ModelBundle.Configuration = .init()) async throws
        -> SpeedReport
    {
        var configuration = configuration
        configuration.storage = FileManager.default.temporaryDirectory.appendingPathComponent(UUID().uuidString)
        configuration.loadsInBackground = false
        defer { try? FileManager.default.removeItem(at: configuration.storage) }
        var started = ContinuousClock.now
        _ = try await ModelBundle.load(contentsOf: folder, configuration: configuration)
        let firstLoad = (.now - started) / .seconds(1)
        started = .now
        let bundle = try await ModelBundle.load(contentsOf: folder, configuration: configuration)
        let laterLoad = (.now - started) / .seconds(1)

        // Both phases stay within the shortest length, and no prompt starts as the one before.
        let room = bundle.runner.ladder.first ?? bundle.contextLength
        let text = try bundle.encode(.raw(request))
        func prompt(from first: Int) -> [Int] { (0..<min(256, room / 2)).map { text[(first + $0) % text.count] } }
        var plain = GenerationOptions(maxTokens: 2)
        (plain.speculates, plain.endIDs) = (false, [])
        _ = try await bundle.generate(.tokens(prompt(from: 1)), options: plain)  // a first call is slower
        plain.maxTokens = max(2, min(64, room / 2))
        let timed = try await bundle.generate(.tokens(prompt(from: 0)), options: plain)

        let asked = bundle.manifest.text.chatTemplate == nil ? text : try bundle.encode(.messages([.user(request)]))
        let kept = Array(asked.suffix(bundle.contextLength * 3 / 4))
        let edited = try await bundle.generate(.tokens(kept), options: .init(maxTokens: 64))
        var usage = rusage()
        #if canImport(Darwin)
            let (unit, process) = (1, RUSAGE_SELF)
        #else
            let (unit, process) = (1024, RUSAGE_SELF.rawValue)
        #endif
        getrusage(process, &usage)
        let prefillSeconds: Double = timed.promptDuration / Duration.seconds(1)
        let decodeSeconds: Double = timed.decodeDuration / Duration.seconds(1)
        return SpeedReport(
            firstLoad: firstLoad, laterLoad: laterLoad,
            prefillRate: Double(timed.promptTokens - timed.cachedTokens) / prefillSeconds,
            decodeRate: Double(timed.tokens.count - 1) / decodeSeconds,
            tokensPerStep: Double(edited.tokens.count) / Double(edited.steps), peakMemory: usage.ru_maxrss * unit,
            described: try describe(bundle.manifest, at: room, on: configuration.computeUnits))
    }

    private static func describe(_ manifest: Manifest, at context: Int, on units: MLComputeUnits) throws -> JSONValue {
        let (size, decode) = (manifest.stepSize ?? [:], try manifest.plan(named: "decode"))
        func millions(_ keys: String...) -> JSONValue {
            rounded(size.isEmpty ? nil : keys.reduce(0) { $0 + size[$1, default: 0] } / 1e6)
        }
        func bits(_ part: String) -> JSONValue {
            rounded(size["\(part)_bytes"].map { 8 * $0 / size["\(part)_weights", default: 0] })
        }
        let model = manifest.source?.model ?? ""  // an older bundle may name a path, and the row is for sharing
        let hasState = try decode.calls.contains { try !(manifest.function($0).states ?? []).isEmpty }
        let names: [MLComputeUnits: String] = [
            .cpuOnly: "cpu-only", .cpuAndGPU: "cpu-and-gpu", .cpuAndNeuralEngine: "cpu-and-ne",
        ]
        #if os(macOS)
            let (device, chip, runtime) = (system("hw.model"), system("machdep.cpu.brand_string"), "Core ML")
        #elseif canImport(Darwin)
            let (device, chip, runtime) = (system("hw.machine"), JSONValue.null, "Core ML")
        #else
            let (device, chip, runtime) = (JSONValue.string("Linux"), JSONValue.null, "a stand-in for Core ML")
        #endif
        let columns: [(key: String, value: JSONValue)] = [
            ("device", device), ("chip", chip), ("runtime", .string(runtime)), ("unit", .string(names[units] ?? "all")),
            ("model", .string(model.hasPrefix("/") ? "a local folder" : model)),
            ("shape", .string(manifest.source?.architecture ?? "")),
            ("layer_weights_M", millions("layer_weights")), ("head_weights_M", millions("head_weights")),
            ("bits", bits("layer")), ("head_bits", bits("head")), ("context", .integer(context)),
            ("step_tokens", .integer(decode.tokens)), ("calls", .integer(decode.calls.count)),
            ("cache", .string(hasState ? "state" : "io")), ("weight_MB", millions("layer_bytes", "head_bytes")),
            ("attention_MB", millions("attention_bytes")),
            ("cache_MB", rounded(manifest.memory?.first.map { Double($0.cache) / 1e6 })),
        ]
        return .object(columns)
    }

    #if canImport(Darwin)
        private static func system(_ key: String) -> JSONValue {
            var (bytes, size) = ([UInt8](repeating: 0, count: 128), 128)
            guard sysctlbyname(key, &bytes, &size, nil, 0) == 0 else { return .null }
            return .string(String(decoding: bytes.prefix { $0 != 0 }, as: UTF8.self))
        }
    #endif
}
