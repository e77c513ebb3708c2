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
        /// The user, the assistant, or a tool with its result.
        public let role: Message.Role
        /// The text so far. For a tool call, it is the tool's name and arguments.
        public internal(set) var text: String
        /// What the model has thought, on the first entry of its reply.
        public internal(set) var reasoning: String?
        /// The pictures that the message shows.
        public internal(set) var pictures: [RGBImage]
        /// The call that this entry makes, or for a tool's result the call that it answers.
        public internal(set) var toolCall: ToolCall?

        /// Creates an entry, as for a preview or a test.
        public init(
            role: Message.Role, text: String, reasoning: String? = nil, pictures: [RGBImage] = [],
            toolCall: ToolCall? = nil
        ) {
            (self.role, self.text, self.reasoning) = (role, text, reasoning)
            (self.pictures, self.toolCall) = (pictures, toolCall)
        }

        fileprivate var isBlank: Bool { text.allSatisfy(\.isWhitespace) && pictures.isEmpty && toolCall == nil }
    }

    /// What the user is typing.
    public var draft = ""
    /// All that was said, also the turns that the model no longer sees. Each tool call and result has its own entry.
    public private(set) var entries: [Entry] = []
    /// Why the last turn failed. Unless it had started a tool, the user's text is then back in `draft`.
    public private(set) var errorMessage: String?
    /// The last whole reply, with its stop reason and times.
    public private(set) var lastGeneration: Generation?
    private var reply: TextStream?
    /// The chat that is shown, as for saving it.
    public let chat: Chat

    /// Creates a model that shows the chat's history, and continues it.
    public init(_ chat: Chat) {
        self.chat = chat
        for message in chat.messages where message.role != .system {
            entries.append(
                Entry(
                    role: message.role, text: message.content, reasoning: message.reasoning, pictures: message.pictures,
                    toolCall: message.answeredCall))
            for call in message.toolCalls { show(.toolCall(call)) }
            dropEmptyBubble()
        }
    }

    /// Whether a reply is on its way.
    public var isReplying: Bool { reply != nil }

    /// Whether ``send()`` would do anything.
    public var canSend: Bool { !isReplying && !draft.allSatisfy(\.isWhitespace) }

    /// Sends the draft, and returns when the reply has ended, after any tools that it ran.
    public func send() async {
        guard canSend else { return }
        let (text, before, known) = (draft, entries.count, chat.messages.count)
        let stream = chat.stream(text)
        entries += [Entry(role: .user, text: text), Entry(role: .assistant, text: "")]
        (draft, errorMessage, reply) = ("", nil, stream)
        defer { reply = nil }
        do {
            // A task of its own reads on after a cancellation, so that the entries get all that the chat keeps.
            let reading = Task { for try await event in stream.events { show(event) } }
            try await withTaskCancellationHandler {
                try await reading.value
            } onCancel: {
                stream.cancel()
            }
            lastGeneration = try await stream.result()
        } catch {
            errorMessage = error.localizedDescription
            while entries.last?.role == .assistant { entries.removeLast() }  // the reply that failed
        }
        dropEmptyBubble()
        guard chat.messages.count == known else { return }
        entries.removeSubrange(before...)  // the chat has not kept this turn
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

    private func show(_ event: TextStream.Event) {
        switch event {
        case .text(let piece):
            let index = bubble()
            entries[index].text += piece
        case .reasoning(let piece):
            let index = bubble()
            entries[index].reasoning = (entries[index].reasoning ?? "") + piece
        case .toolCall(let call):
            let members = call.arguments.members?.map { "\($0.key): \($0.value)" }
            let text = "\(call.name)(\(members?.joined(separator: ", ") ?? call.arguments.description))"
            let index = bubble()
            if entries[index].isBlank {
                (entries[index].text, entries[index].toolCall) = (text, call)
            } else {
                entries.append(Entry(role: .assistant, text: text, toolCall: call))
            }
        case .toolResult(let result):
            entries.append(Entry(role: .tool, text: result.content, toolCall: result.answeredCall))
        }
    }

    /// Returns the index of the entry that a reply is writing in, and starts one after a call or a result.
    private func bubble() -> Int {
        if entries.last?.role != .assistant || entries.last?.toolCall != nil {
            entries.append(Entry(role: .assistant, text: ""))
        }
        return entries.count - 1
    }

    private func dropEmptyBubble() {
        if let last = entries.last, last.isBlank, last.reasoning == nil { entries.removeLast() }
    }
}
