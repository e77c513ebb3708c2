/// One input array, which is allocated once, and brought up to date for each step from its role.
final class Feeder {
    /// What an attention mask adds where a token may not attend. It is finite, so that fp16 gives no NaN.
    static let hidden: Float = -30000

    let tensor: Tensor
    private let role: Role
    private let width: Int
    private let perToken: Int
    private let table: Table?
    /// For a mask, the step whose entries it holds.
    private var slot: Int?

    /// `width` is the plan's tokens, and `context` the slots that it may fill.
    init(_ port: Manifest.Port, width: Int, context: Int, tables: [String: Table]) throws {
        tensor = try Tensor(shape: port.shape(forTokens: width), scalar: port.type)
        (role, self.width, perToken) = (port.role, width, tensor.count / width)
        var (fits, table) = (tensor.count.isMultiple(of: width), Table?.none)
        switch port.role {
        case .tokenIDs, .positions, .valid, .speakerStep: fits = tensor.count == width
        case .tableRows(let name):
            table = tables[name]
            fits = fits && perToken == table?.width
        case .rotaryRows(let name, let axes):
            table = tables[name]
            fits = fits && perToken == table?.width && [0, perToken].contains(axes.count)
            fits = fits && axes.allSatisfy((0..<3).contains)
        case .extraEmbeddings(let index): fits = fits && (1...64).contains(index)
        case .writeIndex: fits = tensor.count == 1
        case .writeMask: fits = fits && perToken >= context
        case .mask(let span, let window):
            let history = min(context, max(window ?? context, 1))  // a ring holds only its window
            let keys = [.cache: context, .cacheAndBlock: history + width, .block: width, .bothWays: width][span] ?? 0
            fits = fits && perToken >= keys && (1...1 << 30).contains(window ?? 1)
        case .speaker: fits = true
        default: throw CoreMillError.damagedBundle("The input \(port.name) has the role of an output.")
        }
        guard fits else {
            throw CoreMillError.damagedBundle("The input \(port.name) is \(port.shape), which does not fit its role.")
        }
        self.table = table
        if case .mask = role { tensor.fill(with: Self.hidden) } else { tensor.fill(with: 0) }
    }

    func update(for step: Step) throws {
        let voice = step.conditioning.given["speaker"]
        try tensor.write { writer in
            switch role {
            case .tokenIDs: writer.set(0..<width) { Float(step.id(at: $0)) }
            case .positions: writer.set(0..<width) { Float(step.position(at: $0).x) }
            case .writeIndex: writer.fill(0..<1, with: Float(step.slot))
            case .valid: writer.set(0..<width) { $0 < step.ids.count ? 1 : 0 }
            case .tableRows(let name): try writeRows(of: step, replaceable: name == "embeddings", with: writer)
            case .extraEmbeddings(let index): writeExtraRows(of: step, index, with: writer)
            case .rotaryRows(_, let axes): writeRotaryRows(of: step, axes, with: writer)
            case .writeMask: moveWriteMask(to: step.slot, with: writer)
            case .mask(let span, let window) where span == .bothWays || !step.conditioning.segments.isEmpty:
                writeSquareMask(of: step, span, window ?? .max, with: writer)
            case .mask(let span, let window): moveMask(to: step.slot, span, window, with: writer)
            case .speakerStep: writer.set(0..<width) { voice != nil && step.slot + $0 == 0 ? 1 : 0 }
            case .speaker:
                writer.fill(0..<tensor.count, with: 0)
                if let voice { writer.copy(min(voice.count, tensor.count), of: voice, from: 0, to: 0) }
            default: break
            }
        }
        slot = step.slot
    }

    private func withRow(_ body: (UnsafeMutableBufferPointer<Float>) throws -> Void) rethrows {
        try withUnsafeTemporaryAllocation(of: Float.self, capacity: perToken) {
            try body(UnsafeMutableBufferPointer(rebasing: $0[..<perToken]))
        }
    }

    private func writeRows(of step: Step, replaceable: Bool, with writer: Tensor.Writer) throws {
        guard let table else { return }
        try withRow { values in
            for token in 0..<width {
                if replaceable, token < step.ids.count, let own = step.conditioning.vectors[step.slot + token] {
                    guard own.count >= perToken, own.count.isMultiple(of: perToken) else {
                        throw CoreMillError.damagedBundle("An encoder's vectors are not \(perToken) wide.")
                    }
                    _ = values.initialize(from: own.prefix(perToken))
                } else if (0..<table.rows).contains(step.id(at: token)) {
                    table.read(row: step.id(at: token), into: values)
                } else {
                    throw CoreMillError.invalidInput("Id \(step.id(at: token)) has no row in a table of \(table.rows).")
                }
                writer.copy(values, to: token * perToken)
            }
        }
    }

