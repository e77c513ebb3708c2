// A stand-in for the part of Core ML that CoreMill calls. It has Apple's signatures, and is as awkward as Core ML
// is allowed to be.

import Foundation
import Synchronization

public enum MLMultiArrayDataType: Int, Sendable {
    case double = 65600
    case float32 = 65568
    case float16 = 65552
    case int32 = 131104

    var size: Int { (rawValue & 0xff) / 8 }
}

/// Not in Core ML: the time spent within the stand-in, which a benchmark of the host subtracts.
public enum StandInClock {
    private static let total = Mutex(Duration.zero)

    public static var elapsed: Duration { total.withLock { $0 } }

    static func counting<Result>(_ work: () throws -> Result) rethrows -> Result {
        let start = ContinuousClock.now
        defer { total.withLock { $0 += ContinuousClock.now - start } }
        return try work()
    }
}

/// A new array holds NaN. Its rows have gaps between them, and a write may move them.
open class MLMultiArray: NSObject {
    public let shape: [NSNumber]
    public let dataType: MLMultiArrayDataType
    public let count: Int
    public var strides: [NSNumber] { steps.map { NSNumber(value: $0) } }

    let sizes: [Int]
    private var gap = 3
    private var storage = Data()
    private var writes = 0

    private var width: Int { sizes.last ?? 1 }

    private var steps: [Int] {
        sizes.indices.map { axis in
            axis == sizes.count - 1 ? 1 : sizes[(axis + 1)...].dropLast().reduce(width + gap, *)
        }
    }

    public init(shape: [NSNumber], dataType: MLMultiArrayDataType) throws {
        (self.shape, self.dataType, sizes) = (shape, dataType, shape.map(\.intValue))
        count = sizes.reduce(1, *)
        super.init()
        storage = Data(repeating: 0xff, count: count / width * (width + gap) * dataType.size)
    }

    /// The values with no gaps.
    var dense: Data {
        get {
            let row = width * dataType.size
            var values = Data(capacity: count * dataType.size)
            for start in stride(from: 0, to: storage.count, by: row + gap * dataType.size) {
                values.append(storage[start..<start + row])
            }
            return values
        }
        set {
            let row = width * dataType.size
            storage = Data(capacity: count / width * (row + gap * dataType.size))
            for start in stride(from: newValue.startIndex, to: newValue.endIndex, by: row) {
                storage.append(newValue[start..<start + row])
                storage.append(contentsOf: repeatElement(0xff, count: gap * dataType.size))
            }
        }
    }

    public func withUnsafeBytes<R>(_ body: (UnsafeRawBufferPointer) throws -> R) rethrows -> R {
        try storage.withUnsafeBytes(body)
    }

    public func withUnsafeMutableBytes<R>(_ body: (UnsafeMutableRawBufferPointer, [Int]) throws -> R) rethrows -> R {
        writes += 1
        if writes % 3 == 1 {
            StandInClock.counting {
                let values = dense
                gap = gap % 7 + 1
                dense = values
            }
        }
        let steps = steps
        return try storage.withUnsafeMutableBytes { try body($0, steps) }
    }
}
