import Foundation

/// A prompt's ids, with a placeholder for each vector of a picture or a sound.
struct EncodedPrompt: Sendable {
    enum Reply {
        /// It goes on with the prompt's own text.
        case continuation
        /// A text of its own.
        case text
        /// It may have thinking and tool calls.
        case message
    }

    var ids: [Int]
    var reply = Reply.continuation
    /// Each with its placeholders' slots. They are encoded only when the prompt runs.
    var pictures: [(view: any PictureView, slots: [Int])] = []
    var conditioning = Conditioning()
}

/// Encodes prompts and generates replies. It keeps nothing between calls.
struct Generator: Sendable {
    let bundle: ModelBundle

    private var format: ReplyFormat { ReplyFormat(bundle.manifest.text) }

    /// Puts the BOS token first, if the model has one and it is not there.
    func withOneStart(_ ids: [Int]) -> [Int] {
        guard let start = bundle.manifest.text.startID, ids.first != start else { return ids }
        return [start] + ids
    }

    func encode(_ prompt: Prompt, options: GenerationOptions) throws -> EncodedPrompt {
        switch prompt {
        case .messages(let messages):
            guard !messages.isEmpty else { throw CoreMillError.invalidInput("There is no message to reply to.") }
            let tokenizer = try bundle.neededTokenizer()
            let (messages, tools) = try fitToTemplate(messages, options: options)
            let pictures = messages.flatMap(\.pictures)
            let ids = try tokenizer.encode(messages, tools: tools, variables: options.templateVariables)
            let encoded = EncodedPrompt(ids: withOneStart(ids), reply: .message)
            return pictures.isEmpty ? encoded : try encoded.showing(pictures, to: bundle.manifest, tokenizer)
        case _ where !options.tools.isEmpty || !options.templateVariables.isEmpty:
            throw CoreMillError.invalidInput("Tools and template variables need messages, not a raw prompt.")
        case .raw(let text): return EncodedPrompt(ids: withOneStart(try bundle.neededTokenizer().encode(text)))
        case .tokens(let given): return EncodedPrompt(ids: given)
        }
    }

    /// Returns whether the chat template tells the model of its tools.
    private func showsTools(with variables: [String: JSONValue]) throws -> Bool {
        let (own, probe) = (bundle.tokenizer as? BundleTokenizer, Tool(name: "probe_tool", description: ""))
        return try own?.render([.user("Hello")], tools: [probe], variables: variables).contains(probe.name) ?? true
    }

    /// Returns whether the model can call a tool without being made to.
    func choosesTools(with variables: [String: JSONValue]) throws -> Bool {
        try format.calls != nil && showsTools(with: variables)
    }

    /// Refuses tools that the model would not see or could not call, and reshapes messages that it would not see.
    ///
    /// An app's own tokenizer has its own template, and gets the messages as they are.
    private func fitToTemplate(_ messages: [Message], options: GenerationOptions) throws -> ([Message], [Tool]) {
        var (messages, tools) = (messages, options.shownTools)
        let variables = options.templateVariables
        if !tools.isEmpty {
            let isShown = try showsTools(with: variables)
            guard options.mustCall || isShown && format.calls != nil else {
                let cause = isShown ? "has no tool calls that CoreMill can read" : "leaves tools out"
                throw CoreMillError.unsupported(
                    "This model's chat template \(cause). Use a model that was trained for tools, "
                        + "or force a call with the toolChoice .required.")
            }
            if !isShown { (messages, tools) = (Conversation.describe(tools, in: messages), []) }
        }
        guard let own = bundle.tokenizer as? BundleTokenizer else { return (messages, tools) }
        let fitted = try Conversation.fit(messages, form: format.calls ?? .llama) {
            try own.render($0, tools: tools, variables: variables)
        }
        return (fitted, tools)
    }