    /// Writes row `index` of each token's own vectors, or zeros where it has none.
    private func writeExtraRows(of step: Step, _ index: Int, with writer: Tensor.Writer) {
        for token in 0..<width {
            let own = token < step.ids.count ? step.conditioning.vectors[step.slot + token] ?? [] : []
            let (first, start) = (token * perToken, index * perToken)
            if own.count < start + perToken {
                writer.fill(first..<first + perToken, with: 0)
            } else {
                withRow { values in
                    _ = values.initialize(from: own[start..<start + perToken])
                    writer.copy(values, to: first)
                }
            }
        }
    }

    /// Writes RoPE's cos or sin rows. For multimodal RoPE, `axes` has each column's position axis.
    private func writeRotaryRows(of step: Step, _ axes: [Int], with writer: Tensor.Writer) {
        guard let table else { return }
        withRow { values in
            for token in 0..<width {
                let position = step.position(at: token)
                func read(_ axis: Int) { table.read(row: min(position[axis], table.rows - 1), into: values) }

                read(0)  // only padding runs past the table
                writer.copy(values, to: token * perToken)
                for axis in 1..<3 where position[axis] != position.x {
                    read(axis)
                    for column in axes.indices where axes[column] == axis {
                        let place = token * perToken + column
                        writer.fill(place..<place + 1, with: values[column])
                    }
                }
            }
        }
    }

    /// Writes the mask of a single pass, which has no KV cache. Every token sees itself, so no row is empty.
    private func writeSquareMask(of step: Step, _ span: Role.Span, _ window: Int, with writer: Tensor.Writer) {
        let (segments, positions) = (step.conditioning.segments, (0..<width).map { step.position(at: $0).x })
        func sees(_ token: Int, _ key: Int) -> Bool {
            if span == .bothWays { return key < step.ids.count && abs(token - key) < window }
            return key < token && (segments[key] == 0 || segments[key] > 0 && segments[key] == segments[token])
                && positions[token] - positions[key] < window
        }
        for token in 0..<width {
            writer.set(token * perToken..<token * perToken + width) { $0 == token || sees(token, $0) ? 0 : Self.hidden }
        }
    }

    private func moveWriteMask(to new: Int, with writer: Tensor.Writer) {
        for case (let first?, let value) in [(slot, Float(0)), (new, 1)] {
            for token in 0..<width {
                let place = (first + token) * width + token
                writer.fill(place..<place + 1, with: value)
            }
        }
    }

    /// Columns of a mask's row.
    private struct Visible {
        var cache = 0..<0
        /// Where a ring's keys go on from its start.
        var wrapped = 0..<0
        /// Among the step's own rows.
        var block = 0..<0
    }

    /// Returns the keys that `token` attends to when its step starts at `slot`.
    private func visible(to token: Int, at slot: Int, _ span: Role.Span, _ window: Int?) -> Visible {
        let oldest = max(0, slot + token + 1 - (window ?? 1 << 30))
        let places = span == .cacheAndBlock ? perToken - width : 0
        let block = places + max(0, oldest - slot)..<places + token + 1
        switch span {
        case .cache: return Visible(cache: (oldest..<slot + token + 1).clamped(to: 0..<perToken))
        case .block, .bothWays: return Visible(block: block)
        case .cacheAndBlock:
            let first = min(oldest, slot) % places
            let end = first + slot - min(oldest, slot)
            return Visible(cache: first..<min(end, places), wrapped: 0..<max(0, end - places), block: block)
        }
    }

    /// Writes only the entries that change: for a decode step, a few in each row.
    private func moveMask(to new: Int, _ span: Role.Span, _ window: Int?, with writer: Tensor.Writer) {
        for token in 0..<width {
            func fill(_ these: Visible, except those: Visible, with value: Float) {
                for part in [\Visible.cache, \.wrapped, \.block] {
                    let (row, columns) = (token * perToken, these[keyPath: part])
                    let common = those[keyPath: part].clamped(to: columns)
                    writer.fill(row + columns.lowerBound..<row + common.lowerBound, with: value)
                    writer.fill(row + common.upperBound..<row + columns.upperBound, with: value)
                }
            }
            let before = slot.map { visible(to: token, at: $0, span, window) } ?? Visible()
            let after = visible(to: token, at: new, span, window)
            fill(before, except: after, with: Self.hidden)
            fill(after, except: before, with: 0)
        }
    }
}
