import Foundation

/// Limits one reply to the tokens that keep it within a grammar. It follows the reply, and never goes back.
protocol Constraint: AnyObject {
    /// Sets the score of each token that may not come next to -∞.
    func mask(_ scores: inout [Float]) throws

    /// Takes the token that came next.
    func accept(_ id: Int) throws

    /// Returns the bytes that must come next, whatever tokens spell them. They may start or end within a character.
    func forcedBytes() -> [UInt8]
}

/// Chooses the tokens of one reply, as Python's coremill does. Nothing here sorts the vocabulary.
struct Sampler {
    private let options: GenerationOptions
    private let tokenless: [Int]
    let constraint: (any Constraint)?
    private var seen: Set<Int>
    private var chosen: [Int] = []
    private var counts: [Int: Int] = [:]
    var random: SeededGenerator
    private var distribution = Distribution()

    /// `options` are checked. `tokenless` are the rows of the head that may never be chosen.
    init(_ options: GenerationOptions, prompt: [Int], tokenless: [Int], constraint: (any Constraint)? = nil) {
        (self.options, self.tokenless, self.constraint) = (options, tokenless, constraint)
        seen = options.repetitionPenalty == 1 ? [] : Set(prompt)
        random = SeededGenerator(seed: options.seed)
    }

    /// Chooses the next token. It leaves the biases, penalties, processors and constraint applied to `scores`.
    mutating func choose(from scores: inout [Float]) throws -> Int {
        guard scores.areAllBelow(.infinity, inMagnitude: true) else { throw CoreMillError.notFinite }
        try adjust(&scores)
        let best = scores.largest
        guard best > -.infinity else { throw CoreMillError.invalidInput("The biases and processors leave no token.") }
        let id = options.temperature == 0 ? scores.firstIndex(of: best) ?? 0 : draw(from: scores, best: best)
        try constraint?.accept(id)
        chosen.append(id)
        counts[id, default: 0] += 1
        if options.repetitionPenalty != 1 { seen.insert(id) }
        return id
    }

    private func adjust(_ scores: inout [Float]) throws {
        for (id, bias) in options.logitBias { scores[id] += Float(min(max(bias, -1e9), 1e9)) }
        let penalty = Float(options.repetitionPenalty)
        for id in seen { scores[id] *= scores[id] < 0 ? penalty : 1 / penalty }
        if options.presencePenalty != 0 || options.frequencyPenalty != 0 {
            for (id, count) in counts {
                scores[id] -= Float(Double(count) * options.frequencyPenalty + options.presencePenalty)
            }
        }
        for processor in options.logitProcessors {
            let count = scores.count
            try processor(&scores, chosen)
            guard scores.count == count, scores.areAllBelow(.infinity, inMagnitude: false) else {
                scores = [Float](repeating: 0, count: count)
                throw CoreMillError.invalidInput("A logit processor must keep \(count) scores, with no NaN or +∞.")
            }
        }
        for id in tokenless { scores[id] = -.infinity }
        try constraint?.mask(&scores)
    }

    private mutating func draw(from scores: [Float], best: Float) -> Int {
        guard let count = options.topK, count < scores.count else {
            distribution.weigh(scores, best: best, temperature: options.temperature)
            var total = distribution.total
            if options.topP < 1 { total = distribution.token(reaching: options.topP * total, in: scores).sum }
            if options.minP > 0 { total = min(total, distribution.sum(ofWeightsFrom: Float(options.minP))) }
            return distribution.token(reaching: random.uniform() * total, in: scores).id
        }
        let ids = scores.indicesOfLargest(count)
        let weights = ids.map { exp((Double(scores[$0]) - Double(best)) / options.temperature) }
        let sums = weights.reduce(into: [Double]()) { $0.append(($0.last ?? 0) + $1) }
        func index(reaching sum: Double) -> Int { sums.firstIndex { $0 >= sum } ?? sums.count - 1 }
        let last = min(index(reaching: options.topP * sums[sums.count - 1]), weights.count { $0 >= options.minP } - 1)
        return ids[index(reaching: random.uniform() * sums[last])]
    }
}

/// Tokens' weights, summed in narrow bands of score. A running sum, best first, then needs only one band sorted.
private struct Distribution {
    private static let (bands, bandsPerUnit) = (2048, Float(64))

    private var weights: [Float] = []
    private var band: [Int16] = []
    private var sums = [Double](repeating: 0, count: bands)

    var total: Double { sums.reduce(0, +) }

