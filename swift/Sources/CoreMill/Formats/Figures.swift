/// The bytes that a bundle needs at one length of its context, by arithmetic. Core ML's own memory comes on top.
public struct MemoryNeed: Codable, Sendable, Equatable {
    /// The length, in tokens.
    public let context: Int
    /// The KV cache and recurrent states of one sequence.
    public let cache: Int
    /// The cache, and each weight once.
    public let least: Int
    /// The cache, and a copy of the weights for each loaded function.
    public let most: Int

    /// Creates the figures, as for a preview or a test.
    public init(context: Int, cache: Int, least: Int, most: Int) {
        (self.context, self.cache, self.least, self.most) = (context, cache, least, most)
    }
}

/// How far compression moved a model from its source, as `coremill convert` measured it on a short sample.
public struct CompressionLoss: Codable, Sendable, Equatable {
    /// The length of the sample.
    public let tokens: Int
    /// The KL divergence in nats a token, for a model that predicts tokens.
    public let kl: Double?
    /// The share of positions at which both have the same best token.
    public let top1: Double?
    /// The mean cosine of the final hidden states, for any other model.
    public let cosine: Double?

    /// Creates the figures, as for a preview or a test.
    public init(tokens: Int, kl: Double? = nil, top1: Double? = nil, cosine: Double? = nil) {
        (self.tokens, self.kl, self.top1, self.cosine) = (tokens, kl, top1, cosine)
    }
}

extension ModelBundle {
    /// What the bundle needs at each length of its context, shortest first. Empty if its manifest does not say.
    public var memoryNeeds: [MemoryNeed] { manifest.memory ?? [] }

    /// What compression lost. It is nil if nothing is compressed, or if that was not measured.
    public var compressionLoss: CompressionLoss? { manifest.loss }
}
