import CoreMill
import Foundation

/// The commands for what is not plain text.
extension Commands {
    private static func warn(_ text: String) { Console.note("Warning: \(text)") }

    static func warnIfCut(_ name: String, _ reason: Generation.StopReason) {
        if reason != .endOfSequence { warn("\(name) was cut short (\(reason.rawValue)).") }
    }

    static func needed(_ words: [String], _ meaning: String) throws -> [String] {
        guard !words.isEmpty else { throw UsageError("\(meaning) is missing.") }
        return words
    }

    private static func only(_ words: [String], _ meaning: String) throws -> String {
        guard words.count == 1 else { throw UsageError("Give one \(meaning).") }
        return words[0]
    }

    static func ocr(_ arguments: inout Arguments) async throws {
        let (files, asJSON) = try (needed(arguments.wordsAfterBundle(), "PICTURE"), arguments.has("--json"))
        let asked = try arguments.all("--task", OCRInstruction.task) + arguments.all("--prompt", OCRInstruction.prompt)
        guard asked.count < 2 else { throw UsageError("Give --task or --prompt, not both.") }
        let (pictures, limit) = try (files.map(Inputs.picture), arguments.value("--max-tokens", as: Int.self))
        let (instruction, asMarkdown) = try (asked.first ?? .standard, arguments.has("--markdown"))
        if asMarkdown, case .task(let name) = instruction, ["layout", "table"].contains(name) {
            throw UsageError("--task \(name) finds boxes and no text. Give --json in place of --markdown.")
        }
        let bundle = try await arguments.bundle()
        var results: [JSONValue] = []
        for (file, picture) in zip(files, pictures) {
            guard asJSON || asMarkdown else {
                let stream = bundle.streamOCR(picture, instruction: instruction, maxTokens: limit)
                warnIfCut(file, try await show(stream).stopReason)
                continue
            }
            let page = try await bundle.ocr(picture, instruction: instruction, maxTokens: limit)
            warnIfCut(file, page.stopReason)
            if page.hasError { warn("Nothing was found in \(file), as the model's reply is not a JSON list.") }
            if !asJSON { Console.sayText((results.isEmpty ? "" : "\n") + page.markdown + "\n") }
            results.append(page.json.after(["image": .string(file), "page": 1]))
        }
        if asJSON { Console.say("\(JSONValue.array(results))\n") }
    }

    static func speak(_ arguments: inout Arguments) async throws {
        let (text, asJSON) = try (only(arguments.wordsAfterBundle(), "TEXT"), arguments.has("--json"))
        guard let output = try arguments.value("--output", as: String.self), output.lowercased().hasSuffix(".wav")
        else {
            throw UsageError("-o must name a .wav file.")
        }
        var options = try Utterance.Options(
            voice: arguments.all("--voice", Voice.named).last, seed: arguments.value("--seed"))
        options.splitsSentences = try arguments.choice("split-sentences") ?? true
        options.maxTokens = try arguments.value("--max-tokens") ?? options.maxTokens
        options.temperature = try arguments.value("--temperature") ?? options.temperature
        options.topK = try arguments.value("--top-k") ?? options.topK
        options.topP = try arguments.value("--top-p") ?? options.topP
        let speaker = try arguments.value("--speaker", as: String.self)
        let file = try Output(output, inputs: [speaker].compactMap(\.self))
        let bundle = try await arguments.bundle()
        if let speaker, speaker.lowercased().hasSuffix(".json") {
            options.voice = .vector(try JSONDecoder().decode([Float].self, from: Data(Inputs.bytes(speaker))))
        } else if let speaker {
            let rate = try bundle.speechSampleRate()
            options.voice = .vector(try await bundle.encodeVoice(Inputs.sound(speaker, at: rate), sampleRate: rate))
        }

        let said = try await bundle.speak(text, options: options).reduce(into: []) { $0.append($1) }
        let reason = said.map(\.stopReason).first { $0 != .endOfSequence } ?? .endOfSequence
        warnIfCut("An utterance", reason)
        try file.write(PlainFormats.wav(of: said.flatMap(\.samples), rate: said[0].sampleRate))
        let report: JSONValue = [
            "output": .string(output), "codes": .init(said.flatMap(\.codes)), "stop_reason": .string(reason.rawValue),
            "engine": .string(engine), "utterances": .array(said.map(\.json)),
        ]
        Console.say(asJSON ? "\(report)\n" : "Wrote \(output), on the \(engine) engine.\n")
    }

    static func decide(_ arguments: inout Arguments) async throws {
        let file = try only(arguments.wordsAfterBundle(), "REQUEST")
        let (text, truncating, asJSON) = try (Inputs.text(file), arguments.has("--truncate"), arguments.has("--json"))
        let bundle = try await arguments.bundle()
        if let request = JSONValue(parsing: text), !file.lowercased().hasSuffix(".jsonl") {
            return Console.say("\(try await bundle.decide(request, truncating: truncating).json)\n")
        }
        var (responses, failure) = ([JSONValue](), String?.none)
        for (number, line) in zip(1..., text.components(separatedBy: "\n")) where !line.allSatisfy(\.isWhitespace) {
            do {
                guard let request = JSONValue(parsing: line) else {
                    throw CoreMillError.invalidInput("It is not JSON.")
                }
                responses.append(try await bundle.decide(request, truncating: truncating).json)
            } catch {
                responses.append(["error": .string(error.localizedDescription), "line": .integer(number)])
                failure = failure ?? "Line \(number) of \(file): \(error.localizedDescription)"
            }
            if !asJSON { Console.say("\(responses[responses.count - 1])\n") }
        }
        if asJSON { Console.say("\(JSONValue.array(responses))\n") }
        if let cause = responses.isEmpty ? "\(file) is empty." : failure { throw CoreMillError.invalidInput(cause) }
    }
}
