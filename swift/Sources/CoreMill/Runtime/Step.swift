/// What pictures, sound, a voice or packed questions add to a sequence's ids.
///
/// It may cross threads, as its tensors are never written after they are made.
struct Conditioning: @unchecked Sendable {
    /// Input embeddings that replace those of the tokens, by slot. Any extra embeddings follow each, and are as wide.
    var vectors: [Int: [Float]] = [:]
    /// Multimodal RoPE positions (time, row, column) of the first slots. Later ones go on from the last one's highest.
    var positions: [SIMD3<Int>] = []
    /// The attention segment of each slot. A token sees segment 0 and its own, and padding is -1.
    var segments: [Int] = []
    /// The inputs that the task supplies in every step, by key.
    var given: [String: Tensor] = [:]

    func position(at slot: Int) -> SIMD3<Int> {
        if slot < positions.count { return positions[slot] }
        return SIMD3(repeating: (positions.last?.max() ?? -1) + 1 + slot - positions.count)
    }

    /// Returns whether a KV cache filled under `other` is still right at `slot`, if it has the right id there.
    func agrees(with other: Conditioning, at slot: Int) -> Bool {
        given.isEmpty && other.given.isEmpty && vectors[slot] == other.vectors[slot]
            && position(at: slot) == other.position(at: slot)
    }

    /// Gives the rows of `values` to the `slots`, in order. `source` names them in an error.
    mutating func place(_ values: [Float], at slots: some Collection<Int>, from source: String) throws {
        guard values.areAllBelow(.infinity, inMagnitude: true) else { throw CoreMillError.overflow(in: source) }
        let width = values.count / max(slots.count, 1)
        for (row, slot) in slots.enumerated() { vectors[slot] = Array(values[row * width..<(row + 1) * width]) }
    }
}

/// The tokens of one run of a plan. They go into the cache from `slot` on, and padding fills the rest of `width`.
struct Step {
    let ids: ArraySlice<Int>
    let slot: Int
    let width: Int
    let conditioning: Conditioning

    func id(at index: Int) -> Int { index < ids.count ? ids[ids.startIndex + index] : 0 }

    func position(at index: Int) -> SIMD3<Int> { conditioning.position(at: slot + index) }
}
