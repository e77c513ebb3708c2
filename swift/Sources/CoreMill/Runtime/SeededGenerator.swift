import Foundation

/// A repeatable source of random numbers: SplitMix64.
///
/// The standard library may change how it turns bits into a `Double`, so the distributions are spelled out here.
struct SeededGenerator: RandomNumberGenerator {
    private var state: UInt64

    /// With no seed, the system chooses one.
    init(seed: UInt64?) { state = seed ?? .random(in: 0 ... .max) }

    mutating func next() -> UInt64 {
        state &+= 0x9e37_79b9_7f4a_7c15
        var bits = (state ^ state >> 30) &* 0xbf58_476d_1ce4_e5b9
        bits = (bits ^ bits >> 27) &* 0x94d0_49bb_1331_11eb
        return bits ^ bits >> 31
    }

    /// Draws from the uniform distribution on [0, 1).
    mutating func uniform() -> Double { Double(next() >> 11) * 0x1p-53 }

    /// Draws from the standard normal distribution, by the Box-Muller transform.
    mutating func normal() -> Double {
        let radius = (-2 * log(1 - uniform())).squareRoot()
        return radius * cos(2 * .pi * uniform())
    }
}
