/// A picture as a vision tower is shown it. Making one touches no pixel.
protocol PictureView: Sendable {
    var picture: RGBImage { get }
    var vectorCount: Int { get }
    /// The rows and columns of its vectors, for multimodal RoPE. Nil if they are positioned as text is.
    var grid: Size? { get }
    /// The tower's plan for it.
    var plan: String { get }

    /// Returns the ids that replace the one placeholder that a chat template writes.
    func markup(with tokenizer: any TextTokenizer) throws -> [Int]

    /// Calls `run` with the inputs of each call to the vision tower, and how many of its vectors are not padding.
    func forEachCall(tables: [String: Table], _ run: ([String: [Float]], Int) throws -> Void) throws
}

extension EncodedPrompt {
    /// Expands each picture's placeholder to one for each of its vectors.
    func showing(_ shown: [RGBImage], to manifest: Manifest, _ tokenizer: any TextTokenizer) throws -> EncodedPrompt {
        let recipe = try manifest.recipe(VisionRecipe.self, to: "read pictures")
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
        var (result, seen) = (conditioning, [(picture: RGBImage, vectors: [Float])]())
        for (view, slots) in pictures {
            var vectors = (session.pictures + seen).first { $0.picture == view.picture }?.vectors ?? []
            if vectors.isEmpty {
                try view.forEachCall(tables: runner.tables) { given, count in
                    vectors += try runner.run(view.plan, given: given, listener: session.listener)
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
