import Foundation

typealias Size = (height: Int, width: Int)

/// An upright image of 8-bit RGB pixels.
public struct RGBImage: Sendable, Equatable {
    /// The width in pixels.
    public let width: Int
    /// The height in pixels.
    public let height: Int
    /// Red, green and blue for each pixel, in rows from the top, with no gap between rows.
    public let rgb: [UInt8]

    /// Creates a picture from rows of RGB bytes.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` unless there are three bytes for each pixel.
    public init(width: Int, height: Int, rgb: [UInt8]) throws {
        guard elementCount(of: [width, height, 3]) == rgb.count else {
            throw CoreMillError.invalidInput(
                "A picture of \(width) by \(height) needs three bytes for each pixel, and there are \(rgb.count).")
        }
        (self.width, self.height, self.rgb) = (width, height, rgb)
    }
}

/// Pillow's filters, by its numbers.
enum Resampling: Int, Decodable, Sendable {
    case nearest, lanczos, bilinear, bicubic, box, hamming

    fileprivate var reach: Double { [.lanczos: 3, .bicubic: 2, .box: 0.5][self] ?? 1 }

    fileprivate func weight(at offset: Double) -> Double {
        func sinc(_ x: Double) -> Double { x == 0 ? 1 : sin(x * .pi) / (x * .pi) }

        let x = abs(offset)
        switch self {
        case .nearest, .box: return offset > -0.5 && offset <= 0.5 ? 1 : 0
        case _ where x >= reach: return 0
        case .lanczos: return sinc(x) * sinc(x / 3)
        case .bilinear: return 1 - x
        case .bicubic: return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5
        case .hamming: return sinc(x) * (0.54 + 0.46 * cos(x * .pi))
        }
    }

    /// For each new pixel, the first old one that counts, and the weights from there on in units of 2^-22.
    fileprivate func taps(from old: Int, to new: Int) -> [(first: Int, weights: [Int32])] {
        let (step, stretch) = (Double(old) / Double(new), max(1, Double(old) / Double(new)))
        return (0..<new).map { index in
            let centre = (Double(index) + 0.5) * step
            if self == .nearest { return (min(Int(centre), old - 1), [1 << 22]) }
            let near = max(0, Int(centre - reach * stretch + 0.5))..<min(old, Int(centre + reach * stretch + 0.5))
            let weights = near.map { weight(at: (Double($0) - centre + 0.5) / stretch) }
            let total = weights.reduce(0, +)
            return (near.lowerBound, weights.map { total == 0 ? 0 : Int32(($0 / total * 0x1p22).rounded()) })
        }
    }
}

/// Converts the colour that starts at `index` to a level of grey, as Pillow does.
func luma(of bytes: [UInt8], at index: Int) -> Int {
    (19595 * Int(bytes[index]) + 38470 * Int(bytes[index + 1]) + 7471 * Int(bytes[index + 2]) + 0x8000) >> 16
}

extension RGBImage {
    /// Returns the part of the picture in those columns and rows.
    func cropped(columns: Range<Int>, rows: Range<Int>) throws -> RGBImage {
        let kept = rows.flatMap { rgb[(3 * ($0 * width + columns.lowerBound))...].prefix(3 * columns.count) }
        return try RGBImage(width: columns.count, height: rows.count, rgb: kept)
    }

    /// Resizes to the bytes that Pillow gives, on which models were trained: across and then down, each in 8 bits.
    func resized(to size: Size, by filter: Resampling) throws -> RGBImage {
        guard size.width * size.height <= 1 << 28, size.width * height <= 1 << 28 else {
            throw CoreMillError.invalidInput("A picture cannot be resized to \(size.width) by \(size.height).")
        }
        let across = rgb.resampled(lines: height, from: width, to: size.width, run: 3, by: filter)
        let down = across.resampled(lines: 1, from: height, to: size.height, run: 3 * size.width, by: filter)
        return try RGBImage(width: size.width, height: size.height, rgb: down)
    }
}

extension [UInt8] {
    /// Resamples the middle axis, from [lines, old, run] to [lines, new, run].
    fileprivate func resampled(lines: Int, from old: Int, to new: Int, run: Int, by filter: Resampling) -> [UInt8] {
        guard old != new else { return self }
        let taps = filter.taps(from: old, to: new)
        var (result, sums) = ([UInt8](), [Int32](repeating: 0, count: run))
        result.reserveCapacity(lines * new * run)
        for line in 0..<lines {
            for (first, weights) in taps {
                for i in 0..<run { sums[i] = 1 << 21 }
                for (index, weight) in weights.enumerated() {
                    let start = (line * old + first + index) * run
                    for i in 0..<run { sums[i] &+= weight &* Int32(self[start + i]) }
                }
                for sum in sums { result.append(UInt8(clamping: sum >> 22)) }
            }
        }
        return result
    }
}
