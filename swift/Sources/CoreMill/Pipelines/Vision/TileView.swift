/// Shows the vision tower rows of square tiles, and then the whole picture as one more. Each is one call.
struct TileView: PictureView {
    struct Recipe: Decodable, Sendable {
        struct Markup: Decodable {
            let tile, rowEnd, tilesEnd, whole: String
        }

        @Count var tile: Int
        let longestEdge: Count?
        let split: Bool
        let markup: Markup
    }

    private static let longestTiledEdge = 4096

    let picture: RGBImage
    let grid: Size? = nil
    let plan = "vision"
    /// The sizes that the picture goes through, as each resizing rounds its pixels.
    private var sizes: [Size] = []
    private var tiles: Size = (0, 0)
    private let vision: VisionRecipe
    private let recipe: Recipe

    private var vectorsPerTile: Int { recipe.tile / vision.unit * (recipe.tile / vision.unit) }
    var vectorCount: Int { (tiles.height * tiles.width + 1) * vectorsPerTile }

    init(_ picture: RGBImage, _ vision: VisionRecipe, _ recipe: Recipe) throws {
        (self.picture, self.vision, self.recipe) = (picture, vision, recipe)
        guard (vision.unit...Self.longestTiledEdge).contains(recipe.tile) else {
            throw CoreMillError.damagedBundle("The vision recipe's tile cannot be \(recipe.tile) wide.")
        }
        var size: Size = (picture.height, picture.width)
        /// `rounding` gets the shorter side, rounded down.
        func setLongerSide(to longer: Int, rounding: (Int) -> Int) {
            let (ratio, isWide) = (Double(size.width) / Double(size.height), size.width >= size.height)
            let shorter = rounding(Int(isWide ? Double(longer) / ratio : Double(longer) * ratio))
            size = isWide ? (shorter, longer) : (longer, shorter)
        }
        func inWholeTiles(_ side: Int) -> Int { max(1, (side + recipe.tile - 1) / recipe.tile) * recipe.tile }

        if let longest = recipe.longestEdge?.wrappedValue {
            setLongerSide(to: longest) { max(1, $0 + $0 % 2) }
            if longest > Self.longestTiledEdge { setLongerSide(to: Self.longestTiledEdge) { max(1, $0) } }
            sizes.append(size)
        }
        guard recipe.split else { return }
        setLongerSide(to: inWholeTiles(max(size.height, size.width)), rounding: inWholeTiles)
        sizes.append(size)
        if max(size.height, size.width) > recipe.tile { tiles = (size.height / recipe.tile, size.width / recipe.tile) }
    }

    func markup(with tokenizer: any TextTokenizer) throws -> [Int] {
        let (markup, image) = (
            recipe.markup, String(repeating: tokenizer.decode([vision.imageId]), count: vectorsPerTile)
        )
        let rows = (0..<tiles.height).map { row in
            (0..<tiles.width).map { markup.tile.filled(["row": "\(row + 1)", "column": "\($0 + 1)", "image": image]) }
                .joined() + markup.rowEnd
        }
        return try tokenizer.encode(
            rows.joined() + (rows.isEmpty ? "" : markup.tilesEnd) + markup.whole.filled(["image": image]))
    }

    func forEachCall(tables: [String: Table], _ run: ([String: [Float]], Int) throws -> Void) throws {
        let (filter, tile) = (vision.pixels.resample, (recipe.tile, recipe.tile))
        let resized = try sizes.reduce(picture) { try $0.resized(to: $1, by: filter) }
        for index in 0..<tiles.height * tiles.width {
            let corner = (index / tiles.width * recipe.tile, index % tiles.width * recipe.tile)
            try run(["pixels": vision.patchRows(of: resized, tile, at: corner)], vectorsPerTile)
        }
        try run(["pixels": vision.patchRows(of: resized.resized(to: tile, by: filter), tile)], vectorsPerTile)
    }
}
