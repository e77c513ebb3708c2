/// How a reply is made. The defaults decode greedily until the model ends or the context is full.
///
/// It remembers which options were set. In one turn of a ``Chat`` those replace the chat's own, and the rest stay.
public struct GenerationOptions: Sendable {
    /// Changes the logits before a token is chosen. It also gets the reply's ids so far. -∞ forbids a token.
    public typealias LogitProcessor = @Sendable (_ scores: inout [Float], _ tokens: [Int]) throws -> Void

    /// The most tokens in the reply. Nil is up to the context.
    public var maxTokens: Int? { didSet { given.insert(.maxTokens) } }
    /// The sampling temperature. 0 decodes greedily.
    public var temperature = 0.0 { didSet { given.insert(.temperature) } }
    /// Samples among this many tokens.
    public var topK: Int? { didSet { given.insert(.topK) } }
    /// Samples among the best tokens that hold this much probability.
    public var topP = 1.0 { didSet { given.insert(.topP) } }
    /// Leaves out tokens whose probability is under this share of the best one's.
    public var minP = 0.0 { didSet { given.insert(.minP) } }
    /// Makes sampling repeatable. Python's coremill makes other draws from the same seed.
    public var seed: UInt64? { didSet { given.insert(.seed) } }
    /// Discourages the tokens of the prompt and of the reply so far, if it is above 1.
    public var repetitionPenalty = 1.0 { didSet { given.insert(.repetitionPenalty) } }
    /// The amount that is taken once from the logit of each token that the reply has.
    public var presencePenalty = 0.0 { didSet { given.insert(.presencePenalty) } }
    /// The amount that is taken from a token's logit for each time that the reply has it.
    public var frequencyPenalty = 0.0 { didSet { given.insert(.frequencyPenalty) } }
    /// The amounts that are added to the logits of these ids.
    public var logitBias: [Int: Double] = [:] { didSet { given.insert(.logitBias) } }
    /// Functions that change the logits. They run in order, after the biases and penalties.
    public var logitProcessors: [LogitProcessor] = [] { didSet { given.insert(.logitProcessors) } }
    /// Stop strings: the reply ends before the first of them.
    public var stop: [String] = [] { didSet { given.insert(.stop) } }
    /// The ids that end a reply. Nil is the model's own.
    public var endIDs: Set<Int>? { didSet { given.insert(.endIDs) } }
    /// The tools that the model may call.
    public var tools: [Tool] = [] { didSet { given.insert(.tools) } }
    /// Whether the model must call a tool. In a chat that runs tools, it holds for a turn's first reply.
    public var toolChoice = ToolChoice.automatic { didSet { given.insert(.toolChoice) } }
    /// How many times a chat runs tools in one turn. The calls of the next reply are returned to the app.
    public var maxToolRounds = 8 { didSet { given.insert(.maxToolRounds) } }
    /// The schema that the reply's JSON must follow. The model does not see it, so say in the prompt what you want.
    public var jsonSchema: JSONSchema? { didSet { given.insert(.jsonSchema) } }
    /// Variables for the chat template, such as `["enable_thinking": false]`.
    public var templateVariables: [String: JSONValue] = [:] { didSet { given.insert(.templateVariables) } }
    /// Keeps each token's log-probability, and those of this many of the best tokens in its place.
    public var logprobs: Int? { didSet { given.insert(.logprobs) } }
    /// Whether each step also checks proposed tokens, where the bundle can. That saves steps, and keeps the reply.
    public var speculates = true { didSet { given.insert(.speculates) } }
    /// A smaller model with the same tokenizer, to propose tokens. It is left out when the options are encoded.
    public var draft: ModelBundle? { didSet { given.insert(.draft) } }

    private var given: Set<Name> = []

    private enum Name: String, CodingKey {
        case maxTokens, temperature, topK, topP, minP, seed, repetitionPenalty, presencePenalty, frequencyPenalty
        case logitBias, logitProcessors, stop, endIDs, tools, toolChoice, maxToolRounds, jsonSchema, templateVariables
        case logprobs, speculates, draft

