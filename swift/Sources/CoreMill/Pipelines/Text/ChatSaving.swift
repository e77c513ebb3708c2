import Foundation

extension Chat {
    /// What came back from a saved chat besides its history. Without the cache, the next turn reads the history again.
    public enum Resumption: String, Sendable, Codable {
        /// The KV cache came back.
        case whole
        /// The file had no cache.
        case noCache
        /// The cache was made by another bundle.
        case otherBundle
        /// The file is damaged. A picture whose pixels were hit is left out of its message.
        case damaged
    }

    /// Saves the history and the KV cache in one file, once the turns that were started have ended.
    ///
    /// An earlier file stays until the new one is whole. The options are not saved. A chat that has only system messages
    /// reads them first, so that many chats can resume from one file. Any other runs no step of the decoder.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func save(to file: URL) async throws {
        try await turns.run { [self] in
            let messages = messages
            if !messages.isEmpty, messages.allSatisfy({ $0.role == .system }), bundle.contentHash != nil {
                try await readHistory(on: bundle.runner)
            }
            let contents = try await contents(on: bundle.runner)
            try Task.checkCancellation()
            try contents.write(to: file)
        }
    }

    /// Reads the history of a saved chat, with no model.
    /// - Throws: ``CoreMillError``.
    public static func messages(savedIn file: URL) throws -> [Message] { try ChatFile(contentsOf: file).messages }

    /// Returns the history, with the part of the cache that the next turn can use.
    ///
    /// So the file needs no snapshots, and holds nothing that has left the history.
    private func contents(on runner: isolated Runner) throws -> ChatFile {
        let history = history.withLock { $0 }
        var file = ChatFile(messages: history.messages)
        guard !session.ids.isEmpty, let hash = bundle.contentHash,
            let window = try? fit(history.sequel("a"), options: latestOptions.withLock { $0 }),
            let conditioning = try? window.prompt.conditioning(for: session, on: runner)
        else { return file }
        try session.keepPrefix(of: window.prompt.ids[...], conditioning, on: runner)
        guard !session.ids.isEmpty else { return file }
        file.turns = window.turns
        file.cache = ChatFile.Cache(
            bundle: hash, ids: session.ids, fork: session.fork, arrays: try session.export(on: runner))
        return file
    }
}

extension ModelBundle {
    /// Resumes a chat that ``Chat/save(to:)`` or Python saved. ``Chat/resumption`` says whether its cache came back.
    /// - Parameters:
    ///   - file: The saved chat, which is only read.
    ///   - options: For every reply. Tools and template variables are part of the prompt, so give the same again.
    /// - Returns: A chat of its own, however many are resumed from the file.
    /// - Throws: ``CoreMillError`` if the file is missing, is of a newer version, or has no whole copy of its history.
    public func resumeChat(from file: URL, options: GenerationOptions = .init()) async throws -> Chat {
        let saved = try ChatFile(contentsOf: file, bundle: contentHash)
        var (history, session) = (History(saved.messages), Session())
        history.keptTurns = saved.turns
        let resumption: Chat.Resumption
        if saved.isDamaged {
            resumption = .damaged
        } else if let cache = saved.cache {
            let isOwn = cache.bundle == contentHash
            let fits = isOwn ? try await restore(cache, of: history, in: session, options: options, on: runner) : false
            resumption = fits ? .whole : isOwn ? .damaged : .otherBundle
        } else {
            resumption = .noCache
        }
        return Chat(self, history: history, options: options, session: session, resumption: resumption)
    }

    private func restore(
        _ cache: ChatFile.Cache, of history: History, in session: Session, options: GenerationOptions,
        on runner: isolated Runner
    ) throws -> Bool {
        defer { session.rest() }
        guard try session.restore(cache.ids, from: cache.arrays, on: runner) else { return false }
        session.fork = cache.fork
        let recent = history.recent(history.keptTurns, adding: history.sequel("a"))
        guard recent.contains(where: { !$0.pictures.isEmpty }) else { return true }
        // Pictures share their placeholders' ids, so the session must be told which ones its cache holds.
        let prompt = try generator.encode(.messages(recent), options: options)
        session.conditioning = try prompt.conditioning(for: session, on: runner)
        try session.keepPrefix(of: prompt.ids[...], session.conditioning, on: runner)
        return true
    }
}
