import CoreML
import Foundation

/// One sequence's KV caches and recurrent states: all that lasts from one step to the next.
final class HostState {
    var arrays: [String: Tensor] = [:]
    var states: [[Manifest.State]: MLState] = [:]

    /// Copies of what cannot be rewound: arrays of the host's, and rings that are in Core ML states.
    struct Snapshot {
        var arrays: [String: Tensor] = [:]
        var rings: [[Manifest.State]: [String: Tensor]] = [:]
    }

    /// Copies the arrays and states that `keys` name.
    func snapshot(of keys: Set<String>) throws -> Snapshot {
        var saved = Snapshot(arrays: try arrays.filter { keys.contains($0.key) }.mapValues { try $0.copy(into: nil) })
        for (declared, state) in states {
            for name in declared.map(\.name) where keys.contains(name) {
                let ring = try state.withMultiArray(for: name) { try Tensor($0).copy(into: nil) }
                saved.rings[declared, default: [:]][name] = ring
            }
        }
        return saved
    }

    /// Puts back what `keys` name. With no snapshot, an array starts anew, and the mask hides a state's old keys.
    func restore(_ keys: Set<String>, from saved: Snapshot?) throws {
        for key in keys { arrays[key] = try saved?.arrays[key]?.copy(into: arrays[key]) }
        for (declared, rings) in saved?.rings ?? [:] {
            for (name, ring) in rings where keys.contains(name) {
                try states[declared]?.withMultiArray(for: name) { try Tensor($0).assign(ring) }
            }
        }
    }
}

/// A step's `result` outputs, by key. It may cross threads if the plan does not reuse its output arrays.
struct Results: @unchecked Sendable {
    var tensors: [String: Tensor] = [:]

    /// Returns the first `count` values of a result, or all of them.
    func floats(_ key: String, count: Int? = nil) throws -> [Float] {
        guard let tensor = tensors[key], tensor.count >= count ?? 0 else {
            throw CoreMillError.damagedBundle("The result \(key) is missing, or smaller than the recipe says.")
        }
        return Array(tensor.floats.prefix(count ?? .max))
    }

    /// Returns the first `rows` rows of a result.
    func floats(_ key: String, rows: Int) throws -> [Float] {
        try floats(key, count: rows * (tensors[key]?.shape.last ?? 0))
    }
}

/// A plan with its models loaded and its arrays allocated. It is used on one queue only.
final class Plan {
    typealias Listener = (Manifest.Call, _ inputs: [String: Tensor], _ outputs: [String: Tensor]) throws -> Void

    private struct Call {
        let entry: Manifest.Call
        let function: Manifest.Function
        let loaded: LoadedFunction
        let options = MLPredictionOptions()
        /// For an input that an earlier call gives in another shape or type, by name.
        var adapters: [String: Tensor] = [:]
    }

    let width: Int
    let context: Int
    let givesLogits: Bool

    private var calls: [Call] = []
    private var feeders: [Feeder] = []
    private var fed: [Manifest.Call: [String: Tensor]] = [:]
    private let memory: [String: Manifest.Port]

    init(
        _ plan: Manifest.Plan, of manifest: Manifest, models: [Manifest.Call: LoadedFunction],
        tables: [String: Table], reusesOutputs: Bool
    ) throws {
        (width, context) = (plan.tokens, plan.context ?? manifest.context)
        let outputs = try plan.calls.flatMap { try manifest.function($0).outputs }
        givesLogits = try Self.checkLogits(of: outputs, vocabulary: manifest.vocabulary)
        // This plan's own come first. One that starts from an empty cache has none, and makes those of another.
        let functions = try plan.calls.map(manifest.function) + manifest.packages.flatMap(\.functions)
        let kept = functions.flatMap(\.inputs).compactMap { port in
            if case .memory(let key) = port.role { (key, port) } else { nil }
        }
        memory = Dictionary(kept) { first, _ in first }

        var shared: [[AnyHashable]: Feeder] = [:]
        for entry in plan.calls {
            guard let model = models[entry] else { throw CoreMillError.coreML("\(entry.package) is not loaded.") }
            let call = Call(entry: entry, function: try manifest.function(entry), loaded: model)
            for port in call.function.inputs where !port.role.isPassedOn {
                let key: [AnyHashable] = [port.role, port.type, port.shape(forTokens: width)]
                let feeder = try shared[key] ?? Feeder(port, width: width, context: context, tables: tables)
                if shared.updateValue(feeder, forKey: key) == nil { feeders.append(feeder) }
                fed[entry, default: [:]][port.name] = feeder.tensor
            }
            for port in call.function.outputs where reusesOutputs && port.otherShapes == nil {
                call.options.outputBackings[port.name] = try Tensor(shape: port.shape, scalar: port.type).array
            }
            calls.append(call)
        }
    }

