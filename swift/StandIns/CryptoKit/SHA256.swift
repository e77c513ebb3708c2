// A stand-in for the part of CryptoKit that CoreMill calls: SHA-256, as FIPS 180-4 defines it.

import Foundation

public struct SHA256Digest: Sequence {
    let bytes: [UInt8]

    public func makeIterator() -> Array<UInt8>.Iterator { bytes.makeIterator() }
}

public struct SHA256 {
    private static let primes = (2...311).filter { n in (2..<n).allSatisfy { n % $0 != 0 } }.map(Double.init)
    private static let rounds = primes.map { fraction(cbrt($0)) }

    private static func fraction(_ root: Double) -> UInt32 { UInt32((root - root.rounded(.down)) * 0x1p32) }

    private var state = primes.prefix(8).map { fraction($0.squareRoot()) }
    private var waiting: [UInt8] = []
    private var length: UInt64 = 0

    public init() {}

    public mutating func update(data: some DataProtocol) {
        waiting += data
        length += UInt64(data.count)
        for start in stride(from: 0, through: waiting.count - 64, by: 64) { compress(at: start) }
        waiting.removeFirst(waiting.count / 64 * 64)
    }

    public func finalize() -> SHA256Digest {
        var last = self
        let zeros = [UInt8](repeating: 0, count: (119 - waiting.count) % 64)
        last.update(data: [0x80] + zeros + withUnsafeBytes(of: (length * 8).bigEndian, Array.init))
        return SHA256Digest(bytes: last.state.flatMap { withUnsafeBytes(of: $0.bigEndian, Array.init) })
    }

    private mutating func compress(at start: Int) {
        func turn(_ x: UInt32, _ by: UInt32) -> UInt32 { x &>> by | x &<< (32 - by) }

        var w = waiting.withUnsafeBytes { bytes in
            (0..<16).map { bytes.loadUnaligned(fromByteOffset: start + 4 * $0, as: UInt32.self).bigEndian }
        }
        var (a, b, c, d, e, f, g, h) = (state[0], state[1], state[2], state[3], state[4], state[5], state[6], state[7])
        for i in 0..<64 {
            if i >= 16 {
                let early = turn(w[i - 15], 7) ^ turn(w[i - 15], 18) ^ w[i - 15] >> 3
                let late = turn(w[i - 2], 17) ^ turn(w[i - 2], 19) ^ w[i - 2] >> 10
                w.append(w[i - 16] &+ early &+ w[i - 7] &+ late)
            }
            let (choice, majority) = (e & f ^ ~e & g, a & b ^ a & c ^ b & c)
            let (ofE, ofA) = (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25), turn(a, 2) ^ turn(a, 13) ^ turn(a, 22))
            let first = h &+ ofE &+ choice &+ Self.rounds[i] &+ w[i]
            (h, g, f, e, d, c, b, a) = (g, f, e, d &+ first, c, b, a, first &+ ofA &+ majority)
        }
        state = zip(state, [a, b, c, d, e, f, g, h]).map { $0 &+ $1 }
    }
}
