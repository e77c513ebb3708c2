import Foundation

/// How the voice detector's probabilities become stretches of speech. Lengths are in samples.
///
/// The defaults are for bundles from before there was a detector.
struct SpeechRules: Decodable, Sendable {
    /// The probability at which speech starts, and that below which it pauses.
    var onset = 0.5, offset = 0.35
    /// The pause that ends a stretch, in a file and live.
    var pause = 5120, livePause = 9216
    /// Shorter speech is dropped.
    var shortest = 2560
    /// The sound that a stretch keeps before its speech, and after it.
    var lead = 14400, trail = 3200
    /// Speech that starts within this much of a recording keeps all before it.
    var opening = 32000

    func checked() throws -> SpeechRules {
        guard [pause - 1, livePause - 1, shortest, lead, trail, opening].allSatisfy((0...1 << 31).contains) else {
            throw CoreMillError.damagedBundle("The recipe's rules for speech have a length that no recording has.")
        }
        return self
    }
}

/// Gives the probability that someone speaks, for each frame of one recording, a block at a time.
struct VoiceDetector: Sendable {
    static let (frame, block) = (512, 4096)
    private static let plan = "detector"
    /// A frame is given with this much of the one before.
    private static let context = 64

    /// Nil takes all sound for speech.
    private let bundle: ModelBundle?
    private var before = [Float](repeating: 0, count: context)
    private var state = [Float](repeating: 0, count: 256)

    /// Uses the bundle's package, or else the library's copy.
    init(of bundle: ModelBundle, isOn: Bool) async throws {
        guard isOn, bundle.manifest.plans[Self.plan] == nil else {
            self.bundle = isOn ? bundle : nil
            return
        }
        guard let folder = Bundle.module.url(forResource: "ShippedDetector", withExtension: nil) else {
            throw CoreMillError.damagedBundle("This bundle has no voice detector, and the app lacks CoreMill's own.")
        }
        self.bundle = try await .load(contentsOf: folder, configuration: bundle.configuration)
    }

    /// Takes the next block, or what is left of the recording.
    mutating func probabilities(in block: ArraySlice<Float>) async throws -> [Float] {
        let count = Self.block / Self.frame
        guard let bundle else { return [Float](repeating: 1, count: count) }
        let samples = before + block + repeatElement(0, count: Self.block - block.count)
        let frames = (0..<count).flatMap { samples[($0 * Self.frame)...].prefix(Self.context + Self.frame) }
        let (speech, next) = try await bundle.runner.perform { [state] runner in
            let results = try runner.run(Self.plan, given: ["samples": frames, "recurrent": state])
            return try (results.floats("speech", count: count), results.floats("recurrent"))
        }
        guard speech.allSatisfy(\.isFinite) else { throw CoreMillError.overflow(in: "voice detector") }
        (before, state) = (samples.suffix(Self.context), next)
        return speech
    }
}
