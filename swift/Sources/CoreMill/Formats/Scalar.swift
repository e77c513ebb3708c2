/// How a port or a table stores its numbers. The host works in `Float`, which holds every id and position exactly.
enum Scalar: String, Decodable, Sendable {
    case fp16, fp32, int32, bf16

    var size: Int { self == .fp16 || self == .bf16 ? 2 : 4 }

    /// Reads `values.count` neighbouring numbers.
    func load(from source: UnsafeRawPointer, into values: UnsafeMutableBufferPointer<Float>) {
        switch self {
        case .fp16:
            for i in values.indices {
                values[i] = Float(half: source.loadUnaligned(fromByteOffset: 2 &* i, as: UInt16.self))
            }
        case .bf16:
            for i in values.indices {
                values[i] = Float(
                    bitPattern: UInt32(source.loadUnaligned(fromByteOffset: 2 * i, as: UInt16.self)) << 16)
            }
        case .fp32:
            UnsafeMutableRawBufferPointer(values).copyMemory(from: .init(start: source, count: 4 * values.count))
        case .int32:
            for i in values.indices { values[i] = Float(source.loadUnaligned(fromByteOffset: 4 * i, as: Int32.self)) }
        }
    }

    /// Writes `count` neighbouring numbers.
    @inline(__always)
    func store(_ count: Int, to target: UnsafeMutableRawPointer, _ value: (Int) -> Float) {
        switch self {
        case .fp16:
            for i in 0..<count { target.storeBytes(of: value(i).half, toByteOffset: 2 &* i, as: UInt16.self) }
        case .bf16:
            for i in 0..<count {
                target.storeBytes(of: UInt16(value(i).bitPattern >> 16), toByteOffset: 2 &* i, as: UInt16.self)
            }
        case .fp32:
            for i in 0..<count { target.storeBytes(of: value(i), toByteOffset: 4 &* i, as: Float.self) }
        case .int32:
            for i in 0..<count {
                let whole = Int32(exactly: value(i).rounded()) ?? 0
                target.storeBytes(of: whole, toByteOffset: 4 &* i, as: Int32.self)
            }
        }
    }
}

// Intel Macs have no `Float16`, so halves are held as their bits. Neither conversion branches, so loops over them
// become vector code.
extension Float {
    @inline(__always)
    init(half: UInt16) {
        let magnitude = UInt32(half & 0x7fff) &<< 13
        let normal = magnitude &+ (magnitude >= 0x0f80_0000 ? 0x7000_0000 : 0x3800_0000)
        let subnormal = (Float(bitPattern: magnitude &+ 0x3880_0000) - 0x1p-14).bitPattern
        self.init(bitPattern: (magnitude < 0x0080_0000 ? subnormal : normal) | UInt32(half & 0x8000) &<< 16)
    }

    /// Rounded to the nearest, and a tie to the even one.
    @inline(__always)
    var half: UInt16 {
        let magnitude = bitPattern & 0x7fff_ffff
        // Adding 0.5 lines a small number up with a subnormal half's last place, and the sum does the rounding.
        let subnormal = (Float(bitPattern: magnitude) + 0.5).bitPattern &- 0x3f00_0000
        let normal = (magnitude &- 0x3800_0000 &+ 0xfff &+ (magnitude &>> 13 & 1)) &>> 13
        let finite = magnitude < 0x3880_0000 ? subnormal : Swift.min(normal, 0x7c00)
        return UInt16(truncatingIfNeeded: (magnitude > 0x7f80_0000 ? 0x7e00 : finite) | bitPattern &>> 16 & 0x8000)
    }
}
