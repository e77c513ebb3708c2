import Foundation

/// Reads tool calls in each family's notation. A mismatch throws `NotACall`.
struct CallScanner {
    static let functionTag = "<function="

    let tools: [Tool]
    /// Whether to mend the slips that models are known to make.
    let isLenient: Bool

    private func schema(of name: String) -> SchemaView {
        SchemaView(tools.first { $0.name == name }?.parameters ?? [:])
    }

    private func call(_ name: String, _ written: Literal) throws -> ToolCall {
        var arguments = written
        if case .string(let json) = written {  // JSON text, as in OpenAI's shape
            arguments = try LiteralScanner.parse(json.isEmpty ? "{}" : json)
        }
        guard !name.isEmpty, let members = arguments.members else { throw NotACall() }
        let schema = schema(of: name)
        let typed = try members.map { ($0.key, try $0.value.typed(by: schema.member($0.key))) }
        // Mistral's templates take only ids of nine letters and digits.
        return ToolCall(id: String(UUID().uuidString.suffix(9)), name: name, arguments: .object(typed))
    }

    private func jsonCall(_ written: Literal) throws -> ToolCall {
        let object = written["function"].flatMap { $0.members == nil ? nil : $0 } ?? written
        // Any other key may be an argument that has strayed, and would be lost.
        let others = (object.members ?? []).filter {
            !["name", "function", "id", "type", "description"].contains($0.key)
        }
        guard others.count <= 1, others.allSatisfy({ ["arguments", "parameters", "args"].contains($0.key) }),
            object["description"] == nil || !others.isEmpty,
            case .string(let name)? = object["name"] ?? object["function"]
        else { throw NotACall() }
        return try call(name, others.first?.value ?? .object([]))
    }

    /// Reads `{"name": …, "arguments": …}`: one, a list, or several in a row.
    func jsonCalls(_ scanner: inout LiteralScanner) throws -> [ToolCall] {
        let value = try scanner.value()
        var calls = if case .list(let items) = value { try items.map(jsonCall) } else { [try jsonCall(value)] }
        while true {
            var ahead = scanner
            if !ahead.skip(";") { ahead.skip(",") }
            guard ahead.sees("{"), let next = try? jsonCall(ahead.value()) else { break }
            calls.append(next)
            scanner = ahead
        }
        var ahead = scanner
        if ahead.skip(","), ahead.sees("\"") || ahead.sees("'") { throw NotACall() }  // a key after one brace too many
        scanner.skip(";")
        return calls
    }

    /// Reads `<function=name> <parameter=key> value </parameter> </function>`, or JSON.
    func taggedCalls(_ scanner: inout LiteralScanner) throws -> [ToolCall] {
        var calls: [ToolCall] = []
        while case var ahead = scanner, ahead.skip(Self.functionTag), let name = ahead.name(), ahead.skip(">") {
            scanner = ahead
            var unread = schema(of: name).keys
            var members: [Literal.Member] = []
            while let (key, end) = scanner.rest.trimmedAtStart.parameterTag {
                scanner.rest = scanner.rest[end...]
                unread.remove(key.trimmed)
                let body = try tagBody(&scanner.rest, unread: unread).dropping("\n")
                members.append(
                    .init(key: key.trimmed, value: .tagBody(body.dropLast(body.last == "\n" ? 1 : 0).string)))
            }
            guard scanner.skip("</function>") || scanner.sees("</tool_call>") else { throw NotACall() }
            calls.append(try call(name, Literal(members: members)))
        }
        return calls.isEmpty ? try jsonCalls(&scanner) : calls
    }

    /// Reads a parameter's value, through its closing tag. `unread` has the keys that may still come.
    private func tagBody(_ rest: inout Scalars, unread: Set<String>) throws -> Scalars {
        let text = rest
        var depth = 0  // a value may itself be about tool calls
        var guess: Int?  // where the value ends if its closing tag is missing
        for index in text.indices where text[index] == "<" {
            let tag = text[index...]
            var isBoundary = tag.hasPrefix("</function>") || tag.hasPrefix("</tool_call>")
            if tag.hasPrefix("</parameter>") {
                let after = tag.dropping("</parameter>")
                isBoundary = ["<parameter=", "</function>", "</tool_call>"].contains(
                    where: after.trimmedAtStart.hasPrefix)
                if isBoundary && depth == 0 {
                    rest = after
                    return text[..<index]
                }
                depth = max(0, depth - 1)
            } else if let (key, _) = tag.parameterTag {
                isBoundary = index == text.startIndex || text[index - 1].isOne(of: "\n>") || unread.contains(key)
                if isBoundary { depth += 1 }  // the others are only mentioned
            }
            if isBoundary && guess == nil { guess = index }
        }
        guard isLenient, let guess else { throw NotACall() }
        rest = text[guess...].dropping("</parameter>")
        return text[..<guess]
    }

    /// Reads what follows `<function`: `name="f">`, and then each `<param name="key">value</param>`, or JSON.
    func xmlCalls(_ scanner: inout LiteralScanner) throws -> [ToolCall] {
        guard let name = scanner.xmlName(after: "") else { throw NotACall() }
        if scanner.sees("{") { return [try call(name, scanner.value())] }
        var members: [Literal.Member] = []
        while let key = scanner.xmlName(after: "<param") {
            members.append(.init(key: key, value: .tagBody(try xmlValue(&scanner))))
        }
        guard isLenient || scanner.sees("</function>") else { throw NotACall() }  // more may have been coming
        return [try call(name, Literal(members: members))]
    }

