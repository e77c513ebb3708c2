import Foundation

/// Makes log-mel spectrograms: Slaney mel bands of a centred STFT's power, with a periodic Hann window.
struct LogMel: Decodable, Sendable {
    @Count var window: Int
    @Count var hop: Int
    @Count var minSamples: Int
    let floor, offset, scale: Double
    let decades: Double?
    let lastFrame: Bool?

    func frameCount(ofSamples count: Int) -> Int { max(count, minSamples) / hop + (lastFrame == true ? 1 : 0) }

    /// Returns the spectrogram, as [bands][frames].
    func features(of samples: ArraySlice<Float>, bands: Int) -> [[Float]] {
        let (count, filters) = (max(samples.count, minSamples), filters(bands: bands))
        let hann = (0..<window).map { 0.5 - 0.5 * cos(2 * .pi * Double($0) / Double(window)) }
        var (fourier, levels) = (Fourier(size: window), [[Float]](repeating: [], count: bands))
        for frame in 0..<frameCount(ofSamples: count) {
            let power = fourier.power { index in
                let place = mirrored(frame * hop + index - window / 2, within: count)
                return place < samples.count ? hann[index] * Double(samples[samples.startIndex + place]) : 0
            }
            for (band, (first, weights)) in filters.enumerated() {
                var sum = 0.0
                for (bin, weight) in zip(first..., weights) { sum += weight * power[bin] }
                levels[band].append(Float(log10(max(sum, floor))))
            }
        }
        let least = (levels.joined().max() ?? 0) - Float(decades ?? .infinity)
        return levels.map { $0.map { (max($0, least) + Float(offset)) / Float(scale) } }
    }

    /// Triangles of equal area, on a scale that is linear up to 1000 Hz, or 15 mels, and logarithmic above.
    private func filters(bands: Int) -> [(first: Int, weights: [Double])] {
        let (melsPerLog, rate) = (27 / log(6.4), Double(Transcript.sampleRate))
        let edges = (0..<bands + 2).map { index in
            let mel = Double(index) / Double(bands + 1) * (15 + melsPerLog * log(rate / 2000))
            return 1000 * (mel < 15 ? mel / 15 : exp((mel - 15) / melsPerLog))
        }
        return (0..<bands).map { band in
            let (low, peak, high) = (edges[band], edges[band + 1], edges[band + 2])
            let weights = (0...window / 2).map { bin in
                let hertz = Double(bin) * rate / Double(window)
                return min((hertz - low) / (peak - low), (high - hertz) / (high - peak)) * 2 / (high - low)
            }
            let first = weights.firstIndex { $0 > 0 } ?? 0
            return (first, Array(weights[first...].prefix { $0 > 0 }))
        }
    }
}

/// Reflects an index that lies past either end. The end itself is not repeated.
func mirrored(_ index: Int, within count: Int) -> Int {
    let period = max(1, 2 * count - 2)
    return min(abs(index) % period, period - abs(index) % period)
}

/// A fast Fourier transform of any length, which it splits by its prime factors. Accelerate's takes no 400.
private struct Fourier {
    private typealias Complex = (re: Double, im: Double)

    private let roots: [Complex]
    private var input: [Double]
    private var output, column: [Complex]

    init(size: Int) {
        roots = (0..<size).map { (index: Int) -> Complex in
            let angle: Double = -2 * Double.pi * Double(index) / Double(size)
            return (cos(angle), sin(angle))
        }
        (input, output, column) = (Array(repeating: 0, count: size), roots, roots)
    }

    /// Returns one frame's power spectrum, up to half the sample rate.
    mutating func power(of sample: (Int) -> Double) -> [Double] {
        for index in input.indices { input[index] = sample(index) }
        if input.allSatisfy({ $0 == 0 }) { return input }  // most of a short clip's window
        transform(from: 0, step: 1, to: 0)
        return output[...(roots.count / 2)].map { $0.re * $0.re + $0.im * $0.im }
    }

    /// Transforms every `step`th input from `first` on, into the outputs from `start` on.
    private mutating func transform(from first: Int, step: Int, to start: Int) {
        let size = roots.count / step
        guard size > 1 else {
            output[start] = (input[first], 0)
            return
        }
        let parts = (2...size).first(where: size.isMultiple) ?? size
        let length = size / parts
        for part in 0..<parts { transform(from: first + part * step, step: step * parts, to: start + part * length) }
        for bin in 0..<length {
            for part in 0..<parts { column[part] = output[start + part * length + bin] }
            for frequency in stride(from: bin, to: size, by: length) {
                var sum = column[0]
                for part in 1..<parts {
                    let (value, root) = (column[part], roots[part * frequency % size * step])
                    sum.re += value.re * root.re - value.im * root.im
                    sum.im += value.re * root.im + value.im * root.re
                }
                output[start + frequency] = sum
            }
        }
    }
}
