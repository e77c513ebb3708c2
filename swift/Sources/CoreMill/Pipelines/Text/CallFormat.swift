/// One family's form of tool call, by the manifest's name for it.
enum CallFormat: String, CaseIterable, Sendable {
    case gemma, tagged, hermes, pythonic, mistral, granite, minicpm, llama

    /// Calls, and where they stand in a text.
    struct Span {
        let range: Range<Int>
        let calls: [ToolCall]
    }

    /// The mark before a call. With none, calls can only start the reply.
    var opening: String {
        switch self {
        case .gemma: "<|tool_call>"
        case .tagged, .hermes: "<tool_call>"
        case .pythonic: "<|tool_call_start|>"
        case .mistral: "[TOOL_CALLS]"
        case .granite: "<|tool_call|>"
        case .minicpm: "<function"
        case .llama: ""
        }
    }

    /// The mark after a call, if there is one.
    var closing: String {
        switch self {
        case .gemma: "<tool_call|>"
        case .tagged, .hermes: "</tool_call>"
        case .pythonic: "<|tool_call_end|>"
        case .minicpm: "</function>"
        case .mistral, .granite, .llama: ""
        }
    }

    var innerMarks: [String] {
        switch self {
        case .gemma: [LiteralScanner.gemmaQuote]
        case .mistral: ["[ARGS]", "[CALL_ID]"]
        case .minicpm: ["<param", "</param>"]
        default: []
        }
    }

    /// The texts that a call can start with. Qwen3.5 sometimes leaves out its opening mark.
    var starts: [String] { self == .tagged ? [opening, CallScanner.functionTag] : opening.isEmpty ? [] : [opening] }

    /// Returns what stands, after the opening mark, around the JSON arguments of a call that is required.
    func aroundArguments(of name: String) -> (before: String, after: String) {
        let object = #"{"name": "\#(name)", "\#(self == .llama ? "parameters" : "arguments")": "#
        return switch self {
        case .hermes, .tagged: ("\n" + object, "}")
        case .mistral, .granite: ("[" + object, "}]")
        case .minicpm: (#" name="\#(name)">"#, "")
        case .gemma, .pythonic, .llama: (object, "}")
        }
    }

    /// Reads the calls at the start of `text`. Returns nil if there is no whole call.
    func read(_ text: Scalars, tools: [Tool], isLenient: Bool = false) -> Span? {
        let reader = CallScanner(tools: tools, isLenient: isLenient)
        let notation =
            switch self {
            case .gemma: reader.gemmaCalls
            case .tagged, .hermes: reader.taggedCalls
            case .pythonic, .llama: reader.pythonCalls
            case .mistral: reader.mistralCalls
            case .granite: reader.jsonCalls
            case .minicpm: reader.xmlCalls
            }
        var scanner = LiteralScanner(rest: text)
        let isMarked = scanner.skip(opening) && !opening.isEmpty
        guard let calls = try? notation(&scanner), !calls.isEmpty else { return nil }
        if !closing.isEmpty, !scanner.sees(opening), !scanner.isAtEnd {
            scanner.skip("}")
            guard scanner.skip(closing) else { return nil }
        }
        // Without a mark, only the name of a tool tells a call from other text.
        guard isMarked || calls.allSatisfy({ call in tools.contains { $0.name == call.name } }) else { return nil }
        return Span(range: text.startIndex..<scanner.rest.startIndex, calls: calls)
    }

    /// Finds the calls in the end of a reply.
    ///
    /// Nothing is mended in a reply that `isCut`, as what looks like a slip may be an unfinished argument.
    func findAll(in text: Scalars, tools: [Tool], isCut: Bool) -> [Span] {
        var spans: [Span] = []
        var next = starts.isEmpty ? text.startIndex : text.firstMark(of: starts)?.index
        while let start = next {
            var span = read(text[start...], tools: tools)
            if span == nil && isCut { break }
            span = span ?? read(text[start...], tools: tools, isLenient: true)
            if let span { spans.append(span) }
            next = text[min(span?.range.upperBound ?? start + 1, text.endIndex)...].firstMark(of: starts)?.index
        }
        return spans
    }

    /// Writes calls as the model would, for a chat template that does not show them itself.
    func write(_ calls: [ToolCall]) -> String {
        func json(_ call: ToolCall, key: String = "arguments") -> JSONValue {
            .object([("name", .string(call.name)), (key, call.arguments)])
        }
        switch self {
        case .hermes: return calls.map { "<tool_call>\n\(json($0))\n</tool_call>" }.joined(separator: "\n")
        case .tagged: return calls.map(Self.taggedText).joined(separator: "\n")
        case .pythonic: return "\(opening)[\(calls.map(Self.pythonText).joined(separator: ", "))]\(closing)"
        case .gemma: return calls.map { "\(opening)call:\($0.name)\(Self.gemmaText($0.arguments))\(closing)" }.joined()
        case .minicpm: return calls.map(Self.xmlText).joined(separator: "\n")
        case .mistral, .granite: return opening + JSONValue.array(calls.map { json($0) }).description
        case .llama: return calls.map { json($0, key: "parameters").description }.joined(separator: "; ")
        }
    }

    private static func taggedText(_ call: ToolCall) -> String {
        let parameters = (call.arguments.members ?? []).map {
            "<parameter=\($0.key)>\n\($0.value.stringValue ?? $0.value.description)\n</parameter>\n"
        }
        return "<tool_call>\n<function=\(call.name)>\n\(parameters.joined())</function>\n</tool_call>"
    }

    private static func xmlText(_ call: ToolCall) -> String {
        let parameters = (call.arguments.members ?? []).map { member in
            let text = member.value.stringValue ?? member.value.description
            let isPlain = !text.unicodeScalars.contains { $0.isOne(of: "<&\n") }
            return "<param name=\"\(member.key)\">\(isPlain ? text : "<![CDATA[\(text)]]>")</param>"
        }
        return "<function name=\"\(call.name)\">\(parameters.joined())</function>"
    }

    private static func pythonText(_ call: ToolCall) -> String {
        let words = ["true": "True", "false": "False", "null": "None"]
        let arguments = (call.arguments.members ?? []).map {
            "\($0.key)=\(words[$0.value.description] ?? $0.value.description)"
        }
        return "\(call.name)(\(arguments.joined(separator: ", ")))"
    }

    private static func gemmaText(_ value: JSONValue) -> String {
        switch value {
        case .object(let members): "{\(members.map { "\($0.key):\(gemmaText($0.value))" }.joined(separator: ","))}"
        case .array(let items): "[\(items.map(gemmaText).joined(separator: ","))]"
        case .string(let text): LiteralScanner.gemmaQuote + text + LiteralScanner.gemmaQuote
        default: value.description
        }
    }
}
