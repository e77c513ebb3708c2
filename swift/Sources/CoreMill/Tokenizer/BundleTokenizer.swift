import Foundation
import Hub
import Synchronization
import Tokenizers

/// What a pipeline puts into a conversation besides the chat template's own text.
struct PromptMarkup {
    /// The marks of thinking and of tool calls.
    var replyMarks: [String] = []
    /// The placeholder of a picture, and the ids that stand for one where the template writes nothing for it.
    var image: (placeholder: Int, inline: [Int])?
}

/// A bundle's own tokenizer, through swift-transformers.
final class BundleTokenizer: TextTokenizer {
    private struct Added {
        let id: Int
        let text: String
        let isSpecial: Bool
    }

    private let file: URL
    private let backend: any Tokenizer
    private let template: Result<ChatTemplate, any Error>
    private let specialIDs: Set<Int>
    private let marks: Marks
    private let markTexts: [Int: String]
    private let replyMarks: [String]
    private let closing: Added?
    /// Some templates read a message's content only as a list of parts.
    private let needsParts: Bool
    /// What stands for a picture in a message's text. Nil if the template writes that itself.
    private let inlinePicture: String?
    /// A copy whose marks start with `secret`, which nobody can type. It is made only if a user's text spells one.
    private let renamed = Mutex<(any Tokenizer)?>(nil)
    private let secret = "\u{10fffe}" + UUID().uuidString

