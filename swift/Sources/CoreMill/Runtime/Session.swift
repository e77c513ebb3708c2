/// Guesses the next tokens of a sequence, for a decode step to check.
protocol Proposer: AnyObject {
    /// Returns up to `most` ids that may follow `ids`.
    func propose(after ids: [Int], most: Int, on runner: isolated Runner) async throws -> [Int]
}

/// One sequence on its way through a decoder. No token is fed twice, as a recurrence would count it twice.
///
/// Its methods run on the runner, and whoever holds it makes one call at a time.
final class Session: @unchecked Sendable {
    /// The token ids that the KV cache holds.
    private(set) var ids: [Int] = []
    /// The logits after the last of `ids`.
    var logits: [Float] = []
    /// How many times a decode plan has run.
    private(set) var steps = 0
    var listener: Plan.Listener?
    /// Whether a prompt waits for prefill to load. Otherwise decode steps read it meanwhile.
    var waitsForPrefill = false
    /// The vectors of the last prompt's pictures, so that a later turn does not encode them again.
    var pictures: [(picture: RGBImage, vectors: [Float])] = []
    /// The embeddings, positions and other inputs that go with `ids`, and with those to come.
    var conditioning = Conditioning()
    /// Where the sequence parted from the next prompt, if it has gone back ahead of that.
    var fork = 0
    private var state = HostState()
    /// Copies of the state, by length. Masks hide stale keys, but a recurrent state or a wrapped ring needs a copy.
    private var snapshots: [Int: (state: HostState.Snapshot, written: Int)] = [:]
    /// The most tokens that the cache has held, as those that were taken back stay in a ring.
    private var written = 0
    /// Rows of logits that are not in use, so that a step allocates none.
    private var spareRows: [[Float]] = []
    private var step: LadderStep?

    func context(on runner: isolated Runner) -> Int { runner.ladder.last ?? 0 }

    /// Lets the runner unload the functions that this sequence was using.
    func rest() { step = nil }

    /// Returns the plans for the shortest context length that holds `count` tokens.
    private func step(holding count: Int, on runner: isolated Runner) throws -> LadderStep {
        let context = runner.ladder.first { $0 >= count } ?? context(on: runner)
        if let step, step.decode.context == context { return step }
        step = nil  // so that it can go before the next is loaded
        let next = try runner.step(for: context)
        step = next
        return next
    }

    /// Prefills `prompt`, reusing any prefix that the KV cache holds, and returns that prefix's length.
    @discardableResult
    func start(_ prompt: [Int], _ new: Conditioning = .init(), on runner: isolated Runner) async throws -> Int {
        try check(prompt, on: runner)
        let manifest = runner.manifest
        let rings = manifest.rings
        let copied = runner.rewinding.recurrent.union(rings.keys)
        let shared = try keepPrefix(of: prompt.dropLast(), new, on: runner)
        let cached = ids.count
        fork = 0
        if manifest.plans["prefill"]?.wholePrompt == true, ids.isEmpty,
            let prefill = try await runner.prefill(of: step(holding: prompt.count, on: runner)), prefill.givesLogits,
            prefill.width == prompt.count
        {
            try run(prefill, prompt[...], on: runner)
            return cached
        }
        if !copied.isEmpty {
            let block = manifest.plans["prefill"]
            let rule = SnapshotRule(
                hasRings: !rings.isEmpty, endIDs: Set(manifest.text.endIDs ?? []), block: block?.tokens ?? 1,
                isWholePrompt: block?.wholePrompt == true)
            let wanted = rule.positions(for: prompt, shared: shared, cached: cached, held: Array(snapshots.keys))
            snapshots = snapshots.filter { wanted.contains($0.key) }
            for length in wanted where snapshots[length] == nil {
                try await prefill(prompt[ids.count..<length], on: runner)
                snapshots[length] = (try state.snapshot(of: copied), written)
            }
        }
        try await extend(prompt[ids.count...], on: runner)
        return cached
    }

    /// Feeds `tokens` the fastest way, for the logits after the last.
    func extend(_ tokens: ArraySlice<Int>, on runner: isolated Runner) async throws {
        // The last token needs a decode step. What is left after whole blocks goes with it, if it fits.
        let left = (tokens.count - 1) % max(runner.manifest.plans["prefill"]?.tokens ?? 1, 1) + 1
        var rest = tokens.suffix(left <= runner.rewinding.step ? left : 1)
        try await prefill(tokens.dropLast(rest.count), on: runner)
        while !rest.isEmpty {
            let part = try rest.prefix(capacity(on: runner))
            try decode(part, on: runner)
            rest = rest.dropFirst(part.count)
        }
    }

