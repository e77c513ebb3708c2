import Foundation

/// What a bundle does and what it takes, from its manifest alone.
public struct BundleInfo: Sendable, Equatable, Codable {
    /// Something that a bundle can be asked for.
    public enum Capability: String, Sendable, Codable, CaseIterable {
        /// ``ModelBundle/generate(_:options:)``, with a raw prompt at least.
        case generate
        /// Messages, and ``ModelBundle/makeChat(system:history:options:)``.
        case chat
        /// Replies that are held to a schema, or to a tool's call.
        case schemas
        /// Calling tools without being made to.
        case tools
        /// Thinking before it answers.
        case thinking
        /// Pictures in a chat, and OCR.
        case pictures
        /// Text embeddings.
        case embed
        /// Scoring documents against a query.
        case rerank
        /// Labelling a text.
        case classify
        /// Speech recognition.
        case transcribe
        /// Speech synthesis.
        case speak
        /// Closed questions.
        case decide
    }

    /// The model that it was converted from.
    public var model: String?
    /// Its tasks and features. One that this CoreMill does not know is left out.
    public var capabilities: Set<Capability>
    /// The most tokens that it reads at once.
    public var contextLength: Int
    /// The bytes of its files. Nil if the manifest lists none. Compiling on the device stores its weights again.
    public var downloadSize: Int?
    /// What it needs at each length of its context, shortest first. Empty if the manifest does not say.
    public var memoryNeeds: [MemoryNeed]
    /// What compression lost. It is nil if nothing is compressed, or if that was not measured.
    public var compressionLoss: CompressionLoss?

    /// Creates a description, as for a preview or a test.
    public init(
        model: String? = nil, capabilities: Set<Capability> = [], contextLength: Int, downloadSize: Int? = nil,
        memoryNeeds: [MemoryNeed] = [], compressionLoss: CompressionLoss? = nil
    ) {
        (self.model, self.capabilities, self.contextLength) = (model, capabilities, contextLength)
        (self.downloadSize, self.memoryNeeds, self.compressionLoss) = (downloadSize, memoryNeeds, compressionLoss)
    }

    /// Reads the manifest in a bundle's folder. No other file need be there.
    /// - Throws: ``CoreMillError``.
    public init(contentsOf folder: URL) throws { self.init(try BundleFolder(folder).manifest) }

    init(_ manifest: Manifest) {
        let sizes = (manifest.files ?? [:]).values.map(\.size)
        self.init(
            model: manifest.source?.model, capabilities: Pipelines.capabilities(of: manifest),
            contextLength: manifest.plans(of: "decode").last?.context ?? manifest.context,
            downloadSize: sizes.isEmpty ? nil : sizes.reduce(0, +), memoryNeeds: manifest.memory ?? [],
            compressionLoss: manifest.loss)
    }
}

extension ModelBundle {
    /// What the bundle does and what it takes.
    public var info: BundleInfo { BundleInfo(manifest) }
}
