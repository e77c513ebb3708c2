/// Sorts a reply's text, as it comes, into thinking, answer and tool calls, and ends it at a stop string.
///
/// It holds back whatever may yet become a mark or a stop string, so the result does not depend on how the text is cut
/// into pieces. Stop strings apply to the answer alone.
struct ReplyParser {
    private enum State {
        case start, thinking, answer, afterStrayOpening, call
    }

    private let stop: [String]
    private let format: ReplyFormat
    private let tools: [Tool]
    private let callStarts: [String]
    private var state: State
    private var unread: Scalars = []
    private var thought: Scalars = []
    /// The end of the answer, which may start a stop string.
    private var unsent: Scalars = []
    /// What the current piece adds to the answer.
    private var added = ""
    /// How much of an unread call holds no closing mark that ends it.
    private var searched = 0
    /// White space after a mark belongs to the mark.
    private var followsMark: Bool
    private var hasAnswered = false
    private var followsCall = false
    private var isLast = false
    private var isCut = false
    private(set) var toolCalls: [ToolCall] = []
    private(set) var hasStopped = false
    /// Whether the answer follows a schema. Once it has begun, a mark can only be part of a string in it.
    var answerIsJSON = false
    private var thoughtTaken = 0

    var reasoning: String? { thought.isEmpty ? nil : thought.string }

    var isThinking: Bool { state == .thinking }

    /// Returns what was thought since the last call, if anything.
    mutating func takeNewThought() -> String? {
        defer { thoughtTaken = thought.count }
        return thought.count > thoughtTaken ? thought.dropFirst(thoughtTaken).string : nil
    }

    /// `prompt` is the prompt's end, where a template may have opened the thinking.
    init(stop: [String], format: ReplyFormat = .init(), tools: [Tool] = [], after prompt: String = "") {
        self.stop = stop
        self.format = format
        self.tools = tools
        callStarts = format.calls?.starts ?? []
        followsMark = format.thinking?.isOpen(after: prompt) == true
        state = followsMark ? .thinking : .start
    }

    /// Takes the next piece, and returns what it adds to the answer.
    mutating func add(_ text: String) -> String {
        unread += text.unicodeScalars
        added = ""
        while !hasStopped {
            if followsMark {
                unread = unread.trimmedAtStart
                followsMark = unread.isEmpty
            }
            guard let next = step() else { break }
            state = next
        }
        return added
    }

    /// Takes the last piece, and returns the rest of the answer. `isCut` says that the model did not end the reply.
    mutating func finish(with text: String = "", isCut: Bool) -> String {
        isLast = true
        self.isCut = isCut
        let rest = add(text)
        return hasStopped ? rest : rest + unsent.string
    }

    /// Reads what it can in the current state, and returns the next state if it has reached one.
    private mutating func step() -> State? {
        switch (state, format.thinking, format.calls) {
        case (.start, let thinking?, _):
            let opening = thinking.opening + thinking.label
            if unread.trimmedAtStart.hasPrefix(opening) { return pass(opening, to: .thinking) }
            return opening.unicodeScalars.starts(with: unread.trimmedAtStart) && !isLast ? nil : .answer
        case (.thinking, let thinking?, _): return readThinking(until: thinking.closing)
        case (.afterStrayOpening, let thinking?, _):
            if unread.hasPrefix(thinking.label) { return pass(thinking.label, to: .thinking) }
            return thinking.label.unicodeScalars.starts(with: unread) && !isLast ? nil : .answer
        case (.call, _, let calls?): return readCalls(calls)
        default: return readAnswer()
        }
    }

    private mutating func pass(_ mark: String, to next: State) -> State {
        unread = unread.trimmedAtStart.dropping(mark)
        followsMark = true
        return next
    }

    /// Takes the text that surely comes before any of `marks`, and returns it with the mark if one has come.
    ///
    /// White space that leads up to a mark stays unread.
    private mutating func take(until marks: [String]) -> (text: Scalars, mark: String?) {
        let found = unread.firstMark(of: marks)
        let holdsBack = found != nil || !marks.isEmpty && !isLast
        let taken = holdsBack ? unread[..<(found?.index ?? unread.index(ofPartial: marks))].trimmedAtEnd : unread
        unread = unread.dropFirst(taken.count)
        return (taken, found?.mark)
    }

    private mutating func say(_ text: Scalars) {
        guard !text.isEmpty, !hasStopped else { return }
        if hasAnswered && followsCall { unsent.append("\n") }
        unsent += text
        hasAnswered = true
        followsCall = false
        let found = unsent.firstMark(of: stop)?.index
        let end = found ?? unsent.index(ofPartial: stop)
        hasStopped = found != nil
        added += unsent[..<end].string
        unsent = unsent[end...]
    }

    private mutating func add(calls: [ToolCall]) {
        guard !hasStopped, !calls.isEmpty else { return }
        toolCalls += calls
        followsCall = true
    }

    private mutating func readThinking(until closing: String) -> State? {
        // A call that the thinking goes on past was only thought about, so it waits for the reply's end.
        let isClosed = unread.firstMark(of: [closing]) != nil
        let (text, mark) = take(until: isClosed ? [closing] : [closing] + callStarts)
        thought += text
        if isClosed { return pass(closing, to: .answer) }
        guard mark != nil, isLast, let form = format.calls else { return nil }

        // The thinking was never closed, so the calls that end it count.
        var calls: [ToolCall] = []
        for span in isCut ? [] : form.findAll(in: unread, tools: tools, isCut: false).reversed() {
            guard unread.trimmedAtEnd.endIndex <= span.range.upperBound else { break }
            unread = unread[..<span.range.lowerBound].trimmedAtEnd
            calls = span.calls + calls
        }
        thought += unread
        add(calls: calls)
        return nil
    }

    private mutating func readAnswer() -> State? {
        if format.calls?.opening == "", !hasAnswered {
            let first = unread.trimmedAtStart.first
            if first?.isOne(of: "{[") == true { return .call }
            if first == nil && !isLast { return nil }
        }
        let strays = format.thinking.flatMap { $0.recurs ? [$0.opening, $0.closing] : nil } ?? []
        let isInJSON = answerIsJSON && hasAnswered
        let (text, mark) = take(until: isInJSON ? [] : callStarts + strays)
        say(text)
        guard let mark else { return nil }
        return strays.contains(mark) ? pass(mark, to: mark == strays[0] ? .afterStrayOpening : .answer) : .call
    }

    private mutating func readCalls(_ form: CallFormat) -> State? {
        // An argument may spell the closing mark, so each one is tried.
        while !form.closing.isEmpty, let found = unread.dropFirst(searched).firstMark(of: [form.closing]) {
            let end = found.index + form.closing.unicodeScalars.count
            searched = end - unread.startIndex
            guard let span = form.read(unread[..<end], tools: tools), span.range.upperBound == end else { continue }
            add(calls: span.calls)
            unread = unread[end...]
            searched = 0
            followsMark = true
            return .answer
        }
        searched = max(searched, unread.count - form.closing.unicodeScalars.count)
        guard isLast else { return nil }
        // What is no call stays text.
        var rest = unread
        for span in form.findAll(in: unread, tools: tools, isCut: isCut) {
            say(rest.prefix(max(0, span.range.lowerBound - rest.startIndex)).trimmedAtEnd)
            add(calls: span.calls)
            rest = unread[span.range.upperBound...].trimmedAtStart
        }
        say(rest)
        return nil
    }
}
