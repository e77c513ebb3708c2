import CoreML
import Foundation

/// An `MLMultiArray`, addressed as if its values lay side by side. Core ML may pad any axis, and move the padding.
struct Tensor {
    let array: MLMultiArray
    let shape: [Int]
    let scalar: Scalar
    let count: Int

    /// Allocates an array, whose values are not initialised.
    init(shape: [Int], scalar: Scalar) throws {
        let types: [Scalar: MLMultiArrayDataType] = [.fp16: .float16, .fp32: .float32, .int32: .int32]
        guard let type = types[scalar], let count = elementCount(of: shape), count <= 1 << 30 else {
            throw CoreMillError.damagedBundle("No port can be \(scalar) \(shape).")
        }
        try self.init(
            translating(to: CoreMillError.coreML, "Core ML could not make an array of \(shape)") {
                try MLMultiArray(shape: shape.map { NSNumber(value: $0) }, dataType: type)
            })
    }

    /// A flat array, which takes its port's shape and type when it is given.
    init(_ values: [Float]) throws {
        try self.init(shape: [values.count], scalar: .fp32)
        write { $0.set(0..<count) { values[$0] } }
    }

    init(_ array: MLMultiArray) throws {
        switch array.dataType {
        case .float16: scalar = .fp16
        case .float32: scalar = .fp32
        case .int32: scalar = .int32
        default: throw CoreMillError.coreML("Core ML gave an array of a type that no bundle has.")
        }
        (self.array, shape, count) = (array, array.shape.map(\.intValue), array.count)
    }

    /// Cuts `range` into runs of neighbours in memory: each one's offset in bytes, first index and length.
    @inline(__always)
    private func forEachRun(in range: Range<Int>, strides: [Int], _ body: (Int, Int, Int) -> Void) {
        let width = strides.last == 1 ? shape.last ?? 1 : 1
        var index = range.lowerBound
        while index < range.upperBound {
            var (offset, rest) = (0, index)
            for axis in shape.indices.reversed() {
                offset += rest % shape[axis] * strides[axis]
                rest /= shape[axis]
            }
            let length = min(width - index % width, range.upperBound - index)
            body(offset * scalar.size, index, length)
            index += length
        }
    }

    /// Reads `values.count` values, from `start` on.
    func read(from start: Int, into values: UnsafeMutableBufferPointer<Float>) {
        precondition(start >= 0 && start + values.count <= count)
        array.withUnsafeBytes { bytes in
            forEachRun(in: start..<start + values.count, strides: array.strides.map(\.intValue)) { offset, index, n in
                let run = UnsafeMutableBufferPointer(rebasing: values[index - start..<index - start + n])
                scalar.load(from: bytes.baseAddress! + offset, into: run)
            }
        }
    }

    var floats: [Float] {
        [Float](unsafeUninitializedCapacity: count) { buffer, initialized in
            read(from: 0, into: UnsafeMutableBufferPointer(rebasing: buffer[..<count]))
            initialized = count
        }
    }

    /// Writes within one access to the array.
    struct Writer {
        fileprivate let tensor: Tensor
        fileprivate let bytes: UnsafeMutableRawPointer
        fileprivate let strides: [Int]

        /// `value` gets each place counted from the range's start.
        @inline(__always)
        func set(_ range: Range<Int>, _ value: (Int) -> Float) {
            precondition(range.lowerBound >= 0 && range.upperBound <= tensor.count)
            tensor.forEachRun(in: range, strides: strides) { offset, index, length in
                let first = index - range.lowerBound
                tensor.scalar.store(length, to: bytes + offset) { value(first &+ $0) }
            }
        }

        func fill(_ range: Range<Int>, with value: Float) { set(range) { _ in value } }

        func copy(_ values: UnsafeMutableBufferPointer<Float>, to start: Int) {
            set(start..<start + values.count) { values[$0] }
        }

        /// `count` values of `source`, a piece at a time.
        func copy(_ count: Int, of source: Tensor, from start: Int, to target: Int) {
            withUnsafeTemporaryAllocation(of: Float.self, capacity: min(count, 1 << 14)) { scratch in
                for done in stride(from: 0, to: count, by: 1 << 14) {
                    let piece = UnsafeMutableBufferPointer(rebasing: scratch[..<min(count - done, 1 << 14)])
                    source.read(from: start + done, into: piece)
                    copy(piece, to: target + done)
                }
            }
        }
    }

    func write(_ body: (Writer) throws -> Void) rethrows {
        try array.withUnsafeMutableBytes { bytes, strides in
            try body(Writer(tensor: self, bytes: bytes.baseAddress!, strides: strides))
        }
    }

    func fill(with value: Float) { write { $0.fill(0..<count, with: value) } }

    /// Copies from `source`, which holds as many values in any shape and type.
    func assign(_ source: Tensor) { write { $0.copy(count, of: source, from: 0, to: 0) } }
}

extension Tensor {
    /// Copies the values into `spare`, if that has the same shape, or else into a new array.
    func copy(into spare: Tensor?) throws -> Tensor {
        let target = try spare.flatMap { $0.shape == shape ? $0 : nil } ?? Tensor(shape: shape, scalar: scalar)
        target.assign(self)
        return target
    }

    /// A KV cache's slots are its last axis but one.
    var slots: Int { shape.dropLast().last ?? 1 }

    /// Takes the first slots of the same cache at another length.
    func takeSlots(of other: Tensor) throws {
        guard shape.dropLast(2) == other.shape.dropLast(2), let dim = shape.last, dim == other.shape.last else {
            throw CoreMillError.damagedBundle("A cache is \(other.shape) at one length, and \(shape) at another.")
        }
        write { writer in
            for head in 0..<count / (slots * dim) {
                writer.copy(
                    min(slots, other.slots) * dim, of: other, from: head * other.slots * dim, to: head * slots * dim)
            }
        }
    }
}

extension RandomAccessCollection<Float> where Index == Int {
    /// Returns `count` values from `start` on, with zeros for those that lie outside.
    func window(from start: Int, count: Int) -> [Float] {
        (start..<start + count).map { (0..<self.count).contains($0) ? self[startIndex + $0] : 0 }
    }
}