    /// Computes each token's unnormalised probability, where the best token's is 1.
    mutating func weigh(_ scores: [Float], best: Float, temperature: Double) {
        if weights.isEmpty { (weights, band) = (scores, [Int16](repeating: 0, count: scores.count)) }
        let (factor, lowest) = (
            Float(min(max(1 / temperature, 1e-30), 1e30)), Float(Self.bands - 1) / Self.bandsPerUnit
        )
        scores.withUnsafeBufferPointer { scores in
            weights.withUnsafeMutableBufferPointer { weights in
                band.withUnsafeMutableBufferPointer { band in
                    for id in 0..<scores.count {
                        let gap = (best - scores[id]) * factor
                        let near = gap < lowest ? gap : lowest  // past that, a weight is under 1e-13
                        weights[id] = gap < lowest ? exponential(ofMinus: near) : 0
                        band[id] = Int16(truncatingIfNeeded: (near * Self.bandsPerUnit + 0x1.8p23).bitPattern)
                    }
                    sums.withUnsafeMutableBufferPointer { sums in
                        sums.update(repeating: 0)
                        for id in 0..<scores.count { sums[Int(band[id])] += Double(weights[id]) }
                    }
                }
            }
        }
    }

    /// The first token, best first, at which the running sum of weights reaches `target`; and that sum.
    func token(reaching target: Double, in scores: [Float]) -> (id: Int, sum: Double) {
        var (index, sum) = (0, 0.0)
        let last = sums.lastIndex { $0 > 0 } ?? 0
        while index < last && sum + sums[index] < target {
            sum += sums[index]
            index += 1
        }
        let wanted = Int16(index)
        var members: [Int] = []
        band.withUnsafeBufferPointer { band in
            for start in stride(from: 0, to: band.count, by: 64) {
                let run = start..<min(start + 64, band.count)
                var hits: Int16 = 0
                for id in run { hits |= band[id] == wanted ? 1 : 0 }
                if hits != 0 { members += run.lazy.filter { band[$0] == wanted && weights[$0] > 0 } }
            }
        }
        members.sort { (scores[$0], $1) > (scores[$1], $0) }
        for id in members {
            sum += Double(weights[id])
            if sum >= target { return (id, sum) }
        }
        return (members.last ?? 0, sum)
    }

    func sum(ofWeightsFrom least: Float) -> Double { weights.reduce(0) { $0 + Double($1 >= least ? $1 : 0) } }
}

/// e to the power -x, for x from 0 to 80. Unlike the C library's, a loop over it becomes vector code.
@inline(__always)
private func exponential(ofMinus x: Float) -> Float {
    let shifted = x * -1.442695 + 0x1.8p23  // its last bits are the nearest power of two
    let power = shifted - 0x1.8p23
    let r = -x - power * 0.693359375 + power * 2.1219444e-4
    let high: Float = 1 / 24 + r * (1 / 120 + r * (1 / 720))
    let series: Float = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * high)))
    return Float(bitPattern: series.bitPattern &+ shifted.bitPattern &<< 23)
}

extension [Float] {
    /// Returns whether all values, or their magnitudes, are below `limit`. A NaN is not.
    func areAllBelow(_ limit: Float, inMagnitude: Bool) -> Bool {
        withUnsafeBufferPointer { values in
            let mask = inMagnitude ? 0x7fff_ffff : UInt32.max
            var failures: UInt32 = 0
            for i in 0..<values.count { failures |= Float(bitPattern: values[i].bitPattern & mask) < limit ? 0 : 1 }
            return failures == 0
        }
    }

    /// The maximum, if none is NaN. They are compared as integers of the same order, which becomes vector code.
    var largest: Float {
        func ordered(_ bits: Int32) -> Int32 { bits ^ (bits &>> 31 & .max) }
        return withUnsafeBufferPointer { values in
            var best = ordered(Int32(bitPattern: (-Float.infinity).bitPattern))
            for i in 0..<values.count { best = Swift.max(best, ordered(Int32(bitPattern: values[i].bitPattern))) }
            return Float(bitPattern: UInt32(bitPattern: ordered(best)))
        }
    }

    /// Returns the softmax's denominator, where `best`, the largest score, has a weight of 1.
    func sumOfWeights(below best: Float) -> Double {
        withUnsafeBufferPointer { scores in
            var total = 0.0
            for score in scores where best - score < 20 { total += Double(exponential(ofMinus: best - score)) }
            return total
        }
    }

    /// Returns the top-k indices, best first, and of equals the first. It leaves out -∞.
    func indicesOfLargest(_ wanted: Int) -> [Int] {
        var (kept, bar) = ([Int](), -Float.infinity)
        func trim() {
            kept.sort { (self[$0], $1) > (self[$1], $0) }
            kept.removeLast(Swift.max(0, kept.count - wanted))
            if kept.count == wanted, let last = kept.last { bar = self[last] }
        }
        for id in indices where wanted > 0 && self[id] > bar {
            kept.append(id)
            if kept.count == 2 * wanted + 32 { trim() }
        }
        trim()
        return kept
    }
}

extension ArraySlice<Float> {
    /// The log of the softmax's denominator. Taking it from each logit gives log-probabilities.
    var logSumExp: Double {
        guard let best = self.max(), best > -.infinity else { return -.infinity }
        return Double(best) + log(reduce(0) { $0 + Double(exp($1 - best)) })
    }
}