    /// Generates a reply in `session`. A cancellation is no error here: it ends the reply.
    func reply(
        to prompt: EncodedPrompt, options: GenerationOptions, in session: Session, on runner: isolated Runner,
        scored: (([Float]) throws -> Void)? = nil, think: (@Sendable (String) -> Void)? = nil,
        emit: @Sendable (String) -> Void = { _ in }
    ) async throws -> Generation {
        try options.check(vocabulary: runner.manifest.vocabulary)
        if let name = options.needingLogits { try runner.manifest.requireLogits(for: "The option \(name)") }
        try session.check(prompt.ids, on: runner)
        var (parser, detokenizer) = reader(for: prompt, options: options)
        let endIDs = options.endIDs ?? Set(runner.manifest.text.endIDs ?? [])
        let matcher = try matcher(for: prompt, options: options, isThinking: parser.isThinking, endIDs: endIDs)
        var sampler = Sampler(options, prompt: prompt.ids, tokenless: bundle.tokenless, constraint: matcher)
        let longest = prompt.ids.count + min(options.maxTokens ?? .max, bundle.contextLength)
        let proposals =
            options.speculates
            ? try Proposals(for: bundle, constraint: matcher, endIDs: endIDs, longest: longest, draft: options.draft)
            : nil
        var (reply, reason, started) = (Generation(), Generation.StopReason.cancelled, ContinuousClock.now)
        func show(_ piece: String) {
            if let think, let thought = parser.takeNewThought() { think(thought) }
            guard !piece.isEmpty else { return }
            reply.text += piece
            emit(piece)
        }

        reply.promptTokens = prompt.ids.count
        defer { session.rest() }
        do {
            let conditioning = try prompt.conditioning(for: session, on: runner)
            reply.cachedTokens = try await session.start(prompt.ids, conditioning, on: runner)
            (reply.promptDuration, started) = (.now - started, .now)
            let before = session.steps - 1  // the first token's step came with the prompt
            reason = try await session.generate(maxTokens: options.maxTokens, proposer: proposals, on: runner) {
                scores in
                reply.steps = session.steps - before
                try scored?(scores)
                let unchanged = options.logprobs == nil ? [] : scores
                let id = try sampler.choose(from: &scores)
                reply.tokens.append(id)
                if let count = options.logprobs { reply.logprobs.append(.init(id, among: unchanged, top: count)) }
                if endIDs.contains(id) { return (id, .endOfSequence) }
                show(parser.add(detokenizer?.add(id) ?? ""))
                return (id, parser.hasStopped ? .stop : nil)
            }
        } catch is CancellationError {}
        await proposals?.release(on: runner)

        show(parser.finish(with: detokenizer?.finish() ?? "", isCut: reason != .endOfSequence))
        (reply.reasoning, reply.toolCalls) = (parser.reasoning, parser.toolCalls)
        let waits = reason == .endOfSequence && !reply.toolCalls.isEmpty
        reply.stopReason = parser.hasStopped ? .stop : waits ? .toolCalls : reason
        if !reply.tokens.isEmpty { reply.decodeDuration = .now - started }
        return reply
    }

    /// Makes the matcher, if the options hold the reply to a schema or to a call.
    private func matcher(for prompt: EncodedPrompt, options: GenerationOptions, isThinking: Bool, endIDs: Set<Int>)
        throws -> Matcher?
    {
        guard options.jsonSchema != nil || options.mustCall else { return nil }
        return try Matcher(
            schema: options.mustCall ? nil : options.jsonSchema, tools: options.callableTools,
            form: format.calls ?? .llama, thinkingEnd: isThinking ? format.thinking?.closing : nil,
            opensText: prompt.reply != .continuation, endIDs: endIDs, tokenizer: bundle.neededTokenizer(),
            index: bundle.tokenIndex())
    }

    private func reader(for prompt: EncodedPrompt, options: GenerationOptions) -> (ReplyParser, Detokenizer?) {
        guard prompt.reply == .message, let tokenizer = bundle.tokenizer else {
            let before = prompt.reply == .continuation ? prompt.ids : []
            return (ReplyParser(stop: options.stop), bundle.tokenizer.map { Detokenizer($0, after: before) })
        }
        var format = format
        format.calls = options.callableTools.isEmpty ? nil : format.calls ?? .llama
        let opening = format.thinking == nil ? "" : tokenizer.decode(Array(prompt.ids.suffix(8)))
        var parser = ReplyParser(stop: options.stop, format: format, tools: options.tools, after: opening)
        parser.answerIsJSON = options.jsonSchema != nil
        return (parser, Detokenizer(tokenizer, showing: format.marks))
    }
}

extension Generation.Logprob {
    fileprivate init(_ id: Int, among logits: [Float], top count: Int) {
        let total = logits[...].logSumExp
        let top = logits.indicesOfLargest(count).map { Self(id: $0, logprob: Double(logits[$0]) - total, top: []) }
        self.init(id: id, logprob: Double(logits[id]) - total, top: top)
    }
}