    /// Returns whether there are logits or their argmax, and checks that the pieces make up the vocabulary.
    private static func checkLogits(of outputs: [Manifest.Port], vocabulary: Int) throws -> Bool {
        if outputs.contains(where: { if case .argmaxIndex = $0.role { true } else { false } }) { return true }
        let pieces = outputs.compactMap { port in
            if case .logits(let first) = port.role { (first: first, count: port.shape.last ?? 0) } else { nil }
        }
        let end = pieces.sorted { $0.first < $1.first }.reduce(0) { $0 >= 0 && $0 == $1.first ? $0 + $1.count : -1 }
        guard pieces.isEmpty || end == vocabulary else {
            throw CoreMillError.damagedBundle("The pieces of the logits do not make up the vocabulary.")
        }
        return !pieces.isEmpty
    }

    /// Runs one step, and gives its `result` outputs. Any logits after the last real tokens fill the rows of `logits`.
    @discardableResult
    func run(_ step: Step, on state: HostState, logits: inout [[Float]], listener: Listener?) throws -> Results {
        for feeder in feeders { try feeder.update(for: step) }
        var (passed, results) = ([Role: Tensor](), Results())
        for (key, tensor) in step.conditioning.given { passed[.given(key: key)] = tensor }
        for index in calls.indices {
            let call = calls[index]
            var inputs = fed[call.entry] ?? [:]
            for port in call.function.inputs where port.role.isPassedOn {
                inputs[port.name] = try input(port, of: index, from: passed, state)
            }
            let outputs = try predict(call, inputs, state)
            try listener?(call.entry, inputs, outputs)
            for port in call.function.outputs {
                guard let tensor = outputs[port.name] else { continue }
                passed[port.role] = tensor
                if case .memory(let key) = port.role {
                    // Copied, as the output's array is the next call's backing.
                    let kept = try array(key, of: state)
                    guard kept.count == tensor.count else { throw misfit(port.name) }
                    kept.assign(tensor)
                } else if case .result(let key) = port.role {
                    results.tensors[key] = tensor
                } else if case .logits(let first) = port.role, let count = port.shape.last {
                    let skipped = min(step.ids.count, tensor.count / count) - logits.count
                    guard skipped >= 0 else { throw misfit(port.name) }
                    for row in logits.indices {
                        logits[row].withUnsafeMutableBufferPointer {
                            tensor.read(from: (skipped + row) * count, into: .init(rebasing: $0[first..<first + count]))
                        }
                    }
                }
            }
        }
        for case (.argmaxIndex(let firsts), let indices) in passed where !logits.isEmpty {
            try spread(passed[.argmaxValue]?.floats ?? [], at: indices.floats, from: firsts, over: &logits[0])
        }
        for case (.newRows(let key), let rows) in passed {
            if let cache = state.arrays[key] { try append(rows, to: cache, named: key, at: step) }
        }
        for case (.newColumns(let key), let columns) in passed {
            if let cache = state.arrays[key] { try append(columns: columns, to: cache, named: key, at: step) }
        }
        return results
    }

    /// Gives the best id of each piece its logit, and every other id one below any in fp16. So a greedy choice holds.
    private func spread(_ values: [Float], at indices: [Float], from firsts: [Int], over logits: inout [Float]) throws {
        guard values.count == firsts.count, indices.count == firsts.count else { throw misfit("The argmax") }
        logits.withUnsafeMutableBufferPointer { $0.update(repeating: -1e9) }
        for (piece, first) in firsts.enumerated() {
            let end = min(firsts.dropFirst(piece + 1).first ?? .max, logits.count)
            guard (0..<max(end, 0)).contains(first), let index = Int(exactly: indices[piece]),
                (0..<end - first).contains(index)
            else { throw CoreMillError.damagedBundle("The argmax of piece \(piece) of the head is outside it.") }
            logits[first + index] = values[piece]
        }
    }

    /// Makes the states and arrays that a first step would, all zero.
    func allocate(in state: HostState) throws {
        for call in calls {
            for case .memory(let key) in call.function.inputs.map(\.role) { _ = try array(key, of: state) }
            guard let declared = call.function.states, !declared.isEmpty else { continue }
            _ = try cache(for: declared, of: call.loaded.model, in: state)
        }
    }

    private func misfit(_ name: String) -> CoreMillError {
        .damagedBundle("\(name) does not have the size that the manifest gives it.")
    }

