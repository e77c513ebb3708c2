/// How one model writes its thinking and its tool calls.
struct ReplyFormat: Sendable {
    /// The marks around a model's thinking.
    struct Thinking: Sendable {
        let opening: String
        let closing: String
        /// The text that follows the opening.
        var label = ""
        /// Whether the model also writes the marks within its answer.
        var recurs = false

        /// By the manifest's names.
        static let all = [
            "think": Thinking(opening: "<think>", closing: "</think>"),
            "gemma": Thinking(opening: "<|channel>", closing: "<channel|>", label: "thought", recurs: true),
            "mistral": Thinking(opening: "[THINK]", closing: "[/THINK]"),
        ]

        /// Returns whether a prompt ends with the opening, so that the reply starts as thinking.
        func isOpen(after prompt: String) -> Bool { prompt.scalars.trimmedAtEnd.string.hasSuffix(opening + label) }
    }

    var thinking: Thinking?
    var calls: CallFormat?

    /// The marks that a reply may hold. They are shown even where they are special tokens.
    var marks: [String] {
        let outer = [thinking?.opening, thinking?.closing, calls?.opening, calls?.closing].compactMap(\.self)
        return outer.filter { !$0.isEmpty } + (calls?.innerMarks ?? [])
    }
}

extension ReplyFormat {
    /// Takes the formats that a manifest names. One that this release does not know counts as none.
    init(_ text: Manifest.Text) {
        self.init(thinking: Thinking.all[text.thinkingFormat ?? ""], calls: CallFormat(rawValue: text.callFormat ?? ""))
    }
}
