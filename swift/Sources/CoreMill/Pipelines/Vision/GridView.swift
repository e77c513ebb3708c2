import Foundation

/// The resize that Surya's client makes before the preprocessor's: with Lanczos, to multiples of `unit`, within an area.
struct FirstResize: Decodable, Sendable {
    @Count var unit: Int
    @Whole var minPixels: Int
    @Whole var maxPixels: Int

    func size(for size: Size) -> Size {
        let (height, width) = (Double(size.height), Double(size.width))
        let scale = (min(max(height * width, Double(minPixels)), Double(maxPixels)) / (height * width)).squareRoot()
        func units(_ side: Double) -> Int { max(1, Int((side * scale / Double(unit)).rounded(.toNearestOrEven))) }
        func distortion(_ grid: Size) -> Double { abs(Double(grid.width) / Double(grid.height) - width / height) }
        var grid: Size = (units(height), units(width))
        // Where rounding up passed the limit, take a unit from the side that keeps the shape better.
        while grid.height * grid.width > max(1, maxPixels / unit / unit) {
            let (lower, narrower): (Size, Size) = ((grid.height - 1, grid.width), (grid.height, grid.width - 1))
            grid = grid.height == 1 || grid.width > 1 && distortion(narrower) < distortion(lower) ? narrower : lower
        }
        return (grid.height * unit, grid.width * unit)
    }

    func applied(to picture: RGBImage) throws -> RGBImage {
        try picture.resized(to: size(for: (picture.height, picture.width)), by: .lanczos)
    }
}

/// Shows the vision tower the whole picture in one call, in any shape that the package has room for.
struct GridView: PictureView {
    struct Recipe: Decodable, Sendable {
        @Whole var startId: Int
        @Whole var endId: Int
        @Count var frames: Int
        @Whole var minPixels: Int
        @Whole var maxPixels: Int
        @Count var headDim: Int
        @Count var patches: Int
        let ropeTheta: Double
        /// Around the user's `{content}`, for a model with no chat template.
        let turn: String
        let fixedSize: [Count]?
        /// Smaller counts of patches that have a plan of their own.
        let windows: [Count]?
    }

    let picture: RGBImage
    private let size: Size
    private let vision: VisionRecipe
    private let recipe: Recipe

    var grid: Size? { (size.height / vision.unit, size.width / vision.unit) }
    var vectorCount: Int { size.height / vision.unit * (size.width / vision.unit) }
    var plan: String { window.map { "vision_\($0)" } ?? "vision" }

    /// The smallest of the recipe's windows that holds the picture.
    private var window: Int? {
        recipe.windows?.map(\.wrappedValue).filter { $0 >= vectorCount * vision.merge * vision.merge }.min()
    }

    init(_ picture: RGBImage, _ vision: VisionRecipe, _ recipe: Recipe) throws {
        let (unit, area) = (vision.unit, Double(picture.height * picture.width))
        func inUnits(_ count: (Double) -> Double) -> Size {
            (unit * Int(count(Double(picture.height))), unit * Int(count(Double(picture.width))))
        }
        func scaled(toAtMost pixels: Int) -> Size {
            let (shrink, longest) = ((area / Double(max(pixels, 1))).squareRoot(), max(1, pixels / unit / unit))
            return inUnits { min(Double(longest), max(1, ($0 / shrink / Double(unit)).rounded(.down))) }
        }

        // As the model's own preprocessor would have it, and then as the package takes it.
        var size = inUnits { ($0 / Double(unit)).rounded(.toNearestOrEven) }
        if size.height * size.width > recipe.maxPixels {
            size = scaled(toAtMost: recipe.maxPixels)
        } else if size.height * size.width < max(1, recipe.minPixels) {
            let growth = (Double(max(1, recipe.minPixels)) / area).squareRoot()
            size = inUnits { ($0 * growth / Double(unit)).rounded(.up) }
        }
        let room = recipe.patches * vision.patch * vision.patch
        if size.height * size.width > room { size = scaled(toAtMost: room) }
        if let fixed = recipe.fixedSize, fixed.count == 2 { size = (fixed[0].wrappedValue, fixed[1].wrappedValue) }
        guard min(size.height, size.width) >= unit, size.height * size.width <= room, room * recipe.frames <= 1 << 28
        else { throw CoreMillError.damagedBundle("The vision recipe's sizes do not fit each other.") }
        (self.picture, self.size, self.vision, self.recipe) = (picture, size, vision, recipe)
    }

    func markup(with tokenizer: any TextTokenizer) -> [Int] { Array(repeating: vision.imageId, count: vectorCount) }

    func forEachCall(tables: [String: Table], _ run: ([String: [Float]], Int) throws -> Void) throws {
        let resized = try picture.resized(to: size, by: vision.pixels.resample)
        let pixels = vision.patchRows(of: resized, size, frames: recipe.frames)
        if recipe.fixedSize != nil { return try run(["pixels": pixels], vectorCount) }  // the package holds the rest
        guard let table = tables["patch_positions"] else {
            throw CoreMillError.damagedBundle("The manifest has no table patch_positions.")
        }
        let (patches, dims) = (vision.patches(of: size), recipe.headDim / 4)
        let frequencies = (0..<dims).map { pow(recipe.ropeTheta, -Double($0) / Double(dims)) }
        let angles = patches.flatMap { row, column in
            [row, column, row, column].flatMap { place in frequencies.map { Double(place) * $0 } }
        }
        let real = [
            "pixels": pixels, "positions": patches.flatMap { position(of: $0, in: table) },
            "cos": angles.map { Float(cos($0)) }, "sin": angles.map { Float(sin($0)) },
        ]
        let padded = min(window ?? .max, recipe.patches)
        var given = real.mapValues { $0.window(from: 0, count: $0.count / patches.count * padded) }
        given["mask"] = (0..<padded).map { $0 < patches.count ? 0 : Feeder.hidden }
        try run(given, vectorCount)
    }

    /// Interpolates a patch's position embedding bilinearly, with the table's corners on the picture's.
    private func position(of patch: (row: Int, column: Int), in table: Table) -> [Float] {
        let side = Int(Double(table.rows).squareRoot())
        func neighbours(_ index: Int, of pixels: Int) -> [(index: Int, weight: Float)] {
            let place = Double(index * (side - 1)) / Double(max(1, pixels / vision.patch - 1))
            let share = Float(place - place.rounded(.down))
            return [(Int(place), 1 - share), (min(Int(place) + 1, side - 1), share)]
        }

        var sum = [Float](repeating: 0, count: table.width)
        var entry = sum
        for row in neighbours(patch.row, of: size.height) {
            for column in neighbours(patch.column, of: size.width) {
                entry.withUnsafeMutableBufferPointer { table.read(row: row.index * side + column.index, into: $0) }
                for i in sum.indices { sum[i] += row.weight * column.weight * entry[i] }
            }
        }
        return sum
    }
}
