/// A hash table from a pair of small numbers to another pair. It is several times as fast as a `Dictionary`.
struct PairTable: Sendable {
    private struct Slot {
        var key = UInt64.max
        var value: (Int32, Int32) = (0, 0)
    }

    private var slots: [Slot]

    /// Makes room for `capacity` keys. No more may be stored, and every number must be from 0 to `Int32.max`.
    init(capacity: Int) { slots = Array(repeating: Slot(), count: tableSize(for: capacity)) }

    private func find(_ first: Int, _ second: Int) -> (index: Int, key: UInt64) {
        let key = UInt64(first) << 32 | UInt64(second)
        var index = Int(truncatingIfNeeded: ((key ^ key >> 19) &* 0x9e37_79b9_7f4a_7c15) >> 36) & (slots.count - 1)
        while slots[index].key != key && slots[index].key != .max { index = (index + 1) & (slots.count - 1) }
        return (index, key)
    }

    subscript(first: Int, second: Int) -> (Int, Int)? {
        let slot = slots[find(first, second).index]
        return slot.key == .max ? nil : (Int(slot.value.0), Int(slot.value.1))
    }

    mutating func store(_ value: (Int, Int), for first: Int, _ second: Int) {
        let (index, key) = find(first, second)
        slots[index] = Slot(key: key, value: (Int32(value.0), Int32(value.1)))
    }
}
