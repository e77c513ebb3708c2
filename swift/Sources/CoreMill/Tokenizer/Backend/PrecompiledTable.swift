import Foundation

/// SentencePiece's table of replacements: a double-array trie over UTF-8, whose leaves point into a pool of texts.
struct PrecompiledTable: Sendable {
    /// A cluster of at most this many bytes is looked up whole, and a longer one by scalars.
    private static let longestCluster = 5

    private let units: [UInt32]
    private let pool: [UInt8]

    /// Reads the trie's size in bytes, the trie, and the pool of texts that each end in a zero.
    init(_ settings: TokenizerComponent) throws {
        let key = "precompiled_charsmap"
        guard let data = Data(base64Encoded: try settings.text(key)), data.count >= 4 else {
            throw settings.malformed(key)
        }
        let bytes = [UInt8](data)
        func unit(at start: Int) -> UInt32 { bytes[start..<start + 4].reversed().reduce(0) { $0 << 8 | UInt32($1) } }
        let count = Int(unit(at: 0)) / 4
        guard count > 0, 4 + 4 * count <= bytes.count else { throw settings.malformed(key) }
        units = (1...count).map { unit(at: 4 * $0) }
        pool = Array(bytes[(4 + 4 * count)...])
        guard String(validating: pool, as: UTF8.self) != nil else { throw settings.malformed(key) }
    }

    /// Returns what replaces the shortest start of `key` that the table has. A link that leads outside finds nothing.
    private func replacement(for key: some Sequence<UInt8>) -> ArraySlice<UInt8>? {
        func offset(_ unit: UInt32) -> Int { Int(unit >> 10) << (unit & 0x200 == 0 ? 0 : 8) }
        var place = offset(units[0])
        for byte in key {
            place ^= Int(byte)
            guard byte != 0, place < units.count, units[place] & 0x8000_00ff == byte else { return nil }
            let hasLeaf = units[place] & 0x100 != 0
            place ^= offset(units[place])
            if hasLeaf && place < units.count {
                return pool.dropFirst(Int(units[place] & 0x7fff_ffff)).prefix { $0 != 0 }
            }
        }
        return nil
    }

    /// Replaces what the table lists. This is the one step that `tokenizers` defines on grapheme clusters.
    func apply(to text: Scalars) -> Scalars {
        var result: [UInt8] = []
        result.reserveCapacity(text.count)
        for cluster in text.string {
            if cluster.utf8.count <= Self.longestCluster, let found = replacement(for: cluster.utf8) {
                result += found
                continue
            }
            for scalar in cluster.unicodeScalars {
                if let found = replacement(for: scalar.utf8) { result += found } else { result.append(utf8Of: scalar) }
            }
        }
        return Scalars(utf8: result)
    }
}