    init(file: URL, settings: Manifest.Text, markup: PromptMarkup = .init()) throws {
        let added: [Added]
        (backend, added) = try Self.load(file)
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
        (self.file, self.template, marks) = (file, template, Marks(marking.map(\.text)))
        markTexts = Dictionary(marking.map { ($0.id, $0.text) }) { $1 }
        specialIDs = Set(added.filter(\.isSpecial).map(\.id))
        replyMarks = markup.replyMarks
        closing = marking.first { $0.text.allSatisfy { $0.isASCII && !$0.isWhitespace } }

        func shows(_ expected: String, for content: JSONValue) -> Bool {
            let message: JSONValue = ["role": "user", "content": content]
            let text = try? template.get().render(messages: [message], tools: [], variables: [:])
            return text?.contains(expected) == true && text?.hasMatch(of: #"\[\{['"]type"#) == false
        }
        let probe = "What does the template do with this?"
        needsParts =
            !shows(probe, for: .string(probe)) && shows(probe, for: [["type": "text", "text": .string(probe)]])
        let spelled = { [backend] (ids: [Int]) in ids.compactMap(backend.convertIdToToken).joined() }
        inlinePicture = markup.image.flatMap {
            shows(spelled([$0.placeholder]), for: [["type": "image"]]) ? nil : spelled($0.inline)
        }
    }

    private static func load(_ file: URL, changing change: (Config) -> Config = { $0 }) throws -> (
        any Tokenizer, [Added]
    ) {
        try translating(to: CoreMillError.damagedBundle, "\(file.path) is not a tokenizer") {
            let data = change(try HubApi.shared.configuration(fileURL: file))

            // The file alone decides, as in Python. A named class would add tokens, or tidy the spaces of a reply.
            let model = data["model"]
            let classes = ["BPE": "PreTrainedTokenizer", "Unigram": "T5Tokenizer", "WordPiece": "BertTokenizer"]
            guard let name = classes[model["type"].string() ?? "BPE"] else {
                throw CoreMillError.unsupported("swift-transformers has no tokenizer of the type in \(file.path).")
            }
            guard name != classes["BPE"] || model["merges"].array() != nil else {
                throw CoreMillError.damagedBundle("\(file.path) has no merges.")  // on which the library would trap
            }
            let config: [BinaryDistinctString: Config] = [
                "tokenizer_class": Config(name), "clean_up_tokenization_spaces": Config(false),
                "unk_token": model["unk_token"], "fuse_unk": model["fuse_unk"], "do_lower_case": Config(false),
            ]
            let added = data["added_tokens"].array(or: []).map { token in
                let (id, text) = (token["id"].integer() ?? -1, token["content"].string() ?? "")
                return Added(id: id, text: text, isSpecial: token["special"].boolean(or: false))
            }
            return (try AutoTokenizer.from(tokenizerConfig: Config(config), tokenizerData: data), added)
        }
    }

    /// The library's own `encode` traps on a token that has no id.
    private func encode(_ text: String, with tokenizer: any Tokenizer) throws -> [Int] {
        try (text.isEmpty ? [] : tokenizer.tokenize(text: text)).map { token in
            guard let id = tokenizer.convertTokenToId(token) else {
                throw CoreMillError.invalidInput("The tokenizer has no id for \"\(token)\", and no unknown token.")
            }
            return id
        }
    }

    func encode(_ text: String) throws -> [Int] { try encode(text, with: backend) }

    func encodeAsText(_ text: String) throws -> [Int] { try encode(guarded: marks.guarded(text)) }

    /// The library gives the unknown token's id for a text that is no token.
    func id(of token: String) -> Int? {
        backend.convertTokenToId(token).flatMap { backend.convertIdToToken($0) == token ? $0 : nil }
    }

    private func encode(guarded: String) throws -> [Int] {
        let (text, written) = marks.unguarded(guarded)
        let ids = try encode(text)
        guard ids.count(where: { markTexts[$0] != nil }) > written else { return ids }
        let tokenizer = try renamed.withLock { kept in
            let names = Set(markTexts.values.map { BinaryDistinctString($0) })
            let tokenizer = try kept ?? Self.load(file) { $0.renaming(names, prefix: secret) }.0
            kept = tokenizer
            return tokenizer
        }
        return try encode(marks.unguarded(guarded, prefix: secret).text, with: tokenizer)
    }

    func encode(_ messages: [Message], tools: [Tool], variables: [String: JSONValue]) throws -> [Int] {
        try encode(guarded: render(messages, tools: tools, variables: variables))
    }

    /// Renders the chat template. Special tokens that the messages spell are broken up in the result.
    func render(_ messages: [Message], tools: [Tool], variables: [String: JSONValue]) throws -> String {
        let guarded = messages.map { message in
            // The marks of thinking and of tool calls open no turn, so the app and the model may spell them.
            let allowed = [.system, .assistant].contains(message.role) ? replyMarks : []
            let text = marks.guarded(message.content, allowing: allowed)
            var content = JSONValue.string(String(repeating: inlinePicture ?? "", count: message.pictures.count) + text)
            if message.pictures.isEmpty ? needsParts : inlinePicture == nil {
                content = .array(
                    message.pictures.map { _ in ["type": "image"] } + [["type": "text", "text": .string(text)]])
            }
            return message.json.mapStrings { marks.guarded($0, allowing: allowed) }.setting("content", to: content)
        }
        return try template.get().render(
            messages: guarded, tools: tools.map { $0.json.mapStrings { marks.guarded($0) } },
            variables: variables.mapValues { $0.mapStrings { marks.guarded($0) } })
    }

    func decode(_ ids: [Int]) -> String {
        guard let closing, ids.last.map(kind(of:)) == .byte else {
            return backend.decode(tokens: ids, skipSpecialTokens: false)
        }
        // The library loses byte tokens that end a text, so another token is decoded after them.
        let text = backend.decode(tokens: ids + [closing.id], skipSpecialTokens: false)
        return String(decoding: text.utf8.dropLast(closing.text.utf8.count), as: UTF8.self)
    }

    func kind(of id: Int) -> TokenKind? {
        if specialIDs.contains(id) { return .special }
        return backend.convertIdToToken(id).map { $0.utf8.count == 6 && $0.hasPrefix("<0x") ? .byte : .text }
    }
}