    private func canTakeBack(_ count: Int, on runner: isolated Runner) -> Bool {
        count == 0 || runner.rewinding.allows(ids.count - count, after: max(written, ids.count))
    }

    /// Forgets the last `count` tokens. Their keys stay in the cache, masked, until others replace them.
    func takeBack(_ count: Int, on runner: isolated Runner) throws {
        guard canTakeBack(count, on: runner) else {
            throw CoreMillError.unsupported("This sequence of \(ids.count) tokens cannot take \(count) back.")
        }
        written = max(written, ids.count)
        ids.removeLast(count)
    }

    /// Goes back to the longest prefix of `prompt` that can be reused, and returns how many tokens the two shared.
    @discardableResult
    func keepPrefix(of prompt: ArraySlice<Int>, _ new: Conditioning, on runner: isolated Runner) throws -> Int {
        let shared = (0..<min(ids.count, prompt.count)).prefix {
            ids[$0] == prompt[$0] && new.agrees(with: conditioning, at: $0)
        }
        fork = shared.count == ids.count ? max(shared.count, fork) : shared.count
        try rewind(to: shared.count, on: runner)
        conditioning = new
        return fork
    }

    /// Frees the KV cache and all that goes with it.
    func clear() {
        (state, ids, snapshots, logits, pictures, conditioning) = (HostState(), [], [:], [], [], Conditioning())
        (written, spareRows, fork) = (0, [], 0)
    }

    /// Copies the KV caches and recurrent states that hold `ids`.
    func export(on runner: isolated Runner) throws -> [String: CacheArray] {
        ids.isEmpty ? [:] : try state.export(length: ids.count, of: runner.manifest)
    }

    /// Becomes the sequence that `export` copied, and returns true. If that does not fit this bundle, it stays empty.
    func restore(_ saved: [Int], from arrays: [String: CacheArray], on runner: isolated Runner) throws -> Bool {
        clear()
        guard (try? check(saved, on: runner)) != nil else { return false }
        let restored = HostState()
        try step(holding: saved.count + 1, on: runner).decode.allocate(in: restored)
        guard try restored.fill(from: arrays, length: saved.count, of: runner.manifest) else { return false }
        (state, ids) = (restored, saved)
        // Tokens that were taken back may have used up a ring's slack.
        written = saved.count + (runner.rewinding.recurrent.isEmpty ? runner.rewinding.ringSlack : 0)
        return true
    }

    func check(_ prompt: [Int], on runner: isolated Runner) throws {
        let (context, vocabulary) = (context(on: runner), runner.manifest.vocabulary)
        guard context > 0 else {
            throw CoreMillError.unsupported("A bundle in the \(runner.manifest.layout) layout generates no tokens.")
        }
        guard !prompt.isEmpty else { throw CoreMillError.invalidInput("The prompt is empty. Give at least one token.") }
        guard prompt.count <= context else { throw CoreMillError.contextFull(needed: prompt.count, context: context) }
        if let id = prompt.first(where: { !(0..<vocabulary).contains($0) }) {
            throw CoreMillError.invalidInput("Token id \(id) has no row in this model, which has \(vocabulary).")
        }
    }

    /// Feeds `tokens` in blocks wherever one can run. It can be cancelled between steps.
    func prefill(_ tokens: ArraySlice<Int>, on runner: isolated Runner) async throws {
        var rest = tokens
        while !rest.isEmpty {
            try Task.checkCancellation()
            let before = ids.count
            if let block = try await block(for: rest.count, on: runner) {
                try run(block, rest.prefix(block.width), on: runner)
            } else {
                try decode(rest.prefix(capacity(on: runner)), on: runner)
            }
            rest = rest.dropFirst(ids.count - before)
            await Task.yield()
        }
    }

    /// Returns the prefill plan for the next block, if one fits and is loaded.
    private func block(for waiting: Int, on runner: isolated Runner) async throws -> Plan? {
        let blocks = runner.manifest.plans(of: "prefill")
        guard let (plan, context) = blocks.first(where: { ids.count + min(waiting, $0.plan.tokens) <= $0.context }),
            try plan.tokens <= runner.manifest.writableSlots(of: plan) - ids.count,
            plan.wholePrompt != true || ids.isEmpty && waiting >= plan.tokens,
            plan.fullBlocks != true || waiting >= plan.tokens
        else { return nil }
        let step = try step(holding: context, on: runner)
        return step.isLoadingPrefill && !waitsForPrefill ? nil : try await runner.prefill(of: step)
    }

