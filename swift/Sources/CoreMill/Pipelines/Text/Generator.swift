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

/// From a prompt to a reply. It keeps nothing between calls.
struct Generator: Sendable {
    let runner: Runner
    private let tokenizer: (any TextTokenizer)?
    private let format: ReplyFormat
    /// Heads are often padded with rows that mean nothing.
    let tokenless: [Int]

    init(runner: Runner, tokenizer: (any TextTokenizer)?) {
        (self.runner, self.tokenizer) = (runner, tokenizer)
        format = ReplyFormat(template: runner.manifest.text.chatTemplate)
        let rows = 0..<(runner.ladder.isEmpty ? 0 : runner.manifest.vocabulary)
        tokenless = tokenizer.map { known in rows.filter { known.kind(of: $0) == nil } } ?? []
    }

    func neededTokenizer() throws -> any TextTokenizer {
        guard let tokenizer else {
            throw CoreMillError.unsupported("This bundle has no tokenizer. Give it ids, or a tokenizer of your own.")
        }
        return tokenizer
    }

    func withOneStart(_ ids: [Int]) -> [Int] {
        guard let start = runner.manifest.text.startID, ids.first != start else { return ids }
        return [start] + ids
    }

    func encode(_ prompt: Prompt, options: GenerationOptions) throws -> EncodedPrompt {
        switch prompt {
        case .messages(let messages):
            guard !messages.isEmpty else { throw CoreMillError.invalidInput("There is no message to reply to.") }
            guard options.tools.isEmpty || format.calls != nil else {
                throw CoreMillError.unsupported("This model's chat template has no tool calls that CoreMill can read.")
            }
            let (tokenizer, pictures) = (try neededTokenizer(), messages.flatMap(\.pictures))
            let ids = try tokenizer.encode(messages, tools: options.tools, variables: options.templateVariables)
            let encoded = EncodedPrompt(ids: withOneStart(ids), reply: .message)
            return pictures.isEmpty ? encoded : try encoded.showing(pictures, to: runner.manifest, tokenizer)
        case _ where !options.tools.isEmpty || !options.templateVariables.isEmpty:
            throw CoreMillError.invalidInput("Tools and template variables need messages, not a raw prompt.")
        case .raw(let text): return EncodedPrompt(ids: withOneStart(try neededTokenizer().encode(text)))
        case .tokens(let given): return EncodedPrompt(ids: given)
        }
    }

    /// A cancellation is no error here: it ends the reply.
    func reply(
        to prompt: EncodedPrompt, options: GenerationOptions, in session: Session, on runner: isolated Runner,
        scored: ([Float]) throws -> Void = { _ in }, emit: (String) -> Void = { _ in }
    ) async throws -> Generation {
        try options.check(vocabulary: runner.manifest.vocabulary)
        try session.check(prompt.ids, on: runner)
        var (parser, detokenizer) = reader(for: prompt, options: options)
        var sampler = Sampler(options, prompt: prompt.ids, tokenless: tokenless)
        let endIDs = options.endIDs ?? Set(runner.manifest.text.endIDs ?? [])
        var (reply, reason, started) = (Generation(), Generation.StopReason.cancelled, ContinuousClock.now)
        func show(_ piece: String) {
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
            reason = try await session.generate(maxTokens: options.maxTokens, on: runner) { scores in
                try scored(scores)
                let unchanged = options.logprobs == nil ? [] : scores
                let id = try sampler.choose(from: &scores)
                reply.tokens.append(id)
                if let count = options.logprobs { reply.logprobs.append(.init(id, among: unchanged, top: count)) }
                if endIDs.contains(id) { return (id, .endOfSequence) }
                show(parser.add(detokenizer?.add(id) ?? ""))
                return (id, parser.hasStopped ? .stop : nil)
            }
        } catch is CancellationError {}

        show(parser.add(detokenizer?.finish() ?? "", isLast: true))
        (reply.reasoning, reply.toolCalls) = (parser.reasoning, parser.toolCalls)
        let waits = reason == .endOfSequence && !reply.toolCalls.isEmpty
        reply.stopReason = parser.hasStopped ? .stop : waits ? .toolCalls : reason
        if !reply.tokens.isEmpty { reply.decodeDuration = .now - started }
        return reply
    }

    private func reader(for prompt: EncodedPrompt, options: GenerationOptions) -> (ReplyParser, Detokenizer?) {
        guard prompt.reply == .message, let tokenizer else {
            let before = prompt.reply == .continuation ? prompt.ids : []
            return (ReplyParser(stop: options.stop), tokenizer.map { Detokenizer($0, after: before) })
        }
        let opening = format.thinking == nil ? "" : tokenizer.decode(Array(prompt.ids.suffix(8)))
        let parser = ReplyParser(stop: options.stop, format: format, tools: options.tools, after: opening)
        return (parser, Detokenizer(tokenizer, showing: format.marks(withCalls: !options.tools.isEmpty)))
    }
}

extension Generation.Logprob {
    fileprivate init(_ id: Int, among logits: [Float], top count: Int) {
        let total = logits[...].logSumExp
        let top = logits.indicesOfLargest(count).map { Self(id: $0, logprob: Double(logits[$0]) - total, top: []) }
        self.init(id: id, logprob: Double(logits[id]) - total, top: top)
    }
}
