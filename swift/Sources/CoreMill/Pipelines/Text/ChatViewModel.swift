import Foundation
import Observation

/// A chat's transcript and state, for a SwiftUI view to bind to.
@MainActor
@Observable
public final class ChatViewModel {
    /// One bubble of the transcript.
    public struct Entry: Identifiable, Sendable, Equatable {
        /// The entry's identity, which stays the same while a reply grows.
        public let id = UUID()
        /// The user or the assistant.
        public let role: Message.Role
        /// The text so far. For a tool call, it is the tool's name and arguments.
        public internal(set) var text: String
        /// The pictures that the message shows.
        public internal(set) var pictures: [RGBImage] = []
        /// The call that this entry stands for. The view model shows a call, and does not run it.
        public internal(set) var toolCall: ToolCall?

        fileprivate var isEmpty: Bool { text.allSatisfy(\.isWhitespace) && pictures.isEmpty }

        fileprivate static func showing(_ call: ToolCall) -> Entry {
            let members = call.arguments.members?.map { "\($0.key): \($0.value)" }
            let arguments = members?.joined(separator: ", ") ?? call.arguments.description
            return Entry(role: .assistant, text: "\(call.name)(\(arguments))", toolCall: call)
        }
    }

    /// What the user is typing.
    public var draft = ""
    /// All that was said, also the turns that the model no longer sees. Each tool call has an entry of its own.
    public private(set) var entries: [Entry]
    /// Why the last turn failed. The user's text is then back in `draft`.
    public private(set) var errorMessage: String?
    /// The last whole reply, with its stop reason and times.
    public private(set) var lastGeneration: Generation?
    private var reply: TextStream?
    private let chat: Chat

    /// Creates a model that shows the chat's history, and continues it.
    public init(_ chat: Chat) {
        self.chat = chat
        entries = chat.messages.filter { [.user, .assistant].contains($0.role) }.flatMap { message -> [Entry] in
            let said = Entry(role: message.role, text: message.content, pictures: message.pictures)
            return (said.isEmpty ? [] : [said]) + message.toolCalls.map(Entry.showing)
        }
    }

    /// Whether a reply is on its way.
    public var isReplying: Bool { reply != nil }

    /// Whether ``send()`` would do anything.
    public var canSend: Bool { !isReplying && !draft.allSatisfy(\.isWhitespace) }

    /// Sends the draft, and returns when the reply has ended.
    public func send() async {
        guard canSend else { return }
        let (text, stream) = (draft, chat.stream(draft))
        entries += [Entry(role: .user, text: text), Entry(role: .assistant, text: "")]
        (draft, errorMessage, reply) = ("", nil, stream)
        defer { reply = nil }
        do {
            for try await piece in stream { entries[entries.count - 1].text += piece }
            let generation = try await stream.result()
            (entries[entries.count - 1].text, lastGeneration) = (generation.text, generation)
            if !generation.tokens.isEmpty {
                if entries[entries.count - 1].isEmpty { entries.removeLast() }  // it had only calls, or only thinking
                entries += generation.toolCalls.map(Entry.showing)
                return
            }
        } catch {
            errorMessage = error.localizedDescription
        }
        // The chat has not kept this turn.
        entries.removeLast(2)
        draft = draft.isEmpty ? text : text + "\n" + draft
    }

    /// Ends the reply before its next token. What it has said stays.
    public func stop() { reply?.cancel() }

    /// Starts a new conversation. It does nothing while a reply is on its way.
    public func clear() async {
        guard !isReplying else { return }
        (entries, errorMessage, lastGeneration) = ([], nil, nil)
        await chat.reset()
    }
}
