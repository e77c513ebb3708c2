import CoreMill
import Foundation

/// An example of a host, with the arguments and the JSON of the Python commands of the same names.
@main
enum Commands {
    static let usage = """
        Usage: coremill-swift COMMAND BUNDLE [OPTIONS]

        Commands:
          generate             Stream a reply to one prompt.
          chat                 Talk with the model, a line at a time.
          embed TEXT...        --file FILE, --prompt, --prompt-name, --dimensions, --[no-]normalize
          transcribe WAV...    At 16 kHz. --language, --context-text, --translate, --word-times, --no-timestamps,
                               --no-fallback, --carry-text, --route, --temperature, --max-tokens
          ocr PPM...           --task, --prompt, --max-tokens
          speak TEXT -o WAV    --voice, --speaker WAV_OR_JSON, --split-sentences, --max-tokens, --temperature,
                               --top-k, --top-p, --seed
          decide REQUEST       A JSON or JSON Lines file, or - for standard input. --truncate
          record -o FOLDER     Save every call for `coremill diagnose`: of a prompt, or of --audio WAV [--language].
          self-test            Replay the bundle's self-test, and exit 1 if it fails.

        The bundle:  a folder, or --hub OWNER/NAME [--endpoint URL]; --compute-units, --storage FOLDER
        The prompt:  --prompt TEXT or --prompt-file FILE; --raw, --system TEXT, --image PPM, --template-var NAME=VALUE
        The reply:   --max-tokens, --stop TEXT, --end-id, --temperature, --top-k, --top-p, --min-p, --seed,
                     --repetition-penalty, --presence-penalty, --frequency-penalty
        Results:     --json

        """

    #if os(Linux)
        static let engine = "portable"  // behind the stand-in for Core ML
    #else
        static let engine = "coreml"
    #endif

    static func say(_ text: String, to file: FileHandle = .standardOutput) {
        try? file.write(contentsOf: Data(text.utf8))
    }

    static func main() async {
        do {
            var arguments = try Arguments(CommandLine.arguments.dropFirst())
            if try arguments.has("--help") { return say(usage) }
            switch try arguments.word("COMMAND") {
            case "generate": try await generate(&arguments)
            case "chat": try await chat(&arguments)
            case "embed": try await embed(&arguments)
            case "transcribe": try await transcribe(&arguments)
            case "ocr": try await ocr(&arguments)
            case "speak": try await speak(&arguments)
            case "decide": try await decide(&arguments)
            case "record": try await record(&arguments)
            case "self-test": try await selfTest(&arguments)
            case let other: throw UsageError("There is no command \(other).")
            }
        } catch let error as UsageError {
            say("Error: \(error.message) See coremill-swift --help.\n", to: .standardError)
            exit(2)
        } catch {
            say("Error: \(error.localizedDescription)\n", to: .standardError)
            exit(2)
        }
    }

    static func show(_ stream: TextStream) async throws -> Generation {
        for try await piece in stream { say(piece) }
        say("\n")
        return try await stream.result()
    }

    static func generate(_ arguments: inout Arguments) async throws {
        let (prompt, options, asJSON) = try (arguments.prompt(), arguments.generationOptions(), arguments.has("--json"))
        let stream = try await arguments.bundle().stream(prompt, options: options)
        let reply = try await asJSON ? stream.result() : show(stream)
        if asJSON { say("\(reply.json)\n") }
    }

    static func chat(_ arguments: inout Arguments) async throws {
        let (system, options) = try (arguments.value("--system", as: String.self), arguments.generationOptions())
        let chat = try await arguments.bundle().makeChat(system: system, options: options)
        while let line = readLine() {
            do {
                let dropped = try await show(chat.stream(line)).droppedMessages
                if dropped > 0 { say("The context was full, so \(dropped) old messages went.\n", to: .standardError) }
            } catch let error as CoreMillError {
                guard case .contextFull = error else { throw error }
                say("\(error.localizedDescription)\n", to: .standardError)
            }
        }
    }

    static func record(_ arguments: inout Arguments) async throws {
        let (audio, count) = try (arguments.value("--audio", as: String.self), arguments.value("--max-tokens") ?? 4)
        guard let folder = try arguments.value("--output", as: String.self) else { throw UsageError("-o is missing.") }
        if let samples = try audio.map(Media.speech) {
            let language = try arguments.value("--language", as: String.self)
            try await arguments.bundle().record(
                transcribing: samples, language: language, to: URL(fileURLWithPath: folder), maxTokens: count)
        } else {
            let prompt = try arguments.prompt()
            try await arguments.bundle().record(prompt, to: URL(fileURLWithPath: folder), maxTokens: count)
        }
        say("Saved in \(folder), from the \(engine) engine.\n")
    }

    static func selfTest(_ arguments: inout Arguments) async throws {
        let result = try await arguments.bundle().selfTest()
        let figures = String(format: "%.3g, and may be %.3g", result.errors.max() ?? 0, result.tolerance)
        say("\(result.passed ? "Passed" : "Failed") on the \(engine) engine: the worst error is \(figures).\n")
        if !result.passed { exit(1) }
    }
}
