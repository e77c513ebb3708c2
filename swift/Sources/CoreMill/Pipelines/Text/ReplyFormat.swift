import Foundation

/// How a model writes its thinking and its tool calls, told from the marks in its chat template.
struct ReplyFormat: Sendable {
    struct Thinking: Sendable {
        let opening: String
        let closing: String
        /// It follows the opening.
        var label = ""
    }

    /// With no `opening`, a call is the whole reply. With no `closing`, it runs to the reply's end.
    struct Calls: Sendable {
        /// A template that has any of these uses this format.
        let signs: [String]
        let opening: String
        let closing: String
        var innerMarks: [String] = []
        fileprivate var native: Notation = jsonCalls
    }

    private static let thinkings = [
        Thinking(opening: "<think>", closing: "</think>"),
        Thinking(opening: "<|channel>", closing: "<channel|>", label: "thought"),
        Thinking(opening: "[THINK]", closing: "[/THINK]"),
    ]

    private static let callFormats = [
        Calls(
            signs: ["<|tool_call>"], opening: "<|tool_call>", closing: "<tool_call|>", innerMarks: [bracedQuote],
            native: bracedCalls),
        Calls(signs: ["<tool_call>"], opening: "<tool_call>", closing: "</tool_call>", native: taggedCalls),
        Calls(
            signs: ["<|tool_call_start|>", "<|tool_list_start|>", "List of tools: "], opening: "<|tool_call_start|>",
            closing: "<|tool_call_end|>", native: pythonCalls),
        Calls(
            signs: ["[TOOL_CALLS]"], opening: "[TOOL_CALLS]", closing: "", innerMarks: ["[ARGS]", "[CALL_ID]"],
            native: namedCalls),
        Calls(signs: ["\"parameters\": "], opening: "", closing: ""),
    ]

    let thinking: Thinking?
    let calls: Calls?

    init(template: String?) {
        let template = template ?? ""
        thinking = Self.thinkings.first { template.contains($0.opening) || template.contains($0.closing) }
        calls = Self.callFormats.first { $0.signs.contains { template.contains($0) } }
    }

    func marks(withCalls: Bool = true) -> [String] {
        let calls = withCalls ? calls : nil
        let all = [thinking?.opening, thinking?.closing, calls?.opening, calls?.closing].compactMap(\.self)
        return all.filter { !$0.isEmpty } + (calls?.innerMarks ?? [])
    }
}

extension ReplyFormat.Calls {
    /// Nil unless `text` is one or more whole calls.
    func parse(_ text: Bytes, tools: [Tool]) -> [ToolCall]? {
        func isSound(_ call: Call) -> Bool {
            guard case .object = call.arguments else { return false }
            return !opening.isEmpty || tools.contains { $0.name == call.name }
        }
        guard let calls = jsonCalls(text, tools) ?? native(text, tools), !calls.isEmpty, calls.allSatisfy(isSound)
        else { return nil }
        // Some templates take only ids of nine letters and digits.
        return calls.map { ToolCall(id: String(UUID().uuidString.suffix(9)), name: $0.name, arguments: $0.arguments) }
    }
}

private typealias Call = (name: String, arguments: JSONValue)
private typealias Notation = @Sendable (Bytes, [Tool]) -> [Call]?

private let bracedQuote = "<|\"|>"
private let pythonWords: [String: JSONValue] = ["True": true, "False": false, "None": .null]

/// `{"name": …, "arguments": …}`, or a list of those.
private func jsonCalls(_ text: Bytes, _: [Tool]) -> [Call]? {
    guard let value = JSONValue(parsing: text.string) else { return nil }
    let items = if case .array(let items) = value { items } else { [value] }
    let calls = items.compactMap { item -> Call? in
        let given = item["arguments"] ?? item["parameters"] ?? [:]
        return item["name"]?.stringValue.map { ($0, given.stringValue.flatMap(JSONValue.init(parsing:)) ?? given) }
    }
    return calls.count == items.count ? calls : nil
}

/// `<function=name> <parameter=key> value </parameter> </function>`
private func taggedCalls(_ text: Bytes, _ tools: [Tool]) -> [Call]? {
    var (scanner, members) = (LiteralScanner(text), [(key: String, value: JSONValue)]())
    guard scanner.skip("<function="), let name = scanner.take(through: ">")?.string else { return nil }
    while scanner.skip("<parameter=") {
        guard let key = scanner.take(through: ">")?.string, var written = scanner.take(through: "</parameter>")
        else { return nil }
        if written.first == 10 { written.removeFirst() }
        if written.last == 10 { written.removeLast() }
        // Text has no quotes in this form, so only the schema tells 7 from "7".
        let schema = tools.first { $0.name == name }?.parameters["properties"]?[key] ?? [:]
        func items(_ value: JSONValue?) -> [JSONValue] {
            if case .array(let all)? = value { all } else { [value ?? .null] }
        }
        let isText = ([schema] + items(schema["anyOf"])).contains {
            items($0["type"]).contains("string") || items($0["enum"]).contains(.string(written.string))
        }
        let value = pythonWords[written.trimmedAtStart.trimmedAtEnd.string] ?? JSONValue(parsing: written.string)
        members.append((key, (isText ? nil : value) ?? .string(written.string)))
    }
    return scanner.skip("</function>") && scanner.isAtEnd ? [(name, .object(members))] : nil
}

/// `[name(key=value), …]`
private func pythonCalls(_ text: Bytes, _: [Tool]) -> [Call]? {
    var scanner = LiteralScanner(text) { scanner in
        if scanner.skip("'") { return scanner.string(closedBy: "'") }
        return pythonWords.first { scanner.skip($0.key) }?.value
    }
    func call(_ scanner: inout LiteralScanner) -> Call? {
        let name = scanner.word()
        guard !name.isEmpty, scanner.skip("(") else { return nil }
        return scanner.list(until: ")") { scanner -> (key: String, value: JSONValue)? in
            let key = scanner.word()
            return scanner.skip("=") ? scanner.value().map { (key, $0) } : nil
        }.map { (name, .object($0)) }
    }
    let calls = scanner.skip("[") ? scanner.list(until: "]", call) : call(&scanner).map { [$0] }
    return scanner.isAtEnd ? calls : nil
}

/// `call:name{key:<|"|>text<|"|>,other:1}`
private func bracedCalls(_ text: Bytes, _: [Tool]) -> [Call]? {
    var scanner = LiteralScanner(text) { scanner in
        if scanner.skip(bracedQuote) { return scanner.take(through: bracedQuote).map { .string($0.string) } }
        var ahead = scanner
        let key = ahead.word()
        guard !key.isEmpty, ahead.rest.trimmedAtStart.starts(with: ":".utf8) else { return nil }
        scanner = ahead
        return .string(key)
    }
    guard scanner.skip("call:"), case let name = scanner.word(), let arguments = scanner.value() else { return nil }
    return scanner.isAtEnd ? [(name, arguments)] : nil
}

/// `name[ARGS]{…}`, with `[TOOL_CALLS]` between calls.
private func namedCalls(_ text: Bytes, _: [Tool]) -> [Call]? {
    var (scanner, calls) = (LiteralScanner(text), [Call]())
    repeat {
        let name = scanner.word()
        guard scanner.take(through: "[ARGS]") != nil, let arguments = scanner.value() else { return nil }
        calls.append((name, arguments))
    } while scanner.skip("[TOOL_CALLS]")
    return scanner.isAtEnd ? calls : nil
}
