import CryptoKit
import Foundation

/// Reshapes a conversation so that a chat template shows all of it.
///
/// Templates drop or refuse what their model's makers did not plan for: a second system message, two calls at once, text
/// beside a call, or calls at all. So the template is first tried on an outline, in which each text is a short label.
enum Conversation {
    /// The changes, in the order in which they apply. With them all, it is plain text in alternating turns.
    private enum Repair: CaseIterable {
        case joinOpeningSystems, shortenIDs, separateCalls, separateTextFromCalls, laterSystemsAsUser, callsAsText
        case resultsAsUser, allSystemsAsUser, openWithUser, joinNeighbours
    }

    /// The harshest are undone first. A template may take a result only after a real call, so those go together.
    private static let undoingOrder: [[Repair]] = [
        [.callsAsText, .resultsAsUser, .separateTextFromCalls], [.callsAsText, .resultsAsUser], [.allSystemsAsUser],
        [.resultsAsUser], [.callsAsText], [.laterSystemsAsUser], [.separateTextFromCalls], [.separateCalls],
        [.shortenIDs], [.joinOpeningSystems], [.openWithUser], [.joinNeighbours],
    ]

    /// Returns the messages with the fewest changes that make `render` show every text, call and result.
    /// - Throws: ``CoreMillError/chatTemplate(_:)`` if the template leaves something out however it is put.
    static func fit(_ messages: [Message], form: CallFormat, render: ([Message]) throws -> String) throws -> [Message] {
        let (outline, fields) = outline(of: messages)
        /// Returns the field of each text that is left out, or nil if the template throws.
        func missing(after repairs: [Repair]) -> [String]? {
            guard let text = try? render(apply(repairs, to: outline, form: form)) else { return nil }
            let shown = Set(text.pieces(around: #"Qz\w+?zQ"#).flatMap(\.groups))
            return fields.filter { !shown.contains($0.label) }.map(\.field)
        }

        let leftOut = missing(after: [])
        if leftOut == [] { return messages }
        var repairs = Repair.allCases
        guard missing(after: repairs) == [] else {
            guard let field = leftOut?.first else { return messages }  // rendering them throws the template's own error
            throw CoreMillError.chatTemplate(
                "This model's chat template leaves \(field) out, so the model would not see it.")
        }
        for undone in undoingOrder {
            let fewer = repairs.filter { !undone.contains($0) }
            if fewer != repairs && missing(after: fewer) == [] { repairs = fewer }
        }
        return apply(repairs, to: messages, form: form)
    }

    /// Adds the tools to the system message, for a template that has no place for them.
    static func describe(_ tools: [Tool], in messages: [Message]) -> [Message] {
        let lines = ["You can call these tools:"] + tools.compactMap { $0.json["function"]?.description }
        let opening = messages.prefix { $0.role == .system }
        return [merge(opening + [.system(lines.joined(separator: "\n"))])] + messages.dropFirst(opening.count)
    }

    /// Replaces each text and call with a label, and lists the field that each label stands for.
    private static func outline(of messages: [Message]) -> ([Message], [(label: String, field: String)]) {
        var fields: [(label: String, field: String)] = []
        let outline = messages.enumerated().map { number, message in
            var kept = Message(role: message.role, content: "", answeredCall: message.answeredCall)
            if message.hasContent {
                kept.content = "Qz\(number)zQ"
                fields.append((kept.content, "messages[\(number)]"))
            }
            for (index, call) in message.toolCalls.enumerated() {
                let label = "Qz\(number)c\(index)zQ"
                kept.toolCalls.append(ToolCall(id: call.id, name: call.name, arguments: ["label": .string(label)]))
                fields.append((label, "messages[\(number)].toolCalls[\(index)]"))
            }
            return kept
        }
        return (outline, fields)
    }

    private static func apply(_ repairs: [Repair], to messages: [Message], form: CallFormat) -> [Message] {
        repairs.reduce(messages) { messages, repair in
            let opening = Array(messages.prefix { $0.role == .system })
            let rest = Array(messages.dropFirst(opening.count))
            switch repair {
            case .joinOpeningSystems: return opening.isEmpty ? rest : [merge(opening)] + rest
            case .shortenIDs: return messages.map(\.withShortIDs)
            case .separateCalls: return separateCalls(messages)
            case .separateTextFromCalls: return messages.flatMap(\.textAndCalls)
            case .laterSystemsAsUser: return opening + rest.map { $0.asUser(if: .system) }
            case .callsAsText: return messages.map { $0.withCallsAsText(in: form) }
            case .resultsAsUser: return messages.map { $0.asUser(if: .tool) }
            case .allSystemsAsUser: return messages.map { $0.asUser(if: .system) }
            case .openWithUser: return rest.first?.role == .assistant ? opening + [.user("")] + rest : messages
            case .joinNeighbours: return joinNeighbours(messages)
            }
        }
    }

    private static func merge(_ messages: [Message]) -> Message {
        var merged = messages[messages.count - 1]
        merged.content = messages.map(\.content).filter { !$0.isEmpty }.joined(separator: "\n\n")
        merged.pictures = messages.flatMap(\.pictures)
        guard messages.count > 1, !merged.pictures.isEmpty else { return merged }
        var parts: [Message.Part] = []
        for part in messages.flatMap(\.parts) where part != .text("") {
            if case .text(let text) = part, case .text(let before)? = parts.last {
                parts[parts.count - 1] = .text(before + "\n\n" + text)
            } else {
                parts.append(part)
            }
        }
        merged.joinedParts = parts
        return merged
    }

    /// Gives each call a message of its own, with its result after it.
    private static func separateCalls(_ messages: [Message]) -> [Message] {
        var rest = messages[...]
        var separate: [Message] = []
        while let message = rest.popFirst() {
            let calls = message.toolCalls
            guard calls.count > 1 else {
                separate.append(message)
                continue
            }
            let places = Dictionary(zip(calls.map(\.id), 0...)) { $1 }
            func place(_ result: Message) -> Int { result.answeredCall.flatMap { places[$0.id] } ?? calls.count }
            let results = rest.prefix { $0.role == .tool }.sorted { place($0) < place($1) }
            rest = rest.dropFirst(results.count)
            for (index, call) in calls.enumerated() {
                var single = index == 0 ? message : message.withoutContent
                single.toolCalls = [call]
                separate += [single] + results.dropFirst(index).prefix(1)
            }
            separate += results.dropFirst(calls.count)
        }
        return separate
    }

    /// Joins messages of one role that follow each other, for a template that wants the roles to alternate.
    private static func joinNeighbours(_ messages: [Message]) -> [Message] {
        var runs: [[Message]] = []
        for message in messages {
            if let last = runs.last?.last, last.role == message.role, [.user, .assistant].contains(last.role),
                last.toolCalls.isEmpty, message.toolCalls.isEmpty
            {
                runs[runs.count - 1].append(message)
            } else {
                runs.append([message])
            }
        }
        return runs.map(merge)
    }
}

extension Message {
    fileprivate var hasContent: Bool { !content.isEmpty || !pictures.isEmpty }

    fileprivate var withoutContent: Message {
        Message(role: role, content: "", reasoning: reasoning, toolCalls: toolCalls)
    }

    /// The text and the calls, as a message each.
    fileprivate var textAndCalls: [Message] {
        hasContent && !toolCalls.isEmpty
            ? [Message(role: .assistant, content: content, pictures: pictures), withoutContent] : [self]
    }

    /// A copy whose calls have ids of nine letters and digits, which Mistral's templates insist on.
    fileprivate var withShortIDs: Message {
        func shortened(_ call: ToolCall) -> ToolCall {
            ToolCall(id: String(SHA256.name(for: call.id).prefix(9)), name: call.name, arguments: call.arguments)
        }
        var copy = self
        copy.toolCalls = toolCalls.map(shortened)
        copy.answeredCall = answeredCall.map(shortened)
        return copy
    }

    fileprivate func asUser(if speaker: Role) -> Message {
        guard role == speaker else { return self }
        var said = Message.user(content, pictures: pictures)
        said.joinedParts = joinedParts
        return said
    }

    fileprivate func withCallsAsText(in form: CallFormat) -> Message {
        guard !toolCalls.isEmpty else { return self }
        let text = (content.isEmpty ? "" : content + "\n") + form.write(toolCalls)
        return Message(role: role, content: text, pictures: pictures, reasoning: reasoning)
    }
}
