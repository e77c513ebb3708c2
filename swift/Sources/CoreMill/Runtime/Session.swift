/// One sequence on its way through a decoder. No token is fed twice, as a recurrence would count it twice.
///
/// Its methods run on the runner, and whoever holds it makes one call at a time.
final class Session: @unchecked Sendable {
    /// The token ids that the KV cache holds.
    private(set) var ids: [Int] = []
    /// The logits after the last of `ids`.
    var logits: [Float] = []
    var listener: Plan.Listener?
    /// The vectors of the last prompt's pictures, so that a later turn does not encode them again.
    var pictures: [(picture: RGBImage, vectors: [Float])] = []
    /// The embeddings, positions and other inputs that go with `ids`, and with those to come.
    var conditioning = Conditioning()
    private var state = HostState()
    /// Copies of the state, by length. Masks hide stale keys, but a recurrent state or a wrapped ring needs a copy.
    private var snapshots: [Int: HostState.Snapshot] = [:]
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
        let copied = try manifest.recurrentKeys().union(rings.keys)
        let shared = try keepPrefix(of: prompt.dropLast(), new, on: runner)
        let cached = ids.count
        if manifest.plans["prefill"]?.wholePrompt == true, ids.isEmpty,
            let prefill = try step(holding: prompt.count, on: runner).prefill, prefill.givesLogits,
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
                snapshots[length] = try state.snapshot(of: copied)
            }
        }
        try await prefill(prompt[ids.count..<prompt.count - 1], on: runner)
        try decode(prompt[prompt.count - 1], on: runner)
        return cached
    }

    /// Goes back to the longest prefix of `prompt` that can be reused, and returns how many tokens the two shared.
    @discardableResult
    func keepPrefix(of prompt: ArraySlice<Int>, _ new: Conditioning, on runner: isolated Runner) throws -> Int {
        let (recurrent, rings) = try (runner.manifest.recurrentKeys(), runner.manifest.rings)
        let needsCopy = !recurrent.isEmpty || rings.values.contains { ids.count > $0 }
        let shared = (0..<min(ids.count, prompt.count)).prefix {
            ids[$0] == prompt[$0] && new.agrees(with: conditioning, at: $0)
        }
        try rewind(to: shared.count, restoring: needsCopy ? recurrent.union(rings.keys) : [])
        conditioning = new
        return shared.count
    }

    /// Frees the KV cache and all that goes with it.
    func clear() {
        (state, ids, snapshots, logits, pictures, conditioning) = (HostState(), [], [:], [], [], Conditioning())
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
            let plan = try block(for: rest.count, on: runner) ?? step(holding: ids.count + 1, on: runner).decode
            try run(plan, rest.prefix(plan.width), on: runner)
            rest = rest.dropFirst(plan.width)
            await Task.yield()
        }
    }

    /// Returns the prefill plan for the next block, if one fits. It writes its padding too, which the cache must hold.
    private func block(for waiting: Int, on runner: isolated Runner) throws -> Plan? {
        let blocks = runner.manifest.plans(of: "prefill")
        guard let (plan, context) = blocks.first(where: { ids.count + min(waiting, $0.plan.tokens) <= $0.context }),
            ids.count + plan.tokens <= context, plan.wholePrompt != true || ids.isEmpty && waiting >= plan.tokens,
            plan.fullBlocks != true || waiting >= plan.tokens
        else { return nil }
        return try step(holding: context, on: runner).prefill
    }

    func decode(_ id: Int, on runner: isolated Runner) throws {
        try Task.checkCancellation()
        try run(step(holding: ids.count + 1, on: runner).decode, [id], on: runner)
    }

    /// Runs the decode loop. `next` chooses a token from the logits, and says if it ends the reply.
    ///
    /// A token is fed only when the one after it is needed.
    func generate(
        maxTokens: Int?, on runner: isolated Runner,
        next: (inout [Float]) throws -> (id: Int, ending: Generation.StopReason?)
    ) async throws -> Generation.StopReason {
        var count = 0
        while true {
            let (id, ending) = try next(&logits)
            count += 1
            if let ending { return ending }
            if count == maxTokens { return .maxTokens }
            if ids.count == context(on: runner) { return .context }
            await Task.yield()  // lets another sequence take a step
            try decode(id, on: runner)
        }
    }

    private func run(_ plan: Plan, _ tokens: ArraySlice<Int>, on runner: isolated Runner) throws {
        if logits.isEmpty { logits = [Float](repeating: 0, count: runner.manifest.vocabulary) }
        do {
            let step = Step(ids: tokens, slot: ids.count, width: plan.width, conditioning: conditioning)
            _ = try autoreleasing { try plan.run(step, on: state, logits: &logits, listener: listener) }
            ids += tokens
        } catch {
            (state, ids, snapshots) = (HostState(), [], [:])  // a step that failed may be half written
            throw error
        }
    }

    private func rewind(to length: Int, restoring keys: Set<String>) throws {
        guard length < ids.count else { return }
        snapshots = snapshots.filter { $0.key <= length }
        let latest = snapshots.keys.max() ?? 0
        try state.restore(keys, from: snapshots[latest])
        ids.removeSubrange((keys.isEmpty ? length : latest)...)
    }
}

extension Manifest {
    /// Returns the keys of the recurrent states: the `memory` arrays that a step replaces whole.
    fileprivate func recurrentKeys() throws -> Set<String> {
        let outputs = try (plans["decode"]?.calls ?? []).flatMap { try function($0).outputs }
        return Set(outputs.compactMap { if case .memory(let key) = $0.role { key } else { nil } })
    }

    /// The size of each sliding-window KV cache, which is a ring buffer.
    var rings: [String: Int] {
        (plans["decode"]?.caches ?? [:]).filter { $0.value < plans["decode"]?.context ?? context }
    }
}
