import Foundation

/// Turns codec indices into samples. Each windowed stage gives what one pass over the whole utterance would.
struct SoundMaker {
    private let codec: CodecRecipe
    private let pitch: PitchRecipe
    private let vocoder: VocoderRecipe
    private let sampleRate: Int

    init(_ recipe: PlapreRecipe, of manifest: Manifest) throws {
        guard let codec = recipe.codec, let pitch = recipe.pitch, let vocoder = recipe.vocoder else {
            throw manifest.cannot("make sound, as it was converted without --sound")
        }
        self.codec = codec
        self.pitch = pitch
        self.vocoder = vocoder
        sampleRate = recipe.prompt.sampleRate
        guard codec.window(for: .max) > 2 * codec.reach, pitch.window(for: .max) > 2 * pitch.reach,
            max(vocoder.context, vocoder.reflection) <= 1 << 14
        else { throw CoreMillError.damagedBundle("A sound recipe's margins do not fit its windows.") }
    }

    func samples(of codes: [Int], _ voice: [Float], seed: UInt64?, on runner: isolated Runner) throws -> [Float] {
        let frames = codes.count * codec.framesPerCode
        let mel = try run(
            "codec", codec, ("digits", codes.flatMap(digits), codes.count), "mel", ["speaker": voice], on: runner)
        let source = source(for: try run("pitch", pitch, ("mel", mel, frames), "hertz", on: runner), seed: seed)

        let (hop, bands, margin) = (vocoder.hop, mel.count / frames, vocoder.reflection)
        let reflected = (-margin..<source.count + margin).map { source[mirrored($0, within: source.count)] }
        var sound: [Float] = []
        for start in stride(from: 0, to: frames, by: vocoder.window(for: .max)) {
            let size = vocoder.window(for: frames - start)
            let (first, count) = (start - vocoder.context, size + 2 * vocoder.context)
            let given = [
                "mel": mel.window(from: first * bands, count: count * bands),
                "valid": repeatElement(1, count: frames).window(from: first, count: count),
                "source": reflected.window(from: first * hop + margin, count: count * hop),
            ]
            sound += try runner.run("vocoder_\(size)", given: given).floats(
                "sound", count: min(size, frames - start) * hop)
        }
        guard sound.areAllBelow(.infinity, inMagnitude: true) else { throw CoreMillError.overflow(in: "vocoder") }
        return sound
    }

    /// Splits an FSQ index into its digits, lowest first. The host does it, as fp16 holds no index past 2048 exactly.
    private func digits(of code: Int) -> [Float] {
        var rest = code
        return codec.levels.map(\.wrappedValue).map { level in
            defer { rest /= level }
            return Float(Double(rest % level) / Double(level / 2) - 1)
        }
    }

    /// Runs a component over `input`'s rows in overlapping windows, and keeps the rows of each that are exact.
    private func run(
        _ name: String, _ recipe: some OverlappingRecipe, _ input: (key: String, values: [Float], rows: Int),
        _ result: String, _ fixed: [String: [Float]] = [:], on runner: isolated Runner
    ) throws -> [Float] {
        var (whole, done, width) = ([Float](), 0, input.values.count / input.rows)
        while done < input.rows {
            let start = max(done - recipe.reach, 0)
            let size = recipe.window(for: input.rows - start)
            let end = start + size >= input.rows ? input.rows : start + size - recipe.reach
            var given = fixed
            given[input.key] = input.values.window(from: start * width, count: size * width)
            given["valid"] = repeatElement(1, count: input.rows).window(from: start, count: size)
            let made = try runner.run("\(name)_\(size)", given: given).floats(result)
            whole += made[made.count / size * (done - start)..<made.count / size * (end - start)]
            done = end
        }
        guard !whole.isEmpty, whole.areAllBelow(.infinity, inMagnitude: true) else {
            throw CoreMillError.overflow(in: name)
        }
        return whole
    }

    /// Makes the vocoder's excitation from the pitch. The phase runs through the whole utterance, in double precision.
    private func source(for hertz: [Float], seed: UInt64?) -> [Float] {
        let hop = Double(vocoder.hop)
        let cycles = hertz.reduce(into: [Double]()) { $0.append(($0.last ?? 0) + Double($1)) }.map {
            $0 * hop / Double(sampleRate)
        }
        // The harmonics' own noises add up to one.
        let loudness = pitch.harmonics.reduce(0) { $0 + $1 * $1 }.squareRoot()
        var random = SeededGenerator(seed: seed)
        return (0..<hertz.count * vocoder.hop).map { index in
            let noise = random.normal() * loudness
            guard Double(hertz[index / vocoder.hop]) > pitch.voicedAbove else {
                return Float(tanh(pitch.unvoicedNoise * noise + pitch.bias))
            }
            let place = max(0, (Double(index) + 0.5) / hop - 0.5)
            let (before, after) = (cycles[Int(place)], cycles[min(Int(place) + 1, cycles.count - 1)])
            let phase = 2 * .pi * (before + (after - before) * (place - place.rounded(.down)))
            let tone = pitch.harmonics.enumerated().reduce(0) { $0 + $1.element * sin(Double($1.offset + 1) * phase) }
            return Float(tanh(pitch.amplitude * tone + pitch.voicedNoise * noise + pitch.bias))
        }
    }
}
