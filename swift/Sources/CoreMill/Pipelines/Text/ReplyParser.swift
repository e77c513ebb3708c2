/// Sorts a reply's text, as it comes, into thinking, answer and tool calls, and ends it at a stop string.
///
/// It holds back whatever may yet become a mark or a stop string. Only the answer can be stopped.
struct ReplyParser {
    private enum Place {
        case start, thinking, answer, call
    }

    private let stop: [String]
    private let thinking: ReplyFormat.Thinking?
    private let calls: ReplyFormat.Calls?
    private let tools: [Tool]
    private var place: Place
    private var unread: Bytes = []
    private var thought: Bytes = []
    private var unsent: Bytes = []
    private var hasAnswered = false
    /// White space after a mark belongs to the mark.
    private var followsMark = false
    private(set) var toolCalls: [ToolCall] = []
    private(set) var hasStopped = false

    var reasoning: String? { thought.isEmpty ? nil : thought.string }

    /// `prompt` is the prompt's end, where a template may have opened the thinking.
    init(stop: [String], format: ReplyFormat? = nil, tools: [Tool] = [], after prompt: String = "") {
        (self.stop, thinking, calls, self.tools) = (stop, format?.thinking, tools.isEmpty ? nil : format?.calls, tools)
        place = thinking == nil ? .answer : .start
        if let thinking, Bytes(prompt.utf8).trimmedAtEnd.string.hasSuffix(thinking.opening + thinking.label) {
            (place, followsMark) = (.thinking, true)
        }
    }

    /// Gives what is added to the answer.
    mutating func add(_ text: String, isLast: Bool = false) -> String {
        guard !hasStopped else { return "" }
        unread += text.utf8
        while let next = read(isLast: isLast) { place = next }
        let found = stop.compactMap(unsent.index(of:)).min()
        let end = found ?? (isLast ? unsent.endIndex : unsent.index(ofPartial: stop))
        defer { (unsent, hasStopped) = (Bytes(Array(unsent[end...])), found != nil) }
        return unsent[..<end].string
    }

    /// Reads what it can at this place, and gives the next place if it has reached one.
    private mutating func read(isLast: Bool) -> Place? {
        if followsMark { (unread, followsMark) = (unread.trimmedAtStart, unread.trimmedAtStart.isEmpty) }
        switch (place, thinking, calls) {
        case (.start, let thinking?, _):
            let opening = thinking.opening + thinking.label
            if pass(opening) { return .thinking }
            return opening.utf8.starts(with: unread.trimmedAtStart) && !isLast ? nil : .answer
        case (.thinking, let thinking?, _):
            thought += take(before: thinking.closing, isLast: isLast)
            return pass(thinking.closing) ? .answer : nil
        case (.answer, _, let calls?) where !calls.opening.isEmpty:
            unsent += take(before: calls.opening, isLast: isLast)
            return unread.index(of: calls.opening) == nil ? nil : .call
        case (.answer, _, .some) where !hasAnswered:
            guard let first = unread.trimmedAtStart.first ?? (isLast ? 0 : nil) else { return nil }
            hasAnswered = true
            return first == UInt8(ascii: "{") ? .call : .answer
        case (.call, _, let calls?):
            if readCalls(calls, isLast: isLast) { return .answer }
            guard isLast else { return nil }  // at the end it was no call after all, and nothing is lost
        default: break
        }
        unsent += unread
        unread = []
        return nil
    }

    private mutating func pass(_ mark: String) -> Bool {
        guard unread.trimmedAtStart.starts(with: mark.utf8) else { return false }
        (unread, followsMark) = (unread.trimmedAtStart.dropFirst(mark.utf8.count), true)
        return true
    }

    /// What surely comes before `mark`, without the white space that leads up to it.
    private mutating func take(before mark: String, isLast: Bool) -> Bytes {
        let end = unread.index(of: mark) ?? (isLast ? nil : unread.index(ofPartial: [mark]))
        let taken = end.map { unread[..<$0].trimmedAtEnd } ?? unread
        unread = Bytes(Array(unread.dropFirst(taken.count)))
        return taken
    }

    private mutating func readCalls(_ format: ReplyFormat.Calls, isLast: Bool) -> Bool {
        let body = unread.trimmedAtStart.dropFirst(format.opening.utf8.count)
        // An argument may spell the closing mark, so each one is tried.
        let closings =
            format.closing.isEmpty ? [] : body.indices.filter { body[$0...].starts(with: format.closing.utf8) }
        for end in closings + (isLast ? [body.endIndex] : []) {
            guard let calls = format.parse(body[..<end], tools: tools) else { continue }
            toolCalls += calls
            (unread, followsMark) = (body[end...].dropFirst(format.closing.utf8.count), true)
            return true
        }
        return false
    }
}
