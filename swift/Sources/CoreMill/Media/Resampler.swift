import Foundation

/// Brings a stream of samples to ``Transcript/sampleRate``, with a Kaiser-windowed sinc filter.
///
/// Its pass band ends at 91% of the lower rate's half, as that of Python's resampler does.
struct Resampler {
    static let rates = 4000...768_000
    private static let mostPhases = 512

    let rate: Int
    /// The filter, for each place that an output can have between two inputs.
    private let phases: [[Float]]
    private let half: Int
    /// The inputs from `first` on. Silence comes before the stream.
    private var waiting: [Float]
    private var first: Int
    private var made = 0

    static func check(_ rate: Int) throws {
        guard rates.contains(rate) else {
            throw CoreMillError.invalidInput("The sample rate is \(rate) Hz, and must be from 4000 to 768000.")
        }
    }

    init(from rate: Int) throws {
        try Self.check(rate)
        let target = Transcript.sampleRate
        let band = Double(min(rate, target)) / Double(rate)
        let (half, cutoff) = rate == target ? (0, 1) : (Int((80 / band).rounded(.up)), 0.955 * band)
        let count = (1..<Self.mostPhases).first { $0 * rate % target == 0 } ?? Self.mostPhases
        func bessel(_ x: Double) -> Double {
            var (term, sum) = (1.0, 1.0)
            for k in 1..<30 {
                term *= x * x / Double(4 * k * k)
                sum += term
            }
            return sum
        }

        let (shape, peak) = (11.0, bessel(11))
        phases = (0..<(rate == target ? 0 : count)).map { phase in
            (1 - half...half).map { tap in
                let distance = Double(tap) - Double(phase) / Double(count)
                let (angle, across) = (Double.pi * cutoff * distance, distance / Double(half))
                let window = bessel(shape * max(0, 1 - across * across).squareRoot()) / peak
                return Float(cutoff * (angle == 0 ? 1 : sin(angle) / angle) * window)
            }
        }
        (self.rate, self.half, first, waiting) = (rate, half, -half, [Float](repeating: 0, count: half))
    }

    /// Takes the next samples, and returns the outputs that they complete. `isLast` ends the stream.
    mutating func resample(_ samples: [Float], isLast: Bool = false) -> [Float] {
        guard !phases.isEmpty else { return samples }
        let target = Transcript.sampleRate
        waiting += samples
        let taken = first + waiting.count
        let end = ((isLast ? taken : max(0, taken - half)) * target + (isLast ? rate / 2 : 0)) / rate
        if isLast { waiting += repeatElement(0, count: half + 1) }
        let outputs = waiting.withUnsafeBufferPointer { inputs in
            (made..<max(made, end)).map { index in
                let (whole, rest) = (index * rate).quotientAndRemainder(dividingBy: target)
                return phases[rest * phases.count / target].withUnsafeBufferPointer { taps in
                    let (start, filter) = (inputs.baseAddress! + (whole + 1 - half - first), taps.baseAddress!)
                    var (sum, tap) = (Float(0), 0)
                    while tap < 2 * half {
                        sum += start[tap] * filter[tap]
                        tap += 1
                    }
                    return sum
                }
            }
        }
        made += outputs.count
        let spent = min(made * rate / target - half - first, waiting.count)
        waiting.removeFirst(spent)
        first += spent
        return outputs
    }
}
