import CoreML
import CoreMill
import Foundation

struct UsageError: Error {
    let message: String

    init(_ message: String) { self.message = message }
}

/// A command line. Each option is taken out as it is read, so that `finish` can refuse what is left.
struct Arguments {
    private static let switches = [
        "--as-text", "--raw", "--json", "--help", "--normalize", "--no-normalize", "--truncate", "--translate",
        "--word-times", "--markdown",
        "--timestamps", "--no-timestamps", "--fallback", "--no-fallback", "--carry-text", "--split-sentences",
        "--no-split-sentences", "--no-translate", "--speculate", "--no-speculate",
        "--vad", "--no-vad", "--live", "--keep-up", "--no-keep-up",
    ]

    private var words: [String] = []
    private var options: [(name: String, value: String)] = []

    init(_ given: some Sequence<String>) throws {
        var rest = given.makeIterator()
        while let word = rest.next() {
            let word = ["-h": "--help", "-o": "--output"][word] ?? word
            let parts = word.split(separator: "=", maxSplits: 1, omittingEmptySubsequences: false).map(String.init)
            if word == "--" {
                words += IteratorSequence(rest)
                return
            } else if !word.hasPrefix("--") {
                words.append(word)
            } else if let value = parts.dropFirst().first ?? (Self.switches.contains(word) ? "" : rest.next()) {
                options.append((parts[0], value))
            } else {
                throw UsageError("\(word) needs a value.")
            }
        }
    }

    mutating func word(_ meaning: String) throws -> String {
        guard !words.isEmpty else { throw UsageError("\(meaning) is missing.") }
        return words.removeFirst()
    }

    /// All but the first, which names the bundle unless `--hub` does.
    mutating func wordsAfterBundle() -> [String] {
        let own = words.dropFirst(options.contains { $0.name == "--hub" } ? 0 : 1)
        words.removeLast(own.count)
        return Array(own)
    }

    mutating func all<Value>(_ name: String, _ convert: (String) -> Value?) throws -> [Value] {
        defer { options.removeAll { $0.name == name } }
        return try options.filter { $0.name == name }.map { option in
            guard let value = convert(option.value) else { throw UsageError("\(name) cannot be \"\(option.value)\".") }
            return value
        }
    }

    mutating func value<Value: LosslessStringConvertible>(_ name: String, as: Value.Type = Value.self) throws -> Value?
    {
        try all(name, Value.init).last
    }

    mutating func has(_ name: String) throws -> Bool { try value(name, as: String.self) != nil }

    /// For a pair such as `--fallback` and `--no-fallback`.
    mutating func choice(_ name: String) throws -> Bool? {
        let (on, off) = try (has("--\(name)"), has("--no-\(name)"))
        return on || off ? !off : nil
    }

    func finish() throws {
        if let extra = options.first?.name ?? words.first { throw UsageError("This command does not take \(extra).") }
    }
}

extension Arguments {
    mutating func prompt() throws -> Prompt {
        let files = try all("--prompt-file") { try? String(contentsOfFile: $0, encoding: .utf8) }
        let (texts, system) = (try all("--prompt") { $0 } + files, try value("--system", as: String.self))
        guard texts.count == 1 else { throw UsageError("Give one of --prompt and --prompt-file.") }
        let pictures = try all("--image") { $0 }.map(Inputs.picture)
        guard try has("--raw") else {
            return .messages((system.map { [.system($0)] } ?? []) + [.user(texts[0], pictures: pictures)])
        }
        guard system == nil, pictures.isEmpty else {
            throw UsageError("A raw prompt takes no system message or image.")
        }
        return .raw(texts[0])
    }

    mutating func generationOptions() throws -> GenerationOptions {
        var options = try GenerationOptions(
            maxTokens: value("--max-tokens"), temperature: value("--temperature") ?? 0, topK: value("--top-k"),
            topP: value("--top-p") ?? 1, seed: value("--seed"), stop: all("--stop") { $0 })
        options.minP = try value("--min-p") ?? 0
        options.repetitionPenalty = try value("--repetition-penalty") ?? 1
        options.presencePenalty = try value("--presence-penalty") ?? 0
        options.frequencyPenalty = try value("--frequency-penalty") ?? 0
        let endIDs = try all("--end-id") { Int($0) }
        options.endIDs = endIDs.isEmpty ? nil : Set(endIDs)
        options.jsonSchema = try all("--json-schema") { $0 }.last.map { JSONSchema(try Inputs.json($0)) }
        let variables = try all("--template-var") { text in
            text.firstIndex(of: "=").map { (String(text[..<$0]), String(text[$0...].dropFirst())) }
        }
        for (name, text) in variables { options.templateVariables[name] = JSONValue(parsing: text) ?? .string(text) }
        return options
    }

    mutating func configuration() throws -> ModelBundle.Configuration {
        let units: [String: MLComputeUnits] = [
            "all": .all, "cpu-and-ne": .cpuAndNeuralEngine, "cpu-and-gpu": .cpuAndGPU, "cpu-only": .cpuOnly,
        ]
        var configuration = ModelBundle.Configuration()
        if let chosen = try all("--compute-units", { units[$0] }).last { configuration.computeUnits = chosen }
        if let folder = try value("--storage", as: String.self) { configuration.storage = URL(fileURLWithPath: folder) }
        configuration.loadsInBackground = false  // so that a command's rounding never depends on timing
        return configuration
    }

    /// Reads the reply's options, and then loads the bundle and any draft. It is the last to be read.
    mutating func bundleWithOptions() async throws -> (ModelBundle, GenerationOptions) {
        var (options, copy) = (try generationOptions(), self)
        let draft = try value("--draft", as: String.self).map { URL(fileURLWithPath: $0) }
        options.speculates = try choice("speculate") ?? true
        let bundle = try await bundle()
        if let draft { options.draft = try await .load(contentsOf: draft, configuration: copy.configuration()) }
        return (bundle, options)
    }

    /// The last to be read: it refuses what is left, before the slow work starts.
    mutating func bundle() async throws -> ModelBundle {
        let configuration = try configuration()
        let (hubID, endpoint) = (try value("--hub", as: String.self), try all("--endpoint") { URL(string: $0) }.last)
        let folder = try hubID ?? word("BUNDLE")
        try finish()
        guard let hubID else {
            return try await .load(contentsOf: URL(fileURLWithPath: folder), configuration: configuration)
        }
        var repository = HubRepository(hubID, token: ProcessInfo.processInfo.environment["HF_TOKEN"])
        repository.endpoint = endpoint ?? repository.endpoint
        return try await .load(repository, configuration: configuration)
    }
}
