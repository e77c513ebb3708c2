import Foundation

/// numpy's `default_rng(seed)`: PCG64, seeded through a seed sequence. So a seed gives Python's tokens.
struct RandomNumbers {
    private static let multiplier: UInt128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645

    private var state: UInt128
    private let increment: UInt128

    init(seed: UInt64) {
        func hashed(_ word: UInt32, _ constant: inout UInt32, growing factor: UInt32) -> UInt32 {
            let mixed = word ^ constant
            constant &*= factor
            return (mixed &* constant) ^ (mixed &* constant) >> 16
        }

        var constant: UInt32 = 0x43b0_d7e5
        var pool = [UInt32(truncatingIfNeeded: seed), UInt32(seed >> 32), 0, 0].map {
            hashed($0, &constant, growing: 0x931e_8875)
        }
        for source in 0..<4 {
            for target in 0..<4 where target != source {
                let other = hashed(pool[source], &constant, growing: 0x931e_8875)
                let mixed = 0xca01_f9dd &* pool[target] &- 0x4973_f715 &* other
                pool[target] = mixed ^ mixed >> 16
            }
        }
        constant = 0x8b51_f9dd
        let words = (0..<8).map { UInt128(hashed(pool[$0 % 4], &constant, growing: 0x58f3_8ded)) }
        let joined = [0, 4].map { (first: Int) -> UInt128 in
            let (high, low) = (words[first + 1] << 32 | words[first], words[first + 3] << 32 | words[first + 2])
            return high << 64 | low
        }
        increment = joined[1] << 1 | 1
        state = (increment &+ joined[0]) &* Self.multiplier &+ increment
    }

    private mutating func bits() -> UInt64 {
        state = state &* Self.multiplier &+ increment
        let (folded, turn) = (UInt64(truncatingIfNeeded: state ^ state >> 64), UInt64(state >> 122))
        return folded &>> turn | folded &<< (64 - turn)
    }

    /// From 0 up to, but without, 1.
    mutating func next() -> Double { Double(bits() >> 11) * 0x1p-53 }
}

// Marsaglia and Tsang's ziggurat: 256 layers of equal area under the bell curve.
extension RandomNumbers {
    private static let tail = 3.654_152_885_361_009

    private static func density(_ x: Double) -> Double { exp(-x * x / 2) }

    /// Each layer's right edge, from the top down. The first is the peak.
    private static let edges: [Double] = {
        var edges = [tail]
        while edges.count < 255, let x = edges.last { edges.append((-2 * log(area / x + density(x))).squareRoot()) }
        return [0] + edges.reversed()
    }()
    private static let area = tail * density(tail) + (Double.pi / 2).squareRoot() * erfc(tail / 2.squareRoot())

    /// As numpy's `standard_normal`, with the same use of the bits.
    mutating func normal() -> Double {
        while true {
            let drawn = bits()
            let (layer, share) = (Int(drawn & 255), Double(drawn >> 9 & (1 << 52 - 1)) * 0x1p-52)
            let inner = layer == 0 ? Self.tail : Self.edges[layer - 1]
            let outer = layer == 0 ? Self.area / Self.density(Self.tail) : Self.edges[layer]
            let (x, sign) = (share * outer, drawn & 256 == 0 ? 1.0 : -1.0)
            if x < inner { return sign * x }
            while layer == 0 {
                let (beyond, height) = (-log1p(-next()) / Self.tail, -log1p(-next()))
                if 2 * height > beyond * beyond { return (drawn & 1 << 17 == 0 ? 1 : -1) * (Self.tail + beyond) }
            }
            let (top, bottom) = (Self.density(inner), Self.density(outer))
            if bottom + next() * (top - bottom) < Self.density(x) { return sign * x }
        }
    }
}
