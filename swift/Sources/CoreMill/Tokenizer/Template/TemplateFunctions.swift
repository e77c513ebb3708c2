import Jinja

/// Why one of the template's filters refuses its arguments.
struct TemplateFault: Error, CustomStringConvertible {
    let description: String

    init(_ description: String) { self.description = description }
}

/// The filters and tests whose results differ between swift-jinja and Jinja2, as Jinja2 has them.
///
/// swift-jinja looks for both among the variables first, under one name. So `string`, which is both, cannot be
/// replaced, and a normalised template prints through `join`. Python's `formats/templates/names.py` lists these too.
enum TemplateFunctions {
    static let all: [String: Value] = [
        "default": function(["default_value", "boolean"], fallback),
        "iterable": function([], isCollection),
        "join": function(["d", "attribute"], join),
        "length": function([], length),
        "list": function([], list),
        "number": function([], isNumber),
        "sequence": function([], isCollection),
        "tojson": function(["ensure_ascii", "indent", "separators", "sort_keys"], json),
        "trim": function(["chars"], trim),
    ]

    /// Makes a function that gives `body` its operand, and a value for each parameter: undefined if there is none.
    private static func function(
        _ parameters: [String], _ body: @escaping @Sendable (Value, [Value]) throws -> Value
    ) -> Value {
        .function { values, keywords, _ in
            guard let operand = values.first, values.count <= parameters.count + 1,
                keywords.keys.allSatisfy(parameters.contains)
            else { throw TemplateFault("a filter or test was given arguments that it does not take") }
            let arguments: [Value] = parameters.enumerated().map { index, name in
                index + 1 < values.count ? values[index + 1] : keywords[name] ?? Value.undefined
            }
            return try body(operand, arguments)
        }
    }

    /// Returns what Python steps through, or nil. An undefined value is empty.
    private static func elements(of value: Value) -> [Value]? {
        switch value {
        case .array(let items): items
        case .object(let members): members.map { Value($0.key) }
        case .string(let text): text.unicodeScalars.map { Value.string(String($0)) }
        case .undefined: []
        default: nil
        }
    }

    private static func neededElements(of value: Value) throws -> [Value] {
        guard let items = elements(of: value) else { throw TemplateFault("\(value.pythonText) is not iterable") }
        return items
    }

    @Sendable private static func list(_ value: Value, _: [Value]) throws -> Value {
        .array(try neededElements(of: value))
    }

    @Sendable private static func length(_ value: Value, _: [Value]) throws -> Value {
        if case .string(let text) = value { return .int(text.unicodeScalars.count) }
        return .int(try neededElements(of: value).count)
    }

    @Sendable private static func isCollection(_ value: Value, _: [Value]) -> Value {
        if case .string = value { return .boolean(true) }
        return .boolean(elements(of: value) != nil)
    }

    @Sendable private static func isNumber(_ value: Value, _: [Value]) -> Value {
        switch value {
        case .boolean, .int, .double: .boolean(true)
        default: .boolean(false)
        }
    }

    @Sendable private static func fallback(_ value: Value, _ arguments: [Value]) -> Value {
        guard value.isUndefined || (arguments[1].isTruthy && !value.isTruthy) else { return value }
        return arguments[0].isUndefined ? .string("") : arguments[0]
    }

    @Sendable private static func join(_ value: Value, _ arguments: [Value]) throws -> Value {
        let path = arguments[1].isNull ? [] : arguments[1].pythonText.split(separator: ".")
        let texts: [String] = try neededElements(of: value).map { path.reduce($0, member).pythonText }
        return .string(texts.joined(separator: arguments[0].pythonText))
    }

    private static func member(of value: Value, named name: Substring) -> Value {
        if case .array(let items) = value, let index = Int(name), items.indices.contains(index) { return items[index] }
        guard case .object(let members) = value else { return .undefined }
        return members.first { $0.key.stringValue == name }?.value ?? Value.undefined
    }

    @Sendable private static func json(_ value: Value, _ arguments: [Value]) throws -> Value {
        let writer = try TemplateJSON(
            ensureASCII: arguments[0], indent: arguments[1], separators: arguments[2], sortKeys: arguments[3])
        return .string(try writer.text(of: value))
    }

    @Sendable private static func trim(_ value: Value, _ arguments: [Value]) -> Value {
        func isKept(_ scalar: Unicode.Scalar) -> Bool {
            if case .string(let listed) = arguments[0] { return !listed.unicodeScalars.contains(scalar) }
            return !scalar.properties.isWhitespace && !(0x1c...0x1f).contains(scalar.value)
        }
        let scalars = value.pythonText.unicodeScalars
        guard let first = scalars.firstIndex(where: isKept), let last = scalars.lastIndex(where: isKept) else {
            return .string("")
        }
        return .string(String(String.UnicodeScalarView(scalars[first...last])))
    }
}
