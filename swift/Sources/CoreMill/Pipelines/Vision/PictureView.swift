typealias Size = (height: Int, width: Int)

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

    func view(of picture: Picture) throws -> any PictureView {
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
    func patchRows(of picture: Picture, _ size: Size, at corner: Size = (0, 0), frames: Int = 1) -> [Float] {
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

/// A picture as a vision tower is shown it. Making one touches no pixel.
protocol PictureView: Sendable {
    var picture: Picture { get }
    var vectorCount: Int { get }
    /// The rows and columns of its vectors, if those are their positions. If not, they are positioned as text is.
    var grid: Size? { get }

    /// What takes the place of the one placeholder that a template writes.
    func markup(with tokenizer: any TextTokenizer) throws -> [Int]

    /// `run` gets the inputs of each call, and how many of its vectors are real.
    func forEachCall(tables: [String: Table], _ run: ([String: [Float]], Int) throws -> Void) throws
}

extension EncodedPrompt {
    /// With as many placeholders for each picture as it has vectors.
    func showing(_ shown: [Picture], to manifest: Manifest, _ tokenizer: any TextTokenizer) throws -> EncodedPrompt {
        let recipe = try manifest.recipe(\.vision, to: "read pictures")
        let texts = ids.split(separator: recipe.imageId, omittingEmptySubsequences: false)
        guard texts.count == shown.count + 1 else {
            throw CoreMillError.chatTemplate(
                "The chat template shows \(texts.count - 1) of the \(shown.count) pictures. Put them in user messages.")
        }
        var result = EncodedPrompt(ids: Array(texts[0]), reply: reply)
        for (picture, text) in zip(shown, texts.dropFirst()) {
            let (view, start) = (try recipe.view(of: picture), result.ids.count)
            result.ids += try view.markup(with: tokenizer) + text
            let slots = result.ids.indices.dropFirst(start).filter { result.ids[$0] == recipe.imageId }
            guard slots.count == view.vectorCount else {
                throw CoreMillError.damagedBundle("A picture's markup does not give one placeholder for each vector.")
            }
            result.pictures.append((view, slots))
        }
        return result
    }

    /// Encodes the pictures that `session` has not seen.
    func conditioning(for session: Session, on runner: isolated Runner) throws -> Conditioning {
        var (result, seen) = (conditioning, [(picture: Picture, vectors: [Float])]())
        for (view, slots) in pictures {
            var vectors = (session.pictures + seen).first { $0.picture == view.picture }?.vectors ?? []
            if vectors.isEmpty {
                try view.forEachCall(tables: runner.tables) { given, count in
                    vectors += try runner.run("vision", given: given, listener: session.listener)
                        .floats("vectors", rows: count)
                }
            }
            seen.append((view.picture, vectors))
            try result.place(vectors, at: slots, from: "vision package")
            guard let grid = view.grid, let first = slots.first else { continue }
            // The text after a picture goes on from its longer side, not from its number of tokens.
            result.positions += (result.positions.count..<first).map(result.position(at:))
            let corner = result.position(at: first)
            result.positions += slots.indices.map { corner &+ [0, $0 / grid.width, $0 % grid.width] }
        }
        session.pictures = seen
        return result
    }
}
