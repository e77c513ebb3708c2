import Foundation

/// How fast a text bundle loads and runs on this device, as one row of a table that others can be added to.
public struct SpeedReport: Sendable, Codable, Equatable {
    /// The device's model, and its system.
    public var device: String
    /// The bundle's folder name, and the compute units.
    public var bundle: String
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

    /// The heading of a Markdown table of rows.
    public static let heading = """
        | Device | Bundle | First load, s | Later load, s | Prefill, tokens/s | Decode, tokens/s | Tokens a step | Peak, MB |
        |---|---|---|---|---|---|---|---|
        """

    /// The figures as a row of a Markdown table.
    public var row: String {
        let figures = [firstLoad, laterLoad, prefillRate, decodeRate, tokensPerStep]
        let cells = [device, bundle] + figures.map { String(format: $0 < 10 ? "%.2f" : "%.0f", $0) }
        return "| \(cells.joined(separator: " | ")) | \(peakMemory / 1_000_000) |"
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
        return SpeedReport(
            device: deviceName, bundle: "\(folder.lastPathComponent), \(name(of: configuration))", firstLoad: firstLoad,
            laterLoad: laterLoad,
            prefillRate: Double(timed.promptTokens - timed.cachedTokens) / (timed.promptDuration / .seconds(1)),
            decodeRate: Double(timed.tokens.count - 1) / (timed.decodeDuration / .seconds(1)),
            tokensPerStep: Double(edited.tokens.count) / Double(edited.steps), peakMemory: usage.ru_maxrss * unit)
    }

    private static func name(of configuration: ModelBundle.Configuration) -> String {
        switch configuration.computeUnits {
        case .cpuOnly: "cpu-only"
        case .cpuAndGPU: "cpu-and-gpu"
        case .cpuAndNeuralEngine: "cpu-and-ne"
        default: "all"
        }
    }

    private static var deviceName: String {
        #if canImport(Darwin)
            #if os(macOS)
                let key = "hw.model"
            #else
                let key = "hw.machine"
            #endif
            var (bytes, size) = ([UInt8](repeating: 0, count: 64), 64)
            sysctlbyname(key, &bytes, &size, nil, 0)
            let model = String(decoding: bytes.prefix { $0 != 0 }, as: UTF8.self)
            return "\(model), \(ProcessInfo.processInfo.operatingSystemVersionString)"
        #else
            "Linux, the interpreter behind a stand-in for Core ML"
        #endif
    }
}