    /// Returns the most real tokens for the next decode step. A slot is decoded at one length, whatever is proposed.
    func capacity(on runner: isolated Runner) throws -> Int {
        guard let length = runner.ladder.first(where: { $0 > ids.count }) else {
            throw CoreMillError.contextFull(needed: ids.count + 1, context: context(on: runner))
        }
        return min(runner.rewinding.step, length - ids.count)
    }

    func decode(_ id: Int, on runner: isolated Runner) throws { try decode([id], on: runner) }

    /// Runs one decode step. Of its last `rows` tokens, `logits` is the first's, and those of the rest are returned.
    @discardableResult
    func decode(_ tokens: ArraySlice<Int>, rows: Int = 1, on runner: isolated Runner) throws -> [[Float]] {
        try Task.checkCancellation()
        let plan = try step(holding: ids.count + 1, on: runner).decode
        if 2 * ids.count >= plan.context { runner.prepareLength(after: plan.context) }
        steps += 1
        return try run(plan, tokens, rows: rows, on: runner)
    }

    /// Runs the decode loop. `next` chooses a token from the logits, and says if it ends the reply.
    ///
    /// A token is fed only when the one after it is needed, and proposed tokens ride in the same step. Every token
    /// still comes from `next`: a proposal that equals it only saves a step, so it cannot change the reply.
    func generate(
        maxTokens: Int?, proposer: (any Proposer)? = nil, on runner: isolated Runner,
        next: (inout [Float]) throws -> (id: Int, ending: Generation.StopReason?)
    ) async throws -> Generation.StopReason {
        let proposer = runner.rewinding.whyNoProposals == nil ? proposer : nil
        // The proposals that are in the cache, and the logits after each.
        var (count, proposed, ahead) = (0, [Int](), [[Float]]())
        defer { spareRows += ahead }
        while true {
            let (id, ending) = try next(&logits)
            count += 1
            if let ending { return ending }
            if count == maxTokens { return .maxTokens }
            if ids.count == context(on: runner) { return .context }
            await Task.yield()  // lets another sequence take a step
            try Task.checkCancellation()
            if proposed.first == id {
                ids.append(proposed.removeFirst())
                spareRows.append(logits)
                logits = ahead.removeFirst()
                continue
            }
            spareRows += ahead
            ahead = []
            let most = try capacity(on: runner) - 1
            proposed = most == 0 ? [] : try await proposer?.propose(after: ids + [id], most: most, on: runner) ?? []
            ahead = try decode(([id] + proposed)[...], rows: 1 + proposed.count, on: runner)
            try takeBack(proposed.count, on: runner)  // at once, as the reply may end at any token
        }
    }

    @discardableResult
    private func run(_ plan: Plan, _ tokens: ArraySlice<Int>, rows count: Int = 1, on runner: isolated Runner) throws
        -> [[Float]]
    {
        if !logits.isEmpty { spareRows.append(logits) }
        logits = []
        var rows = (0..<count).map { _ in spareRows.popLast() ?? Array(repeating: 0, count: runner.manifest.vocabulary)
        }
        do {
            let step = Step(ids: tokens, slot: ids.count, width: plan.width, conditioning: conditioning)
            _ = try autoreleasing { try plan.run(step, on: state, logits: &rows, listener: listener) }
        } catch {
            (state, ids, snapshots, written) = (HostState(), [], [:], 0)  // a step that failed may be half written
            throw error
        }
        ids += tokens
        logits = rows.removeFirst()
        return rows
    }

    /// Goes back to `length` tokens, or else to the latest snapshot before that.
    private func rewind(to length: Int, on runner: isolated Runner) throws {
        snapshots = snapshots.filter { $0.key <= length }
        if canTakeBack(ids.count - length, on: runner) { return try takeBack(ids.count - length, on: runner) }
        let latest = snapshots.keys.max() ?? 0
        try state.restore(runner.rewinding.recurrent.union(runner.manifest.rings.keys), from: snapshots[latest]?.state)
        ids.removeSubrange(latest...)
        written = snapshots[latest]?.written ?? 0
    }
}
