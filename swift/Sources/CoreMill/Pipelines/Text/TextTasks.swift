extension ModelBundle {
    /// The sampling that the model's makers recommend, or the defaults if they name none.
    public var recommendedOptions: GenerationOptions {
        let own = manifest.text.sampling
        var options = GenerationOptions(temperature: own?.temperature ?? 0, topK: own?.topK, topP: own?.topP ?? 1)
        (options.minP, options.repetitionPenalty) = (own?.minP ?? 0, own?.repetitionPenalty ?? 1)
        return options
    }

    /// Returns the token ids that ``generate(_:options:)`` would feed.
    public func encode(_ prompt: Prompt, options: GenerationOptions = .init()) throws -> [Int] {
        try generator.encode(prompt, options: options).ids
    }

    /// Generates a whole reply. If its task is cancelled, it throws `CancellationError`.
    public func generate(_ prompt: Prompt, options: GenerationOptions = .init()) async throws -> Generation {
        try await stream(prompt, options: options).wholeResult()
    }

    /// Streams a reply. Replies that run at once take turns, each with a KV cache of its own.
    public func stream(_ prompt: Prompt, options: GenerationOptions = .init()) -> TextStream {
        TextStream(after: TaskQueue()) { [self] emit in
            let encoded = try generator.encode(prompt, options: options)
            return try await withSession {
                try await generator.reply(to: encoded, options: options, in: $0, on: runner, events: emit)
            }
        }
    }

    var generator: Generator { Generator(bundle: self) }

    /// Generates one reply, reusing the prefix of the last call's KV cache if that is free.
    func reply(to prompt: EncodedPrompt, options: GenerationOptions, emit: @Sendable (String) -> Void = { _ in })
        async throws -> Generation
    {
        try await withSession {
            try await generator.reply(to: prompt, options: options, in: $0, on: runner, emit: emit)
        }
    }

    /// Starts a conversation with a KV cache of its own.
    /// - Parameters:
    ///   - system: Instructions, which are kept however long it grows.
    ///   - history: Earlier turns, such as those that an app has stored.
    ///   - options: For every reply. A turn can set some of them anew.
    /// - Returns: The chat, which has run nothing yet.
    public func makeChat(system: String? = nil, history: [Message] = [], options: GenerationOptions = .init()) -> Chat {
        Chat(self, history: History((system.map { [.system($0)] } ?? []) + history), options: options)
    }
}
