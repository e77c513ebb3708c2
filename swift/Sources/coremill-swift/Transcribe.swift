import CoreMill
import Foundation

/// The command `transcribe`, for files and for the samples on standard input.
extension Commands {
    static func transcribe(_ arguments: inout Arguments) async throws {
        let (files, asJSON, isLive) = try (
            arguments.wordsAfterBundle(), arguments.has("--json"), arguments.has("--live")
        )
        guard files.isEmpty == isLive else {
            throw UsageError(isLive ? "Give SOUND files or --live, and not both." : "SOUND is missing.")
        }
        var options = try Transcript.Options(
            language: arguments.value("--language"), context: arguments.value("--context-text"))
        (options.maxTokens, options.temperature) = try (
            arguments.value("--max-tokens"), arguments.value("--temperature") ?? 0
        )
        (options.translates, options.timesWords) = try (arguments.choice("translate"), arguments.has("--word-times"))
        options.writesTimes = try arguments.choice("timestamps") ?? true
        options.fallsBack = try arguments.choice("fallback") ?? true
        (options.carriesText, options.route) = try (arguments.has("--carry-text"), arguments.value("--route"))
        options.detectsVoice = try arguments.choice("vad") ?? true
        let formats: [String: Transcript.SubtitleFormat?] = ["text": nil, "srt": .srt, "vtt": .vtt]
        let format = try arguments.all("--format") { formats[$0] }.last ?? nil
        guard format == nil || files.count < 2 || asJSON else {
            throw UsageError("--format prints the subtitles of one file. Give one, or add --json.")
        }
        let rate = try isLive ? arguments.value("--sample-rate") ?? Transcript.sampleRate : 0
        let keepsUp = try isLive && arguments.choice("keep-up") ?? true
        let aligner = try arguments.value("--aligner", as: String.self)
        var copy = arguments
        let configuration = try copy.configuration()
        let bundle = try await arguments.bundle()
        if let aligner {
            options.aligner = try await .load(contentsOf: URL(fileURLWithPath: aligner), configuration: configuration)
        }

        var results: [JSONValue] = []
        for file in isLive ? ["-"] : files {
            let transcript: Transcript
            if isLive {
                let live = try await bundle.listen(sampleRate: rate, options: options, keepsUp: keepsUp)
                transcript = try await transcribeInput(with: live, prints: format == nil && !asJSON)
            } else {
                let sound = try Inputs.speech(file)
                transcript = try await bundle.transcribe(sound.samples, sampleRate: sound.rate, options: options)
            }
            warnIfCut(file, transcript.stopReason)
            let subtitles = format.map(transcript.subtitles)
            if !asJSON, subtitles != nil || !isLive { Console.sayText(subtitles ?? transcript.text + "\n") }
            let json = subtitles.map { transcript.json.after(["subtitles": .string($0)]) } ?? transcript.json
            results.append(json.after(["audio": .string(file)]))
        }
        if asJSON { Console.say("\(JSONValue.array(results))\n") }
    }

    /// Feeds the 16-bit samples on standard input to `live`. `prints` gives each final segment a line.
    private static func transcribeInput(with live: LiveTranscription, prints: Bool) async throws -> Transcript {
        let (pieces, continuation) = AsyncStream.makeStream(of: Data.self)
        Thread.detachNewThread {  // as reading blocks
            while case let data = FileHandle.standardInput.availableData, !data.isEmpty { continuation.yield(data) }
            continuation.finish()
        }
        let feeding = Task {
            do {
                var (bytes, isFirst) = ([UInt8](), true)
                for await data in pieces {
                    guard !(isFirst && data.starts(with: "RIFF".utf8)) else {
                        throw CoreMillError.invalidInput(
                            "Standard input is a sound file, and --live reads bare 16-bit samples of one channel.")
                    }
                    (bytes, isFirst) = (bytes + data, false)
                    let values = (0..<bytes.count / 2).map { UInt16(bytes[2 * $0]) | UInt16(bytes[2 * $0 + 1]) << 8 }
                    try live.feed(values.map { Float(Int16(bitPattern: $0)) / 32768 })
                    bytes.removeFirst(2 * values.count)
                }
            } catch {
                _ = try await live.finish()
                throw error
            }
            return try await live.finish()
        }
        for try await update in live where prints {
            for segment in update.segments { Console.sayText(segment.text + "\n") }
        }
        return try await feeding.value
    }
}
