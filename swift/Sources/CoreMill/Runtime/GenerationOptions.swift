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
    /// Variables for the chat template, such as `["enable_thinking": false]`.
    public var templateVariables: [String: JSONValue] = [:] { didSet { given.insert(.templateVariables) } }
    /// Keeps each token's log-probability, and those of this many of the best tokens in its place.
    public var logprobs: Int? { didSet { given.insert(.logprobs) } }

    private var given: Set<Name> = []

    private enum Name {
        case maxTokens, temperature, topK, topP, minP, seed, repetitionPenalty, presencePenalty
        case frequencyPenalty, logitBias, logitProcessors, stop, endIDs, tools, templateVariables, logprobs
    }

    /// Creates options from those that are used most. Nil leaves one unset. Set the others as properties.
    public init(
        maxTokens: Int? = nil, temperature: Double? = nil, topK: Int? = nil, topP: Double? = nil, seed: UInt64? = nil,
        stop: [String]? = nil, tools: [Tool]? = nil, templateVariables: [String: JSONValue]? = nil
    ) {
        // Through key paths, as an initializer's own assignments call no observer.
        if let maxTokens { set(\.maxTokens, to: maxTokens) }
        if let temperature { set(\.temperature, to: temperature) }
        if let topK { set(\.topK, to: topK) }
        if let topP { set(\.topP, to: topP) }
        if let seed { set(\.seed, to: seed) }
        if let stop { set(\.stop, to: stop) }
        if let tools { set(\.tools, to: tools) }
        if let templateVariables { set(\.templateVariables, to: templateVariables) }
    }

    private mutating func set<Value>(_ option: WritableKeyPath<Self, Value>, to value: Value) {
        self[keyPath: option] = value
    }

    /// Returns these options, with each one that was set in `other` taken from there.
    func overridden(by other: Self) -> Self {
        var merged = self
        for name in other.given {
            switch name {
            case .maxTokens: merged.maxTokens = other.maxTokens
            case .temperature: merged.temperature = other.temperature
            case .topK: merged.topK = other.topK
            case .topP: merged.topP = other.topP
            case .minP: merged.minP = other.minP
            case .seed: merged.seed = other.seed
            case .repetitionPenalty: merged.repetitionPenalty = other.repetitionPenalty
            case .presencePenalty: merged.presencePenalty = other.presencePenalty
            case .frequencyPenalty: merged.frequencyPenalty = other.frequencyPenalty
            case .logitBias: merged.logitBias = other.logitBias
            case .logitProcessors: merged.logitProcessors = other.logitProcessors
            case .stop: merged.stop = other.stop
            case .endIDs: merged.endIDs = other.endIDs
            case .tools: merged.tools = other.tools
            case .templateVariables: merged.templateVariables = other.templateVariables
            case .logprobs: merged.logprobs = other.logprobs
            }
        }
        return merged
    }

    /// The name of the first option that reads the logits, or may choose another token than the best.
    var needingLogits: String? {
        let uses: [(name: String, isSet: Bool)] = [
            ("temperature", temperature > 0 && topK != 1), ("repetitionPenalty", repetitionPenalty != 1),
            ("presencePenalty", presencePenalty != 0), ("frequencyPenalty", frequencyPenalty != 0),
            ("logitBias", !logitBias.isEmpty), ("logitProcessors", !logitProcessors.isEmpty),
            ("logprobs", logprobs != nil),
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
            (templateVariables["messages"] == nil, "templateVariables cannot replace the messages"),
            (templateVariables["tools"] == nil, "templateVariables cannot replace the tools"),
        ]
        if let (_, rule) = rules.first(where: { !$0.holds }) { throw CoreMillError.invalidInput("The option \(rule).") }
    }
}
