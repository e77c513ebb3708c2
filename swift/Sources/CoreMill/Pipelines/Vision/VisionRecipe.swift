/// A vision-language model's constants. Each square of `merge` by `merge` patches gives one vector.
struct VisionRecipe: Recipe {
    struct Pixels: Decodable {
        let rescale: Double
        let mean, std: SIMD3<Double>
        let resample: Resampling
    }

    struct Instruction: Decodable {
        let instruction: String
        let maxTokens: Int?
    }

    struct Instructions: Decodable {
        let `default`: Instruction
        let tasks: [String: Instruction]
        let resize: FirstResize?
        let blocks: BlockRules?
    }

    /// How a picture is cut up, with the fields of that kind.
    enum Cut: Sendable {
        case grid(GridView.Recipe)
        case tiles(TileView.Recipe)
    }

    private struct Shared: Decodable {
        @Whole var imageId: Int
        @Count var patch: Int
        @Count var merge: Int
        let pixels: Pixels
        let ocr: Instructions
    }

    static let pipeline = "vision"
    static let kinds = ["grid", "tiles"]

    let imageId, patch, merge: Int
    let pixels: Pixels
    let ocr: Instructions
    let cut: Cut

    init(from decoder: any Decoder) throws {
        let shared = try Shared(from: decoder)
        (imageId, patch, merge, pixels, ocr) = (shared.imageId, shared.patch, shared.merge, shared.pixels, shared.ocr)
        try decoder.require(patch * merge <= 1 << 12, "a vector cannot cover so many pixels")
        cut = try decoder.kind == "grid" ? .grid(.init(from: decoder)) : .tiles(.init(from: decoder))
    }

    /// The side of the square that gives one vector.
    var unit: Int { patch * merge }

    /// What stands for a picture where a template writes nothing for it.
    var framedPlaceholder: [Int] {
        if case .grid(let grid) = cut { [grid.startId, imageId, grid.endId] } else { [imageId] }
    }

    func view(of picture: RGBImage) throws -> any PictureView {
        switch cut {
        case .grid(let grid): try GridView(picture, self, grid)
        case .tiles(let tiles): try TileView(picture, self, tiles)
        }
    }

    /// The row and column of each patch, ordered so that those which merge into one vector are neighbours.
    func patches(of size: Size) -> [(row: Int, column: Int)] {
        let columns = size.width / unit
        return (0..<size.height / unit * columns * merge * merge).map { index in
            let (square, inner) = index.quotientAndRemainder(dividingBy: merge * merge)
            return (square / columns * merge + inner / merge, square % columns * merge + inner % merge)
        }
    }

    /// [patches, channel × frame × y × x], for the part of `size` that starts at `corner`.
    func patchRows(of picture: RGBImage, _ size: Size, at corner: Size = (0, 0), frames: Int = 1) -> [Float] {
        let levels = (0..<256).map { SIMD3<Float>((Double($0) * pixels.rescale - pixels.mean) / pixels.std) }
        var values: [Float] = []
        for (row, column) in patches(of: size) {
            for channel in (0..<3 * frames).lazy.map({ $0 / frames }) {
                for y in 0..<patch {
                    let start = (corner.height + row * patch + y) * picture.width + corner.width + column * patch
                    for x in start..<start + patch { values.append(levels[Int(picture.rgb[3 * x + channel])][channel]) }
                }
            }
        }
        return values
    }
}