    private func array(_ key: String, of state: HostState) throws -> Tensor {
        guard let port = memory[key] else { throw misfit(key) }
        let kept = state.arrays[key]
        if let kept, kept.count == elementCount(of: port.shape) { return kept }
        let fresh = try Tensor(shape: port.shape, scalar: port.type)
        fresh.fill(with: 0)
        try kept.map(fresh.takeSlots)
        state.arrays[key] = fresh
        return fresh
    }

    /// Returns the Core ML state with the KV cache. A new one copies that of another context length, if there is one.
    private func cache(for declared: [Manifest.State], of model: MLModel, in state: HostState) throws -> MLState {
        if let kept = state.states[declared] { return kept }
        let fresh = model.makeState()
        for (other, old) in state.states where other.map(\.name) == declared.map(\.name) {
            for name in declared.map(\.name) {
                try old.withMultiArray(for: name) { source in
                    try fresh.withMultiArray(for: name) { try Tensor($0).takeSlots(of: Tensor(source)) }
                }
            }
            state.states[other] = nil
        }
        state.states[declared] = fresh
        return fresh
    }

    private func input(_ port: Manifest.Port, of index: Int, from passed: [Role: Tensor], _ state: HostState) throws
        -> Tensor
    {
        var source = passed[port.role]
        if case .memory(let key) = port.role { source = try array(key, of: state) }
        if case .given(let key) = port.role, source == nil {
            throw CoreMillError.unsupported("This bundle needs the input \(key), which only its own task supplies.")
        }
        let shape = port.shape(forTokens: width)
        guard let source, source.count == elementCount(of: shape) else { throw misfit(port.name) }
        if source.shape == shape && source.scalar == port.type { return source }
        let adapter = try calls[index].adapters[port.name] ?? Tensor(shape: shape, scalar: port.type)
        calls[index].adapters[port.name] = adapter
        adapter.assign(source)
        return adapter
    }

    private func predict(_ call: Call, _ inputs: [String: Tensor], _ state: HostState) throws -> [String: Tensor] {
        let action = "Core ML could not run \(call.entry.function) of \(call.entry.package)"
        let result = try translating(to: CoreMillError.coreML, action) {
            let features = try MLDictionaryFeatureProvider(
                dictionary: inputs.mapValues { MLFeatureValue(multiArray: $0.array) })
            guard let declared = call.function.states, !declared.isEmpty else {
                return try call.loaded.predict { try $0.prediction(from: features, options: call.options) }
            }
            let cache = try cache(for: declared, of: call.loaded.model, in: state)
            return try call.loaded.predict { try $0.prediction(from: features, using: cache, options: call.options) }
        }
        var outputs: [String: Tensor] = [:]
        for port in call.function.outputs where port.role != .unused {
            // A backing is only a request, so the array that came back is the one to read.
            guard let array = result.featureValue(for: port.name)?.multiArrayValue,
                array.count == elementCount(of: port.shape(forTokens: width))
            else { throw misfit(port.name) }
            outputs[port.name] = try Tensor(array)
        }
        return outputs
    }

    /// Appends [heads, tokens, head_dim] to a KV cache of [heads, slots, head_dim], without padding. A ring wraps.
    private func append(_ rows: Tensor, to cache: Tensor, named key: String, at step: Step) throws {
        let (slots, dim) = (cache.slots, cache.shape.last ?? 1)
        guard rows.count * slots == cache.count * width else { throw misfit(key) }
        cache.write { writer in
            var token = max(0, step.ids.count - slots)
            while token < step.ids.count {
                let place = (step.slot + token) % slots
                let run = min(step.ids.count - token, slots - place)
                for head in 0..<cache.count / (slots * dim) {
                    writer.copy(
                        run * dim, of: rows, from: (head * width + token) * dim, to: (head * slots + place) * dim)
                }
                token += run
            }
        }
    }

    /// Appends [channels, tokens] to a KV cache of [channels, slots].
    private func append(columns: Tensor, to cache: Tensor, named key: String, at step: Step) throws {
        let (slots, values) = (cache.shape.last ?? 1, columns.floats)
        guard values.count * slots == cache.count * width, step.slot + step.ids.count <= slots else {
            throw misfit(key)
        }
        cache.write { writer in
            for channel in 0..<values.count / width {
                let start = channel * slots + step.slot
                writer.set(start..<start + step.ids.count) { values[channel * width + $0] }
            }
        }
    }
}

extension Role {
    /// Whether an input with this role comes from the task or an earlier call or step, and not from the tokens.
    fileprivate var isPassedOn: Bool {
        switch self {
        case .link, .memory, .newRows, .given: true
        default: false
        }
    }
}
