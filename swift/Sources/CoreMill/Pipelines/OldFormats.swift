import Foundation

/// Brings manifests of formats 1 and 2 up to date. What format 3 stores at conversion is worked out here for them.
enum OldFormats {
    private typealias Fields = [String: Any]

    /// Each format's name, and the texts that give it away in a chat template. The first that matches is taken.
    private static let callSigns = [
        ("gemma", ["<|tool_call>"]), ("tagged", ["<parameter=", "<tool_call><function="]), ("hermes", ["<tool_call>"]),
        ("pythonic", ["<|tool_call_start|>", "<|tool_list_start|>", "List of tools: "]), ("mistral", ["[TOOL_CALLS]"]),
        ("llama", ["\"parameters\": "]),
    ]
    private static let thinkingSigns = [
        ("think", ["<think>", "</think>"]), ("gemma", ["<|channel>", "<channel|>"]),
        ("mistral", ["[THINK]", "[/THINK]"]),
    ]

    /// Adds `pipeline`, `recipe`, `routes` and the reply formats to a manifest's JSON.
    static func migrate(_ manifest: inout [String: Any]) {
        if var text = manifest["text"] as? Fields {
            let template = text["chat_template"] as? String ?? ""
            for (key, formats) in [("call_format", callSigns), ("thinking_format", thinkingSigns)] {
                text[key] = formats.first { $0.1.contains { template.contains($0) } }?.0
            }
            manifest["text"] = text
        }
        let settings = manifest.removeValue(forKey: "settings") as? Fields ?? [:]
        let (pipeline, recipe) = recipe(in: settings)
        manifest["pipeline"] = pipeline
        manifest["recipe"] = recipe
        manifest["routes"] = recipe?["routes"]
    }

    private static func recipe(in settings: Fields) -> (pipeline: String, recipe: Fields?) {
        if var vision = settings["vision"] as? Fields {
            vision["head_dim"] = vision["head_width"]
            return ("vision", vision)
        }
        if let audio = settings["audio"] as? Fields {
            return (audio["kind"] as? String == "windowed" ? "whisper" : "qwen3_asr", audio)
        }
        if var speaker = settings["speaker"] as? Fields {
            for part in ["codec", "pitch", "vocoder", "voice"] { speaker[part] = settings[part] }
            return ("plapre", speaker)
        }
        for (key, pipeline) in [("router", "qwen3_asr"), ("decide", "d1a"), ("embed", "embed")] {
            if let recipe = settings[key] as? Fields { return (pipeline, recipe) }
        }
        return ("text", nil)
    }

    /// Finds the `added` tokens that a chat template writes, for a manifest with no `template_ids`.
    static func templateIDs(
        among added: [(id: Int, text: String)], _ settings: Manifest.Text, _ template: ChatTemplate?
    ) -> [Int] {
        // A template may build its tokens from parts, so they are also looked for in what it renders.
        var written = [settings.chatTemplate ?? ""] + (settings.specialTokens ?? [:]).values
        for roles in [["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]] {
            let messages = roles.map { JSONValue.object([("role", .string($0)), ("content", "a")]) }
            written.append((try? template?.render(messages: messages, tools: [], variables: [:])) ?? "")
        }
        return added.filter { _, text in
            let hasSign = text.contains { !($0.isLetter || $0.isNumber || $0.isWhitespace || $0 == "_") }
            return text.count > 1 && hasSign && written.contains { $0.contains(text) }
        }.map(\.id)
    }
}