        var field: Field {
            switch self {
            case .maxTokens: Field(\.maxTokens)
            case .temperature: Field(\.temperature)
            case .topK: Field(\.topK)
            case .topP: Field(\.topP)
            case .minP: Field(\.minP)
            case .seed: Field(\.seed)
            case .repetitionPenalty: Field(\.repetitionPenalty)
            case .presencePenalty: Field(\.presencePenalty)
            case .frequencyPenalty: Field(\.frequencyPenalty)
            case .logitBias: Field(\.logitBias)
            case .logitProcessors: Field(uncoded: \.logitProcessors, isEmpty: \.isEmpty)
            case .stop: Field(\.stop)
            case .endIDs: Field(\.endIDs)
            case .tools: Field(\.tools)
            case .toolChoice: Field(\.toolChoice)
            case .maxToolRounds: Field(\.maxToolRounds)
            case .jsonSchema: Field(\.jsonSchema)
            case .templateVariables: Field(\.templateVariables)
            case .logprobs: Field(\.logprobs)
            case .speculates: Field(\.speculates)
            case .draft: Field(uncoded: \.draft, isEmpty: { _ in true })  // the reply is the same without it
            }
        }
    }

    /// Creates options from those that are used most. Nil leaves one unset. Set the others as properties.
    public init(
        maxTokens: Int? = nil, temperature: Double? = nil, topK: Int? = nil, topP: Double? = nil, seed: UInt64? = nil,
        stop: [String]? = nil, tools: [Tool]? = nil, toolChoice: ToolChoice? = nil, jsonSchema: JSONSchema? = nil,
        templateVariables: [String: JSONValue]? = nil
    ) {
        // Through key paths, as an initializer's own assignments call no observer.
        if let maxTokens { set(\.maxTokens, to: maxTokens) }
        if let temperature { set(\.temperature, to: temperature) }
        if let topK { set(\.topK, to: topK) }
        if let topP { set(\.topP, to: topP) }
        if let seed { set(\.seed, to: seed) }
        if let stop { set(\.stop, to: stop) }
        if let tools { set(\.tools, to: tools) }
        if let toolChoice { set(\.toolChoice, to: toolChoice) }
        if let jsonSchema { set(\.jsonSchema, to: jsonSchema) }
        if let templateVariables { set(\.templateVariables, to: templateVariables) }
    }

    private mutating func set<Value>(_ option: WritableKeyPath<Self, Value>, to value: Value) {
        self[keyPath: option] = value
    }

    /// Returns these options, with each one that was set in `other` taken from there.
    func overridden(by other: Self) -> Self {
        var merged = self
        for name in other.given { name.field.copy(&merged, other) }
        return merged
    }

    /// The tools that the model is told of.
    var shownTools: [Tool] { toolChoice == .never ? [] : tools }

    /// The tools that the reply may call.
    var callableTools: [Tool] {
        if case .named(let name) = toolChoice { tools.filter { $0.name == name } } else { shownTools }
    }

    var mustCall: Bool { toolChoice != .automatic && toolChoice != .never }

    /// The name of the first option that reads the logits, or may choose another token than the best.
    var needingLogits: String? {
        let uses: [(name: String, isSet: Bool)] = [
            ("temperature", temperature > 0 && topK != 1), ("repetitionPenalty", repetitionPenalty != 1),
            ("presencePenalty", presencePenalty != 0), ("frequencyPenalty", frequencyPenalty != 0),
            ("logitBias", !logitBias.isEmpty), ("logitProcessors", !logitProcessors.isEmpty),
            ("logprobs", logprobs != nil), ("jsonSchema", jsonSchema != nil), ("toolChoice", mustCall),
        ]
        return uses.first { $0.isSet }?.name
    }

