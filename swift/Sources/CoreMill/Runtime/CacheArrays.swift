import Foundation

/// A KV cache or a recurrent state outside Core ML, as docs/reference/bundle-format.md has it for a saved chat.
struct CacheArray: Sendable {
    let type: Scalar
    let shape: [Int]
    /// The values side by side, little-endian.
    let data: Data
}

extension HostState {
    /// Copies every state and array, by name. Of a KV cache it takes only the slots that `length` tokens have filled.
    func export(length: Int, of manifest: Manifest) throws -> [String: CacheArray] {
        var exported: [String: CacheArray] = [:]
        try forEachTensor(of: manifest) { name, tensor, hasSlots in
            let (shape, runs) = tensor.filledPart(by: hasSlots ? length : nil)
            let size = tensor.scalar.size
            var data = Data(count: shape.reduce(size, *))
            var values = [Float](repeating: 0, count: runs[0].count)
            data.withUnsafeMutableBytes { bytes in
                for (index, run) in runs.enumerated() {
                    values.withUnsafeMutableBufferPointer { tensor.read(from: run.lowerBound, into: $0) }
                    tensor.scalar.store(run.count, to: bytes.baseAddress! + index * run.count * size) { values[$0] }
                }
            }
            exported[name] = CacheArray(type: tensor.scalar, shape: shape, data: data)
        }
        return exported
    }

    /// Fills every state and array from what `export` gave, and returns whether each was there and of the right size.
    func fill(from saved: [String: CacheArray], length: Int, of manifest: Manifest) throws -> Bool {
        var fits = true
        try forEachTensor(of: manifest) { name, tensor, hasSlots in
            let (shape, runs) = tensor.filledPart(by: hasSlots ? length : nil)
            guard let array = saved[name], array.data.count == shape.reduce(array.type.size, *),
                !hasSlots || array.shape == shape
            else {
                fits = false
                return
            }
            var values = [Float](repeating: 0, count: runs[0].count)
            array.data.withUnsafeBytes { bytes in
                tensor.write { writer in
                    values.withUnsafeMutableBufferPointer { values in
                        for (index, run) in runs.enumerated() {
                            array.type.load(
                                from: bytes.baseAddress! + index * run.count * array.type.size, into: values)
                            writer.copy(values, to: run.lowerBound)
                        }
                    }
                }
            }
        }
        return fits
    }

    /// Calls `body` with the name of each state and array, its values, and whether it is a KV cache.
    private func forEachTensor(of manifest: Manifest, _ body: (String, Tensor, Bool) -> Void) throws {
        let roles = Set(manifest.packages.flatMap(\.functions).flatMap(\.outputs).map(\.role))
        for (key, tensor) in arrays { body(key, tensor, roles.contains(.newRows(key: key))) }
        for (declared, state) in states {
            for name in declared.map(\.name) {
                try state.withMultiArray(for: name) { body(name, try Tensor($0), true) }
            }
        }
    }
}

extension Tensor {
    /// Returns the shape of the slots that `length` tokens fill, and the runs of values in them. Nil is the whole array.
    fileprivate func filledPart(by length: Int?) -> (shape: [Int], runs: [Range<Int>]) {
        guard let length, shape.count >= 2, let dim = shape.last else { return (shape, [0..<count]) }
        let kept = min(length, slots)
        let runs = stride(from: 0, to: count, by: slots * dim).map { $0..<$0 + kept * dim }
        return (shape.dropLast(2) + [kept, dim], runs)
    }
}
