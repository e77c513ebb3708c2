/// How far a bundle's sequence can go back, and so whether a decode step can check proposed tokens.
///
/// Masks hide stale keys, so a plain KV cache can go back to any length.
struct Rewinding {
    /// The tokens of one decode step that get logits.
    let step: Int
    /// The keys of the recurrent states: the `memory` arrays that a step replaces whole. They cannot go back.
    let recurrent: Set<String>
    /// The slots of the shortest ring, if there is one.
    private let ringSlots: Int?
    /// How many tokens a ring that has wrapped can take back.
    let ringSlack: Int

    init(_ manifest: Manifest) {
        let functions = (manifest.plans["decode"]?.calls ?? []).compactMap { try? manifest.function($0) }
        let (width, rings) = (max(manifest.plans["decode"]?.tokens ?? 1, 1), manifest.rings.values)
        var (rows, recurrent, slacks) = ([Int](), Set<String>(), [Int]())
        for port in functions.flatMap(\.outputs) {
            if case .logits = port.role { rows.append(elementCount(of: Array(port.shape.dropLast())) ?? 1) }
            if case .memory(let key) = port.role { recurrent.insert(key) }
        }
        for port in functions.flatMap(\.inputs) {
            guard case .mask(.cacheAndBlock, let window?) = port.role, let keys = port.shape.last, keys > 0 else {
                continue
            }
            if window > 0 && rings.contains(keys - width) { slacks.append(keys - width - window) }
        }
        (step, self.recurrent) = (min(width, max(rows.min() ?? 1, 1)), recurrent)
        (ringSlots, ringSlack) = (rings.min(), slacks.min() ?? 0)
    }

    /// Returns whether a sequence can go back to `length`, after its cache has held `written` tokens.
    func allows(_ length: Int, after written: Int) -> Bool {
        recurrent.isEmpty ? written <= ringSlots ?? .max || written - length <= ringSlack : length == written
    }

    /// Returns why it cannot always take `count` tokens back, or nil if it can.
    func obstacle(to count: Int) -> String? {
        if !recurrent.isEmpty { return "its recurrent state cannot take tokens back" }
        return ringSlots != nil && ringSlack < count ? "its rings have no slack to take tokens back" : nil
    }

    /// Why a decode step cannot check proposed tokens, or nil if it can.
    var whyNoProposals: String? { obstacle(to: step - 1) ?? (step == 1 ? "its decode step is one token wide" : nil) }
}

extension Manifest {
    /// The size of each sliding-window KV cache, which is a ring buffer.
    var rings: [String: Int] {
        (plans["decode"]?.caches ?? [:]).filter { $0.value < plans["decode"]?.context ?? context }
    }

    /// Returns the slot at which a plan's rows must end. A state takes the padding too, and may have slack for it.
    func writableSlots(of plan: Plan) throws -> Int {
        let states = try plan.calls.flatMap { try function($0).states ?? [] }
        return max(plan.context ?? context, states.compactMap { $0.shape.dropLast().last }.min() ?? .max)
    }
}