    private func xmlValue(_ scanner: inout LiteralScanner) throws -> String {
        let text = scanner.rest
        if scanner.skip("<![CDATA[") {
            let body = scanner.rest
            for index in body.indices where body[index...].hasPrefix("]]>") {
                scanner.rest = body[index...].dropping("]]>")
                if scanner.skip("</param>") { return body[..<index].string }
            }
            throw NotACall()
        }
        for index in text.indices where text[index] == "<" {
            scanner.rest = text[index...]
            var ahead = scanner
            let isClosed = scanner.skip("</param>")
            guard isClosed || ahead.sees("</function>") || ahead.xmlName(after: "<param") != nil else { continue }
            guard isClosed || isLenient else { break }
            let entities = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&apos;", "'"), ("&amp;", "&")]
            let value = entities.reduce(text[..<index].string) {
                $0.replacingOccurrences(of: $1.0, with: $1.1, options: .literal)
            }
            return isClosed ? value : value.trimmed
        }
        throw NotACall()
    }

    /// Reads `[name(key=value), …]`, or JSON.
    func pythonCalls(_ scanner: inout LiteralScanner) throws -> [ToolCall] {
        var ahead = scanner
        ahead.skip("[")
        if ahead.sees("{") { return try jsonCalls(&scanner) }
        scanner.isPython = true
        return try scanner.skip("[") ? scanner.items(until: "]", pythonCall) : [pythonCall(&scanner)]
    }

    private func pythonCall(_ scanner: inout LiteralScanner) throws -> ToolCall {
        guard let name = scanner.name(), scanner.skip("(") else { throw NotACall() }
        return try call(name, Literal(members: scanner.items(until: ")", pythonArgument)))
    }

    private func pythonArgument(_ scanner: inout LiteralScanner) throws -> Literal.Member {
        let key = try scanner.word(endingAt: ",=()[]{}\"'")
        try scanner.expect("=")
        // LFM2.5's template does not escape the quotes in a text, so the model does not either.
        if isLenient, let quote = ["\"", "'"].first(where: scanner.sees),
            let body = LiteralScanner.body(
                of: scanner.rest.trimmedAtStart.dropFirst(), closedBy: quote, isEnd: Self.followsArgument)
        {
            scanner.rest = scanner.rest[body.endIndex...].dropFirst()
            return .init(key: key, value: .string(try LiteralScanner.unescape(body, isPython: true)))
        }
        return .init(key: key, value: try scanner.value())
    }

    /// Returns whether `text` starts with another argument, another call, or the end of the calls.
    private static func followsArgument(_ text: Scalars) -> Bool {
        var scanner = LiteralScanner(rest: text)
        if scanner.skip(",") { return scanner.name() != nil && scanner.skip("=") }
        guard scanner.skip(")") else { return false }
        if scanner.skip(",") { return scanner.name() != nil && scanner.rest.first == "(" }
        scanner.skip("]")
        return scanner.sees("<|tool_call_end|>") || scanner.isAtEnd
    }

    /// Reads `call:name{key:<|"|>text<|"|>,other:1}`, or JSON.
    func gemmaCalls(_ scanner: inout LiteralScanner) throws -> [ToolCall] {
        guard scanner.skip("call:") || scanner.skip(":") else { return try jsonCalls(&scanner) }
        guard let name = scanner.name() else { throw NotACall() }
        return [try call(name, scanner.value())]
    }

    /// Reads `name[ARGS]{…}`, or JSON.
    func mistralCalls(_ scanner: inout LiteralScanner) throws -> [ToolCall] {
        guard let name = scanner.name() else { return try jsonCalls(&scanner) }
        if scanner.skip("[CALL_ID]") { _ = scanner.name() }
        scanner.skip("[ARGS]")
        return [try call(name, scanner.value())]
    }
}

extension LiteralScanner {
    /// Consumes `tag` and then `name="…">`, if both come next, and returns that name.
    fileprivate mutating func xmlName(after tag: String) -> String? {
        var ahead = self
        guard ahead.skip(tag), ahead.skip("name"), ahead.skip("="), ahead.skip("\"") || ahead.skip("'"),
            let name = ahead.take(while: { !$0.isOne(of: "\"'<>") }), ahead.skip("\"") || ahead.skip("'"),
            ahead.skip(">")
        else { return nil }
        self = ahead
        return name
    }

    /// Consumes a tool's name: letters, digits, `_`, `.` and `-`.
    fileprivate mutating func name() -> String? {
        take { $0.properties.isAlphabetic || $0.properties.numericType != nil || $0.isOne(of: "_.-") }
    }
}

extension Scalars {
    /// The key of the `<parameter=key>` that this text starts with, and where that tag ends.
    fileprivate var parameterTag: (key: String, end: Int)? {
        guard hasPrefix("<parameter=") else { return nil }
        let key = dropping("<parameter=").prefix { !$0.isOne(of: "<>\n") }
        return !key.isEmpty && self[key.endIndex...].first == ">" ? (key.string, key.endIndex + 1) : nil
    }
}
