extension RGBImage {
    /// Creates a picture from pixels with transparency, laid on white, black or grey: whichever shows what is drawn.
    /// - Parameters:
    ///   - width: The number of columns.
    ///   - height: The number of rows.
    ///   - rgba: Red, green, blue and alpha for each pixel, in rows from the top.
    ///   - isPremultiplied: Whether the colours are already multiplied by alpha, as Core Graphics keeps them.
    /// - Throws: ``CoreMillError/invalidInput(_:)`` unless there are four bytes for each pixel.
    public init(width: Int, height: Int, rgba: [UInt8], isPremultiplied: Bool = false) throws {
        guard elementCount(of: [width, height, 4]) == rgba.count else {
            throw CoreMillError.invalidInput(
                "A picture of \(width) by \(height) needs four bytes for each pixel, and there are \(rgba.count).")
        }
        var rgba = rgba
        for index in rgba.indices where isPremultiplied && index % 4 != 3 {
            let alpha = max(1, Int(rgba[index | 3]))
            rgba[index] = UInt8(clamping: (255 * Int(rgba[index]) + alpha / 2) / alpha)
        }
        let backdrop = Self.backdrop(for: rgba, width: width, height: height)
        let count: Int = 3 * width * height
        let rgb = (0..<count).map { (index: Int) -> UInt8 in
            let source: Int = index + index / 3
            let alpha = Int(rgba[source | 3])
            let drawn: Int = Int(rgba[source]) * alpha
            let behind: Int = backdrop * (255 - alpha)
            return UInt8((drawn + behind + 127) / 255)
        }
        try self.init(width: width, height: height, rgb: rgb)
    }

    /// Chooses the level of grey that contrasts with the drawn pixels that border on transparent ones.
    private static func backdrop(for rgba: [UInt8], width: Int, height: Int) -> Int {
        func alpha(_ x: Int, _ y: Int) -> Int {
            Int(rgba[4 * (min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1)) + 3])
        }
        func blurredRow(_ x: Int, _ y: Int) -> Int { (alpha(x - 1, y) + alpha(x, y) + alpha(x + 1, y) + 1) / 3 }

        var (dark, light, total) = (0, 0, 0)
        for y in 0..<height {
            for x in 0..<width where alpha(x, y) > 31 {
                guard (blurredRow(x, y - 1) + blurredRow(x, y) + blurredRow(x, y + 1) + 1) / 3 < 255 else { continue }
                let level = luma(of: rgba, at: 4 * (y * width + x))
                total += 1
                if level < 64 { dark += 1 }
                if level >= 192 { light += 1 }
            }
        }
        return 10 * light <= total ? 255 : 10 * dark <= total ? 0 : 128
    }
}
