/// The hooks by which shared code reaches a pipeline. Tasks are extensions of ``ModelBundle`` in each one's folder.
enum Pipelines {
    /// Returns what the tokenizer must know of a bundle's prompts.
    static func promptMarkup(of manifest: Manifest) -> PromptMarkup {
        let vision = try? manifest.recipe(VisionRecipe.self, to: "read pictures")
        return PromptMarkup(
            replyMarks: ReplyFormat(manifest.text).marks, image: vision.map { ($0.imageId, $0.framedPlaceholder) })
    }

    /// Makes the bundle's speech recogniser.
    static func transcriber(for bundle: ModelBundle, _ options: Transcript.Options) throws -> any Transcriber {
        bundle.manifest.pipeline == WhisperRecipe.pipeline
            ? try WhisperTranscriber(bundle, options) : try Qwen3ASRTranscriber(bundle, options)
    }

    /// Runs the router of a bundle that has routes, and returns its choice for a recording.
    static func route(for samples: [Float], in bundle: ModelBundle) async throws -> Transcript.Route {
        try await bundle.runRouter(on: samples)
    }
}
