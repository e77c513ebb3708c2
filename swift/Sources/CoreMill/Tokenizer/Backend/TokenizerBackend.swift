import Foundation

/// Runs a `tokenizer.json`, with the ids and texts that Hugging Face's `tokenizers` gives for it.
///
/// It never truncates, pads or adds tokens, so it needs no post-processor: a bundle's manifest holds what that adds.
struct TokenizerBackend: Sendable {
    let added: AddedTokens
    private let vocabulary: Vocabulary
    private let model: any WordModel
    private let normalizers: [Normalizer]
    private let preTokenizers: [PreTokenizer]
    /// Nil if the file has none. The tokens are then joined with spaces.
    private let decoders: [TokenDecoder]?

    /// Reads a file. Throws `damagedBundle` if it is not valid, and `unsupported` if it has a component that we lack.
    static func load(_ url: URL) throws -> TokenizerBackend {
        try translating(to: CoreMillError.damagedBundle, "\(url.path) is not a tokenizer") {
            let data = try Data(contentsOf: url, options: .mappedIfSafe)
            return try TokenizerBackend(data.withUnsafeBytes { try TokenizerFile($0) })
        }
    }

    private init(_ file: TokenizerFile) throws {
        let whole = TokenizerComponent(stage: "file", json: file.settings)
        func components(_ stage: String, _ key: String, under list: String) throws -> [TokenizerComponent] {
            try TokenizerComponent.steps(stage, in: file.settings[key], under: list)
        }
        vocabulary = file.vocabulary
        model = file.model
        normalizers = try components("normalizer", "normalizer", under: "normalizers").flatMap(Normalizer.steps)
        preTokenizers = try components("pre-tokenizer", "pre_tokenizer", under: "pretokenizers")
            .flatMap(PreTokenizer.steps)
        let decoding = try components("decoder", "decoder", under: "decoders").flatMap(TokenDecoder.steps)
        decoders = whole.has("decoder") ? decoding : nil
        guard let listed = (file.settings["added_tokens"] ?? []).items else { throw whole.malformed("added_tokens") }
        added = try AddedTokens(listed, vocabulary: vocabulary, normalizers: normalizers)
    }

    func id(of token: String) -> Int? { added.id(of: token) ?? vocabulary.id(of: token) }

    /// Returns a token as the vocabulary spells it, or nil for an id that has none.
    func token(_ id: Int) -> Scalars? { added.byID[id]?.spelling ?? vocabulary.token(id).map { Scalars(utf8: $0) } }

    func kind(of id: Int) -> TokenKind? {
        let own = added.byID[id]
        if own?.isSpecial == true { return .special }
        guard let spelling = own.map({ ArraySlice($0.text.utf8) }) ?? vocabulary.token(id) else { return nil }
        return spelling.count == 6 && spelling.starts(with: "<0x".utf8) ? .byte : .text
    }

    /// Returns the text of some ids. One that has no token is left out.
    func decode(_ ids: [Int]) -> String {
        let tokens = ids.compactMap(token)
        guard let decoders else { return tokens.map(\.string).joined(separator: " ") }
        return Scalars(decoders.reduce(tokens) { $1.apply(to: $0) }.joined()).string
    }

    /// Returns the bytes that a token adds within a text. It is nil if the token is special, or depends on its neighbours.
    func bytes(of id: Int) -> [UInt8]? {
        guard kind(of: id) != .special, var text = token(id), let decoders else { return nil }
        var isFused = false
        for decoder in decoders {
            switch decoder {
            case .wordPiece: return nil
            case .byteLevel: return ByteSpelling.bytes(of: text)
            case .byteFallback: if let byte = ByteSpelling.byte(ofToken: text) { return [byte] }
            case .fuse: isFused = true
            case .strip where isFused: break  // it touches only the ends of the whole text
            case .strip, .metaspace, .replace: text = decoder.apply(to: [[], text])[1]
            }
        }
        return Array(text.string.utf8)
    }

    /// Tokenizes a text. The tokens in `hidden` come only where `placed` puts them, which must be in order.
    func encode(_ text: Scalars, hiding hidden: HiddenTokens = .init(), placed: [PlacedToken] = []) throws -> [Int] {
        var ids: [Int] = []
        var word: [UInt8] = []
        let found = added.find(in: text, isNormalized: false, hiding: hidden, placed: placed)
        try added.split(text, at: found, into: &ids) { gap, ids in
            let piece = try normalized(text[gap], opensText: gap.lowerBound == text.startIndex)
            let found = added.find(in: piece.scalars, isNormalized: true, hiding: hidden)
            try added.split(piece.scalars, at: found, into: &ids) { gap, ids in
                try words(of: piece[gap], from: 0) { scalars in
                    word.removeAll(keepingCapacity: true)
                    for scalar in scalars { word.append(utf8Of: scalar) }
                    try model.encode(word, hiding: hidden, into: &ids)
                }
            }
        }
        return ids
    }

    private func normalized(_ text: Scalars, opensText: Bool) throws -> TextPiece {
        let scalars = try normalizers.apply(to: text)
        guard opensText else { return TextPiece(scalars: scalars) }
        let opening = try normalizers.reduce(text.prefix(1)) { opening, step in
            let next = try step.apply(to: opening)
            // What follows a scalar that the table drops takes its place, as `tokenizers` keeps track.
            if case .precompiled = step, next.isEmpty { return opening }
            return next
        }
        return TextPiece(scalars: scalars, openingEnd: scalars.startIndex + opening.count)
    }

    /// Passes a piece through the pre-tokenizers from `step` on, and calls `emit` with each word.
    private func words(of piece: TextPiece, from step: Int, emit: (Scalars) throws -> Void) throws {
        guard step < preTokenizers.count else { return try emit(piece.scalars) }
        try preTokenizers[step].apply(to: piece) { try words(of: $0, from: step + 1, emit: emit) }
    }
}