    func check(vocabulary: Int) throws {
        let ids = 0..<vocabulary
        let rules: [(holds: Bool, String)] = [
            (maxTokens ?? 1 >= 1, "maxTokens must be 1 or more"),
            (temperature >= 0 && temperature.isFinite, "temperature must be a number of 0 or more"),
            (topK ?? 1 >= 1, "topK must be 1 or more"),
            (topP > 0 && topP <= 1, "topP must be above 0 and at most 1"),
            ((0...1).contains(minP), "minP must be from 0 to 1"),
            ((0.01...100).contains(repetitionPenalty), "repetitionPenalty must be from 0.01 to 100"),
            ((-2...2).contains(presencePenalty), "presencePenalty must be from -2 to 2"),
            ((-2...2).contains(frequencyPenalty), "frequencyPenalty must be from -2 to 2"),
            (logitBias.keys.allSatisfy(ids.contains), "logitBias must have ids below \(vocabulary)"),
            (logitBias.values.allSatisfy { $0 < .infinity }, "logitBias must have numbers"),
            (endIDs?.allSatisfy(ids.contains) ?? true, "endIDs must be ids below \(vocabulary)"),
            (!stop.contains(""), "stop must have no empty text"),
            ((0...vocabulary).contains(logprobs ?? 0), "logprobs must be from 0 to \(vocabulary)"),
            (
                tools.allSatisfy { $0.name.hasMatch(of: #"\A[\w.-]+\z"#) },
                "tools must have names of letters, digits, _, . and -"
            ),
            (Set(tools.map(\.name)).count == tools.count, "tools must not have a name twice"),
            (!mustCall || !callableTools.isEmpty, "toolChoice must have a tool in tools to call"),
            (draft == nil || speculates, "draft proposes tokens, so speculates must be true"),
            (maxToolRounds >= 0, "maxToolRounds must be 0 or more"),
            (templateVariables["messages"] == nil, "templateVariables cannot replace the messages"),
            (templateVariables["tools"] == nil, "templateVariables cannot replace the tools"),
        ]
        if let (_, rule) = rules.first(where: { !$0.holds }) { throw CoreMillError.invalidInput("The option \(rule).") }
    }
}

extension GenerationOptions: Codable {
    /// How one option is copied and coded.
    private struct Field {
        let copy: (inout GenerationOptions, GenerationOptions) -> Void
        var decode: (inout GenerationOptions, KeyedDecodingContainer<Name>, Name) throws -> Void = { _, _, _ in }
        let encode: (GenerationOptions, inout KeyedEncodingContainer<Name>, Name) throws -> Void

        init<Value: Codable>(_ option: WritableKeyPath<GenerationOptions, Value>) {
            copy = { $0[keyPath: option] = $1[keyPath: option] }
            decode = { $0[keyPath: option] = try $1.decode(Value.self, forKey: $2) }
            encode = { try $1.encode($0[keyPath: option], forKey: $2) }
        }

        /// For an option that holds code or a model. To leave it out would change the reply, so it must be empty.
        init<Value>(uncoded option: WritableKeyPath<GenerationOptions, Value>, isEmpty: @escaping (Value) -> Bool) {
            copy = { $0[keyPath: option] = $1[keyPath: option] }
            encode = { options, fields, name in
                guard !isEmpty(options[keyPath: option]) else { return }
                let cause = "The option \(name.rawValue) cannot be encoded. Clear it first, and set it after decoding."
                throw EncodingError.invalidValue(options, .init(codingPath: fields.codingPath, debugDescription: cause))
            }
        }
    }

    /// Decodes options. Those that are absent stay unset.
    public init(from decoder: any Decoder) throws {
        self.init()
        let fields = try decoder.container(keyedBy: Name.self)
        for name in fields.allKeys { try name.field.decode(&self, fields, name) }
    }

    /// Encodes the options that were set. It leaves out the tools' bodies, and throws if there is a logit processor.
    public func encode(to encoder: any Encoder) throws {
        var fields = encoder.container(keyedBy: Name.self)
        for name in given { try name.field.encode(self, &fields, name) }
    }
}
