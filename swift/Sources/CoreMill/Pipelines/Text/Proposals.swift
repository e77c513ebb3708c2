import Foundation

/// The proposals of one reply: from its schema, from its text or from a draft model. Python's are the same.
final class Proposals: Proposer {
    /// From these odds on, lookup saves the draft its steps.
    private static let lookupFirst = 0.7

    private let constraint: (any Constraint)?
    private let index: TokenIndex?
    private let endIDs: Set<Int>
    /// The most tokens of the prompt and the reply together.
    private let longest: Int
    private let draft: Draft?
    private var lookup = Lookup()

    init(for bundle: ModelBundle, constraint: (any Constraint)?, endIDs: Set<Int>, longest: Int, draft: ModelBundle?)
        throws
    {
        (self.constraint, self.endIDs, self.longest) = (constraint, endIDs, longest)
        index = constraint == nil ? nil : try bundle.tokenIndex()
        self.draft = try draft.map { try Draft($0, for: bundle, endIDs: endIDs) }
    }

    func propose(after ids: [Int], most: Int, on runner: isolated Runner) async throws -> [Int] {
        let most = min(most, longest - ids.count - 1)
        guard most > 0 else { return [] }
        lookup.follow(ids)
        var proposed = forced(most: most)
        if proposed.isEmpty, let draft, lookup.odds() < Self.lookupFirst {
            proposed = try await draft.propose(after: ids, most: most, on: draft.bundle.runner)
        }
        if proposed.isEmpty { proposed = lookup.propose(most: most) }
        return Array(proposed.prefix { !endIDs.contains($0) })  // no token follows an end
    }

    /// Spells the bytes that the schema forces, each time with the longest token.
    private func forced(most: Int) -> [Int] {
        var (rest, tokens) = ((constraint?.forcedBytes() ?? [])[...], [Int]())
        var length = rest.count
        while length > 0 && tokens.count < most {
            // Of two tokens with the same bytes, the byte fallback comes first.
            if let id = index?.tokens(startingWith: rest.prefix(length)).exact.max() {
                tokens.append(id)
                rest = rest.dropFirst(length)
                length = rest.count
            } else {
                length -= 1
            }
        }
        return tokens
    }

    /// Gives the draft's KV cache back, for a later reply.
    func release(on runner: isolated Runner) async {
        if let draft { await draft.release(on: draft.bundle.runner) }
    }
}

/// A smaller model's sequence, which follows one reply. Its methods run on its own runner, one call at a time.
private final class Draft: @unchecked Sendable {
    /// How sure it must be of all its proposals so far, to make another.
    private static let leastConfidence = 0.2

    let bundle: ModelBundle
    private let endIDs: Set<Int>
    /// The rows that are no token of both models.
    private let unknown: [Int]
    private var session: Session?

    init(_ bundle: ModelBundle, for target: ModelBundle, endIDs: Set<Int>) throws {
        let needs = target.runner.rewinding
        if let cause = needs.whyNoProposals {
            let cure = needs.recurrent.isEmpty ? " Convert it again, with --step 8." : ""
            throw CoreMillError.unsupported("The option draft cannot be used with this bundle, as \(cause).\(cure)")
        }
        let isMute = bundle.runner.ladder.isEmpty
        if let cause = isMute ? "it generates no text" : bundle.runner.rewinding.obstacle(to: needs.step - 1) {
            throw CoreMillError.unsupported("That bundle cannot be a draft, as \(cause).")
        }
        guard try bundle === target || bundle.tokenizerFingerprint() == target.tokenizerFingerprint() else {
            throw CoreMillError.invalidInput(
                "The draft has another tokenizer than this bundle. Use a smaller model of the same family.")
        }
        (self.bundle, self.endIDs) = (bundle, endIDs)
        unknown = bundle.tokenless + (0..<bundle.manifest.vocabulary).dropFirst(target.manifest.vocabulary)
    }

    /// Returns its own greedy tokens, up to the first at which it has become unsure.
    func propose(after ids: [Int], most: Int, on runner: isolated Runner) async throws -> [Int] {
        guard ids.count <= bundle.contextLength, ids.allSatisfy({ $0 < runner.manifest.vocabulary }) else { return [] }
        let session: Session
        if let running = self.session {
            session = running
            let shared = zip(session.ids, ids.dropLast()).prefix { $0 == $1 }.count
            try session.takeBack(session.ids.count - shared, on: runner)
            try await session.extend(ids[shared...], on: runner)
        } else {
            session = bundle.takeSession()
            self.session = session
            try await session.start(ids, on: runner)
        }
        var (proposed, confidence) = ([Int](), 1.0)
        _ = try await session.generate(maxTokens: most, on: runner) { scores in
            guard scores.areAllBelow(.infinity, inMagnitude: true) else { return (0, .stop) }
            for id in unknown { scores[id] = -.infinity }
            let best = scores.largest
            let id = scores.firstIndex(of: best) ?? 0
            proposed.append(id)
            confidence /= scores.sumOfWeights(below: best)
            return (id, endIDs.contains(id) || confidence < Self.leastConfidence ? .stop : nil)
        }
        return proposed
    }

    func release(on runner: isolated Runner) {
        guard let session = session.take() else { return }
        session.rest()
        bundle.keep(session)
    }
}
