import Foundation

/// Part of a long picture, such as a receipt, that a model can read without its text being scaled down.
struct Strip: Equatable {
    private static let leastRatio = 3  // of a picture's sides
    private static let blankContrast = 24  // grey levels between neighbouring pixels

    let columns: Range<Int>
    let rows: Range<Int>
    /// Whether it overlaps the strip before. If not, the two meet.
    var overlaps = false

    /// Cuts a long picture between lines of text where it can, and else with an overlap. Any other is one strip.
    /// - Parameters:
    ///   - picture: The whole page.
    ///   - readableLength: Returns how long a strip of a given width can be before it is scaled down.
    static func cut(_ picture: RGBImage, readableLength: (Int) -> Int) -> [Strip] {
        let isTall = picture.height > picture.width
        let (across, length) = isTall ? (picture.width, picture.height) : (picture.height, picture.width)
        let longest = max(readableLength(across), across * 3 / 2, 256)
        guard length > max(leastRatio * across, longest * 4 / 3) else {
            return [Strip(columns: 0..<picture.width, rows: 0..<picture.height)]
        }
        func edgeCount(inLine line: Int) -> Int {
            let levels = (0..<across).map {
                luma(of: picture.rgb, at: 3 * (isTall ? line * across + $0 : $0 * length + line))
            }
            return zip(levels, levels.dropFirst()).count { abs($0 - $1) > blankContrast }
        }

        var strips: [Strip] = []
        var (start, overlaps) = (0, false)
        while true {
            var (end, nextOverlaps) = (length, false)
            if length - start > longest * 4 / 3 {
                let first = start + longest * 3 / 4
                let (line, isBlank) = quietestLine(among: (first..<start + longest).map(edgeCount))
                (end, nextOverlaps) = (first + line, !isBlank)
            }
            strips.append(
                Strip(
                    columns: isTall ? 0..<across : start..<end, rows: isTall ? start..<end : 0..<across,
                    overlaps: overlaps))
            if end == length { return strips }
            (start, overlaps) = (end - (nextOverlaps ? longest / 16 : 0), nextOverlaps)
        }
    }

    /// Finds the last line with the least ink around it, given each line's count of edges.
    private static func quietestLine(among edges: [Int]) -> (line: Int, isBlank: Bool) {
        // An edge that runs the whole way, such as that of the paper, is in every line.
        let fewest = edges.min() ?? 0
        let hann = (-8...8).map { 0.5 + 0.5 * cos(.pi * Double($0) / 8) }
        let ink = (0..<edges.count - 16).map { start in
            zip(edges[start...], hann).reduce(0.0) { $0 + Double($1.0 - fewest) * $1.1 }
        }
        let least = ink.min() ?? 0
        let line = 8 + (ink.lastIndex(of: least) ?? 0)
        return (line, edges[line] <= 4 && least == 0)
    }

    /// Makes Surya's boxes in this strip's text, which run from 0 to 1000, relative to the whole picture.
    func placingBoxes(in text: String, on picture: RGBImage) -> String {
        text.replacingMatches(of: #"bbox="([0-9]+) ([0-9]+) ([0-9]+) ([0-9]+)"#) { match in
            let corners = match.dropFirst().enumerated().map { index, value in
                let (range, size) = index.isMultiple(of: 2) ? (columns, picture.width) : (rows, picture.height)
                let scaled = 1000 * range.lowerBound + (Int(value.prefix(4)) ?? 0) * range.count
                return String(Int((Double(scaled) / Double(size)).rounded(.toNearestOrEven)))
            }
            return "bbox=\"" + corners.joined(separator: " ")
        }
    }

    /// Moves this strip's blocks onto the whole picture, after the `earlier` ones, less those that both strips show.
    func placing(_ blocks: [OCRPage.Block], after earlier: [OCRPage.Block]) -> [OCRPage.Block] {
        let (x, y) = (Double(columns.lowerBound), Double(rows.lowerBound))
        return blocks.reduce(into: []) { placed, block in
            var (moved, box) = (block, block.box)
            box = .init(left: box.left + x, top: box.top + y, right: box.right + x, bottom: box.bottom + y)
            if earlier.contains(where: { $0.html == block.html && $0.box.intersection(box) != nil }) { return }
            (moved.box, moved.readingOrder) = (box, earlier.count + placed.count)
            placed.append(moved)
        }
    }

    /// Returns `text` without the words at its start that `earlier` ends with.
    static func withoutOverlap(_ text: String, after earlier: String) -> String {
        let before = earlier.split(whereSeparator: \.isWhitespace)
        let words = text.split(whereSeparator: \.isWhitespace)
        let counts = stride(from: min(before.count, words.count) / 2, to: 1, by: -1)
        guard let count = counts.first(where: { before.suffix($0) == words.prefix($0) }) else { return text }
        return String(text[words[count].startIndex...])
    }
}

extension VisionRecipe {
    /// Returns how long a strip that is `across` pixels wide can be before it is scaled down.
    func readableLength(across: Int) -> Int {
        switch cut {
        case .tiles(let tiles): (tiles.split ? tiles.longestEdge?.wrappedValue : nil) ?? tiles.tile
        case .grid(let grid): min(grid.patches * patch * patch, grid.maxPixels) / max(across, unit)
        }
    }
}
