/// One step from the vocabulary's spelling of tokens to their text.
enum TokenDecoder: Sendable {
    case byteLevel
    case byteFallback
    case fuse
    case metaspace(Metaspace)
    case replace(TextPattern, with: Scalars)
    case strip(Unicode.Scalar, start: Int, end: Int)
    case wordPiece(continuation: Scalars)

    /// What WordPiece's clean-up replaces in each token, in order.
    private static let tidying = [
        (" .", "."), (" ?", "?"), (" !", "!"), (" ,", ","), (" ' ", "'"), (" n't", "n't"), (" 'm", "'m"),
        (" do not", " don't"), (" 's", "'s"), (" 've", "'ve"), (" 're", "'re"),
    ].map { replace(TextPattern(literal: $0.0), with: $0.1.scalars) }

    /// Returns the steps that one decoder of the file stands for.
    static func steps(of settings: TokenizerComponent) throws -> [TokenDecoder] {
        switch settings.type {
        case "ByteLevel": return [.byteLevel]
        case "ByteFallback": return [.byteFallback]
        case "Fuse": return [.fuse]
        case "Metaspace": return [.metaspace(try Metaspace(settings))]
        case "Replace": return [.replace(try settings.pattern(), with: try settings.text("content").scalars)]
        case "Strip":
            return [try .strip(settings.scalar("content"), start: settings.count("start"), end: settings.count("stop"))]
        case "WordPiece":
            let joining = wordPiece(continuation: try settings.text("prefix").scalars)
            return try settings.flag("cleanup") ? [joining] + tidying : [joining]
        default: throw settings.unsupported
        }
    }

    func apply(to tokens: [Scalars]) -> [Scalars] {
        switch self {
        case .byteLevel: return [Scalars(utf8: tokens.flatMap(ByteSpelling.bytes(of:)))]
        case .byteFallback: return Self.joiningBytes(tokens)
        case .fuse: return [Scalars(tokens.joined())]
        case .metaspace(let metaspace):
            return tokens.enumerated().map { index, token in
                if index == 0 && metaspace.scheme != .never { return token.filter { $0 != metaspace.sign }[...] }
                return token.map { $0 == metaspace.sign ? " " : $0 }[...]
            }
        case .replace(let pattern, let content):
            return tokens.map { (try? pattern.replacingMatches(in: $0, with: content)) ?? $0 }
        case .strip(let sign, let start, let end):
            return tokens.map { token in
                let rest = token.dropFirst(token.prefix(start).prefix { $0 == sign }.count)
                return rest.dropLast(rest.suffix(end).reversed().prefix { $0 == sign }.count)
            }
        case .wordPiece(let continuation):
            return tokens.enumerated().map { index, token -> Scalars in
                if index == 0 { return token }
                return token.starts(with: continuation) ? token.dropFirst(continuation.count) : [" "] + token
            }
        }
    }

    /// Decodes each run of byte tokens. If it is not UTF-8, every one of its bytes becomes U+FFFD.
    private static func joiningBytes(_ tokens: [Scalars]) -> [Scalars] {
        var result: [Scalars] = []
        var run: [UInt8] = []
        func endRun() {
            guard !run.isEmpty else { return }
            if let text = String(validating: run, as: UTF8.self) {
                result.append(text.scalars)
            } else {
                result += repeatElement(["\u{fffd}"], count: run.count)
            }
            run = []
        }
        for token in tokens {
            if let byte = ByteSpelling.byte(ofToken: token) {
                run.append(byte)
            } else {
                endRun()
                result.append(token)
            }
        }
        endRun()
        return result
    }
}
