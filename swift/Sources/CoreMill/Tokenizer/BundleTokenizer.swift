import Foundation

/// What a pipeline puts into a conversation besides the chat template's own text.
struct PromptMarkup {
    /// The marks of thinking and of tool calls.
    var replyMarks: [String] = []
    /// The placeholder of a picture, and the ids that stand for one where the template writes nothing for it.
    var image: (placeholder: Int, inline: [Int])?
}

/// A bundle's own tokenizer and chat template.
final class BundleTokenizer: TextTokenizer {
    private let backend: TokenizerBackend
    let template: Result<ChatTemplate, any Error>
    private let marks: Marks
    private let markIDs: HiddenTokens
    private let replyMarks: [String]
    /// Some templates read a message's content only as a list of parts.
    private let needsParts: Bool
    /// What stands for a picture in a message's text. Nil if the template writes that itself.
    private let inlinePicture: String?

    init(file: URL, settings: Manifest.Text, markup: PromptMarkup = .init()) throws {
        backend = try TokenizerBackend.load(file)
        let added = backend.added.all
        let template = Result {
            guard let source = settings.chatTemplate else {
                throw CoreMillError.chatTemplate(
                    "This model has no chat template, as is usual for a base model. Give it a raw prompt.")
            }
            return try ChatTemplate(source, specialTokens: settings.specialTokens ?? [:])
        }

        let templateIDs =
            settings.templateIDs
            ?? OldFormats.templateIDs(
                among: added.filter { !$0.isSpecial }.map { ($0.id, $0.text) }, settings, try? template.get())
        let reserved = Set(templateIDs + (settings.endIDs ?? []))
        let marking = added.filter { ($0.isSpecial || reserved.contains($0.id)) && !$0.text.hasPrefix("<0x") }
        self.template = template
        marks = Marks(marking)
        markIDs = HiddenTokens(marking.map(\.id))
        replyMarks = markup.replyMarks

        func shows(_ expected: String, for content: JSONValue) -> Bool {
            let message: JSONValue = ["role": "user", "content": content]
            let text = try? template.get().render(messages: [message], tools: [], variables: [:])
            return text?.contains(expected) == true && text?.hasMatch(of: #"\[\{['"]type"#) == false
        }
        let probe = "What does the template do with this?"
        needsParts =
            !shows(probe, for: .string(probe)) && shows(probe, for: [["type": "text", "text": .string(probe)]])
        let spelled = { [backend] (ids: [Int]) in ids.compactMap { backend.token($0)?.string }.joined() }
        inlinePicture = markup.image.flatMap {
            shows(spelled([$0.placeholder]), for: [["type": "image"]]) ? nil : spelled($0.inline)
        }
    }

    func encode(_ text: String) throws -> [Int] { try backend.encode(text.scalars) }

    func encodeAsText(_ text: String) throws -> [Int] { try encode(guarded: marks.guarded(text)) }

    func id(of token: String) -> Int? { backend.id(of: token) }

    /// Tokenizes a text in which only the marks that are not broken up may become tokens.
    private func encode(guarded: String) throws -> [Int] {
        let (text, written) = marks.unguarded(guarded)
        let ids = try backend.encode(text)
        guard ids.count(where: markIDs.contains) > written.count else { return ids }
        return try backend.encode(text, hiding: markIDs, placed: written)
    }

    func encode(_ messages: [Message], tools: [Tool], variables: [String: JSONValue]) throws -> [Int] {
        try encode(guarded: render(messages, tools: tools, variables: variables))
    }

    /// Renders the chat template. Special tokens that the messages spell are broken up in the result.
    func render(_ messages: [Message], tools: [Tool], variables: [String: JSONValue]) throws -> String {
        let guarded = messages.map { message in
            // The marks of thinking and of tool calls open no turn, so the app and the model may spell them.
            let allowed = [.system, .assistant].contains(message.role) ? replyMarks : []
            var (inline, parts) = ("", [JSONValue]())
            for part in message.parts {
                switch part {
                case .picture:
                    inline += inlinePicture ?? ""
                    parts.append(["type": "image"])
                case .text(let said):
                    let text = marks.guarded(said, allowing: allowed)
                    inline += text
                    parts.append(["type": "text", "text": .string(text)])
                }
            }
            let usesParts = message.pictures.isEmpty ? needsParts : inlinePicture == nil
            let content = usesParts ? JSONValue.array(parts) : .string(inline)
            return message.json.mapStrings { marks.guarded($0, allowing: allowed) }.setting("content", to: content)
        }
        return try template.get().render(
            messages: guarded, tools: tools.map { $0.json.mapStrings { marks.guarded($0) } },
            variables: variables.mapValues { $0.mapStrings { marks.guarded($0) } })
    }

    func decode(_ ids: [Int]) -> String { backend.decode(ids) }

    func kind(of id: Int) -> TokenKind? { backend.kind(of: id) }

    func bytes(of id: Int) -> [UInt8]? { backend.bytes(of: id) }
}
