/// The hooks by which shared code reaches a pipeline. Tasks are extensions of ``ModelBundle`` in each one's folder.
enum Pipelines {
    /// Returns what the tokenizer must know of a bundle's prompts.
    static func promptMarkup(of manifest: Manifest) -> PromptMarkup {
        let vision = try? manifest.recipe(VisionRecipe.self, to: "read pictures")
        return PromptMarkup(
            replyMarks: ReplyFormat(manifest.text).marks, image: vision.map { ($0.imageId, $0.framedPlaceholder) })
    }

    /// Returns what a bundle can be asked for.
    static func capabilities(of manifest: Manifest) -> Set<BundleInfo.Capability> {
        switch manifest.pipeline {
        case "text", VisionRecipe.pipeline:
            guard !manifest.plans(of: "decode").isEmpty else { return [] }
            let (format, chats) = (ReplyFormat(manifest.text), manifest.text.chatTemplate != nil)
            let hasLogits = (try? manifest.requireLogits(for: "A schema")) != nil
            let found: [BundleInfo.Capability: Bool] = [
                .generate: true, .chat: chats, .schemas: hasLogits, .tools: chats && format.calls != nil,
                .thinking: format.thinking != nil, .pictures: manifest.pipeline == VisionRecipe.pipeline,
            ]
            return Set(found.filter(\.value).keys)
        case EmbedRecipe.pipeline:
            if (try? manifest.recipe(EmbedRecipe.self, to: "embed texts")) != nil { return [.embed] }
            guard let scored = try? manifest.recipe(ScoreRecipe.self, to: "score texts") else { return [] }
            return Set((scored.pair == nil ? [] : [.rerank]) + (scored.labels.isEmpty ? [] : [.classify]))
        case WhisperRecipe.pipeline, Qwen3ASRRecipe.pipeline:
            let decodes = !manifest.plans(of: "decode").isEmpty || manifest.routes?.isEmpty == false
            return decodes ? [.transcribe] : []  // an aligner does not
        case PlapreRecipe.pipeline:
            return (try? manifest.recipe(PlapreRecipe.self, to: "speak"))?.codec == nil ? [] : [.speak]
        case D1ARecipe.pipeline: return [.decide]
        default: return []
        }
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
