import Foundation

/// Who speaks. Use only voices that you have the right to.
public enum Voice: Sendable, Codable {
    /// One of ``ModelBundle/voiceNames()``.
    case named(String)
    /// A speaker vector, as ``ModelBundle/encodeVoice(_:sampleRate:)`` gives it.
    case vector([Float])
}

extension ModelBundle {
    private func presets() throws -> [(key: String, value: JSONValue)] {
        let file = folder.url.appendingPathComponent("speakers.json")
        guard file.exists else { return [] }
        guard let voices = JSONValue(parsing: String(decoding: try Data(mapping: file), as: UTF8.self))?.members else {
            throw CoreMillError.damagedBundle("\(file.path) is not a JSON object of voices.")
        }
        return voices
    }

    /// Lists the bundle's own voices. The first is the default.
    public func voiceNames() throws -> [String] { try presets().map(\.key) }

    func vector(of voice: Voice?, _ recipe: PlapreRecipe) throws -> [Float] {
        func flat(_ json: JSONValue) -> [Float] {
            if case .array(let items) = json { items.flatMap(flat) } else { [Float(json.numberValue ?? .nan)] }
        }
        func preset(_ name: String?) throws -> [Float] {
            let voices = try presets()
            if let found = voices.first(where: { $0.key == name ?? $0.key }) { return flat(found.value) }
            throw CoreMillError.invalidInput(
                "This bundle has no voice\(name.map { " \($0)" } ?? ""). Give a vector, or one of \(voices.map(\.key))."
            )
        }

        let vector =
            switch voice {
            case .vector(let given): given
            case .named(let name): try preset(name)
            case nil: try preset(nil)
            }
        guard vector.count == recipe.width, vector.areAllBelow(65505, inMagnitude: true) else {
            throw CoreMillError.invalidInput("A voice must be \(recipe.width) numbers within fp16's range.")
        }
        return vector
    }

    /// Computes the speaker vector of a recording, for a bundle that has the speaker encoder.
    /// - Parameters:
    ///   - samples: Several seconds of one channel. Past the longest that the encoder takes, the rest is not used.
    ///   - sampleRate: Their rate, which must be ``speechSampleRate()``.
    /// - Returns: What ``Voice/vector(_:)`` takes.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func encodeVoice(_ samples: [Float], sampleRate: Int) async throws -> [Float] {
        let speaker = try manifest.recipe(PlapreRecipe.self, to: "speak")
        guard let recipe = speaker.voice else {
            throw manifest.cannot("take a voice from a recording, as it has no speaker encoder")
        }
        let samples = try samples.scaledAsSound()
        guard sampleRate == speaker.prompt.sampleRate else {
            throw CoreMillError.invalidInput(
                "The recording is at \(sampleRate) Hz. Give it at \(speaker.prompt.sampleRate).")
        }
        let kept = samples.prefix(recipe.window(for: .max) * recipe.hop * sampleRate / recipe.innerRate)
        guard kept.contains(where: { $0 != 0 }) else { throw CoreMillError.invalidInput("The recording is silent.") }

        // In this order, as the model's own code has it: the rounding adds a zero at one length in 25.
        let (count, rate, inner) = (Double(kept.count), Double(sampleRate), Double(recipe.innerRate))
        let frames = Int((count / rate * inner / Double(recipe.hop)).rounded(.up))
        let margin = Int(((Double((frames - 1) * recipe.hop + recipe.span) / inner * rate - count) / 2).rounded(.up))
        let (size, hop) = (recipe.window(for: frames), recipe.hop * sampleRate / recipe.innerRate)
        let given: [String: [Float]] = [
            "samples": (0...size).flatMap { kept.window(from: $0 * hop - margin - recipe.lead, count: recipe.row) },
            "valid": (0..<size).map { $0 < frames ? 1 : 0 },
        ]
        let vector = try await runner.perform { try $0.run("voice_\(size)", given: given).floats("vector") }
        guard vector.areAllBelow(.infinity, inMagnitude: true) else {
            throw CoreMillError.overflow(in: "speaker encoder")
        }
        return vector
    }
}
