import CoreMill
import Foundation

/// An example of a host, with the arguments and the JSON of the Python commands of the same names.
@main
enum Commands {
    static let usage = """
        Usage: coremill-swift COMMAND BUNDLE [OPTIONS]

        Commands:
          generate             Stream a reply to one prompt.
          chat                 Talk with the model, a line at a time. --resume FILE, --save FILE
          embed TEXT...        --file FILE, --prompt, --prompt-name, --dimensions, --[no-]normalize, --truncate
          rerank QUERY TEXT... --file FILE, --top, --prompt, --prompt-name, --truncate
          classify TEXT...     --file FILE, --truncate
          transcribe SOUND...  --language, --context-text, --[no-]translate, --word-times, --no-timestamps,
                               --no-fallback, --carry-text, --route, --temperature, --max-tokens, --no-vad,
                               --format, --aligner BUNDLE; or --live [--sample-rate, --no-keep-up] for standard input
          ocr PICTURE...       --task, --prompt, --max-tokens, --markdown
          speak TEXT -o WAV    --voice, --speaker SOUND_OR_JSON, --no-split-sentences, --max-tokens, --temperature,
                               --top-k, --top-p, --seed
          decide REQUEST       A JSON or JSON Lines file, or - for standard input. --truncate
          tokenize --file FILE The ids and decoding of each text, or list of ids, in a JSON list. --as-text
          record -o FOLDER     Save every call for `coremill diagnose`: of a prompt, or of --audio SOUND [--language].
          self-test            Replay the bundle's self-test, and exit 1 if it fails.
          bench                Time loading, prefill and decode, and print one row of a table.

        The bundle:  a folder, or --hub OWNER/NAME [--endpoint URL]; --compute-units, --storage FOLDER
        The prompt:  --prompt TEXT or --prompt-file FILE; --raw, --system TEXT, --image PICTURE, --template-var NAME=VALUE
        The reply:   --max-tokens, --stop TEXT, --end-id, --temperature, --top-k, --top-p, --min-p, --seed,
                     --repetition-penalty, --presence-penalty, --frequency-penalty, --json-schema FILE,
                     --draft BUNDLE, --no-speculate
        Results:     --json

        On Linux, a PICTURE is a binary PPM file, and a SOUND is a WAV file. Only `transcribe` resamples it.

        """

    #if os(Linux)
        static let engine = "portable"  // behind the stand-in for Core ML
    #else
        static let engine = "coreml"
    #endif

    static func main() async {
        do {
            var arguments = try Arguments(CommandLine.arguments.dropFirst())
            if try arguments.has("--help") { return Console.say(usage) }
            switch try arguments.word("COMMAND") {
            case "generate": try await generate(&arguments)
            case "chat": try await chat(&arguments)
            case "embed": try await embed(&arguments)
            case "rerank": try await rerank(&arguments)
            case "classify": try await classify(&arguments)
            case "transcribe": try await transcribe(&arguments)
            case "ocr": try await ocr(&arguments)
            case "speak": try await speak(&arguments)
            case "decide": try await decide(&arguments)
            case "tokenize": try tokenize(&arguments)
            case "record": try await record(&arguments)
            case "self-test": try await selfTest(&arguments)
            case "bench": try await bench(&arguments)
            case let other: throw UsageError("There is no command \(other).")
            }
        } catch let error as UsageError {
            Console.note("Error: \(error.message) See coremill-swift --help.")
            exit(2)
        } catch {
            Console.note("Error: \(error.localizedDescription)")
            exit(2)
        }
    }

    static func show(_ stream: TextStream) async throws -> Generation {
        for try await piece in stream { Console.sayText(piece) }
        Console.say("\n")
        return try await stream.result()
    }

    static func generate(_ arguments: inout Arguments) async throws {
        let (prompt, asJSON) = try (arguments.prompt(), arguments.has("--json"))
        let (bundle, options) = try await arguments.bundleWithOptions()
        let stream = bundle.stream(prompt, options: options)
        let reply = try await asJSON ? stream.result() : show(stream)
        if asJSON { Console.say("\(reply.json)\n") }
    }

    static func chat(_ arguments: inout Arguments) async throws {
        let system = try arguments.value("--system", as: String.self)
        let (source, target) = try (
            arguments.value("--resume", as: String.self), arguments.value("--save", as: String.self)
        )
        guard system == nil || source == nil else { throw UsageError("A resumed chat has its own --system message.") }
        let asJSON = try arguments.has("--json")
        if let target { _ = try Output(target, inputs: []) }
        let (bundle, options) = try await arguments.bundleWithOptions()
        var chat = bundle.makeChat(system: system, options: options)
        if let source { chat = try await bundle.resumeChat(from: URL(fileURLWithPath: source), options: options) }
        let losses: [Chat.Resumption: String] = [.otherBundle: "was saved with another bundle", .damaged: "is damaged"]
        if let cause = chat.resumption.flatMap({ losses[$0] }) {
            Console.note("\(source ?? "") \(cause). Its history is kept, and is read again.")
        }
        func save() async throws {
            if let target { try await chat.save(to: URL(fileURLWithPath: target)) }
        }
        var droppedBefore = 0
        while let line = readLine() {
            do {
                let reply = try await asJSON ? chat.send(line) : show(chat.stream(line))
                if asJSON { Console.say("\(reply.json)\n") }
                try await save()
                let dropped = reply.droppedMessages
                if dropped > droppedBefore {
                    Console.note("The context is full, so the oldest \(dropped) messages have left the prompt.")
                }
                droppedBefore = dropped
            } catch let error as CoreMillError {
                guard case .contextFull = error else { throw error }
                Console.note(error.localizedDescription)
            }
        }
        if chat.messages.allSatisfy({ $0.role == .system }) { try await save() }
    }

    static func record(_ arguments: inout Arguments) async throws {
        let (audio, count) = try (arguments.value("--audio", as: String.self), arguments.value("--max-tokens") ?? 4)
        guard let folder = try arguments.value("--output", as: String.self) else { throw UsageError("-o is missing.") }
        if let samples = try audio.map({ try Inputs.sound($0) }) {
            let language = try arguments.value("--language", as: String.self)
            try await arguments.bundle().record(
                transcribing: samples, language: language, to: URL(fileURLWithPath: folder), maxTokens: count)
        } else {
            let prompt = try arguments.prompt()
            try await arguments.bundle().record(prompt, to: URL(fileURLWithPath: folder), maxTokens: count)
        }
        Console.say("Saved in \(folder), from the \(engine) engine.\n")
    }

    static func bench(_ arguments: inout Arguments) async throws {
        let (configuration, asJSON) = try (arguments.configuration(), arguments.has("--json"))
        let folder = URL(fileURLWithPath: try arguments.word("BUNDLE"))
        try arguments.finish()
        let report = try await SpeedReport.measure(contentsOf: folder, configuration: configuration)
        Console.say(asJSON ? "\(report.json)\n" : report.csv)
    }

    static func selfTest(_ arguments: inout Arguments) async throws {
        let result = try await arguments.bundle().selfTest()
        let figures = String(format: "%.3g, and may be %.3g", result.errors.max() ?? 0, result.tolerance)
        let logits = result.errors.isEmpty ? "the bundle stores only prompts" : "the worst error is \(figures)"
        Console.say("\(result.passed ? "Passed" : "Failed") on the \(engine) engine: \(logits).\n")
        for fault in result.promptFaults { Console.say(fault + "\n") }
        if !result.passed { exit(1) }
    }
}
