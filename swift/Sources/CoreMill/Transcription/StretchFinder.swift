/// Speech from `onset` to `offset`, inside the samples from `start` on. Places count the recording's samples.
struct Stretch: Sendable {
    let start: Int
    let samples: [Float]
    let onset, offset: Int

    var end: Int { start + samples.count }
    /// How long the speech lasts.
    var duration: Double { seconds(offset - onset) }
    /// The root mean square of the speech.
    var level: Double {
        let speech = samples.prefix(max(0, offset - start)).dropFirst(max(0, onset - start))
        return (speech.reduce(0) { $0 + Double($1) * Double($1) } / Double(max(1, speech.count))).squareRoot()
    }

    func before(_ place: Int) -> Stretch {
        Stretch(
            start: start, samples: Array(samples.prefix(place - start)), onset: min(onset, place),
            offset: min(offset, place))
    }

    func after(_ place: Int) -> Stretch {
        Stretch(
            start: place, samples: Array(samples.dropFirst(place - start)), onset: max(onset, place),
            offset: max(offset, place))
    }

    /// Cuts it in two, at a quiet point near the middle.
    var halves: [Stretch] {
        let place = start + samples[...].prefix(toPauseWithin: samples.count * 2 / 3).count
        return [before(place), after(place)]
    }
}

/// Cuts a recording into stretches of at most `longest` samples, as its blocks arrive.
struct StretchFinder: Sendable {
    /// Speech with no pause at all is cut this near to its limit.
    static let cutWithin = 2 * Transcript.sampleRate
    /// The pause that ends a stretch which is getting too long.
    private static let dip = 3 * VoiceDetector.frame

    private var detector: VoiceDetector
    private let rules: SpeechRules
    private let pause, longest: Int
    /// What has been read, from `start` on.
    private var kept: [Float] = []
    private var start = 0
    /// Where the speech began, and where the present pause did.
    private var onset, quiet: Int?
    /// Whether the open stretch goes on from one that was too long.
    private var wasCut = false
    /// How many samples have been read.
    private(set) var position = 0

    init(_ detector: VoiceDetector, _ rules: SpeechRules, isLive: Bool, longest: Int) {
        (self.detector, self.rules, self.longest) = (detector, rules, longest)
        pause = isLive ? rules.livePause : rules.pause
    }

    /// The stretch that has not ended yet, as far as it has been read. Nil until it is long enough to count.
    var unfinished: Stretch? {
        let offset = quiet ?? position
        guard let onset, offset - onset >= max(1, wasCut ? 0 : rules.shortest) else { return nil }
        return Stretch(start: start, samples: Array(kept.prefix(position - start)), onset: onset, offset: offset)
    }

    /// Reads the next block, and returns the stretches that ended in it. Only the last block may be short.
    mutating func read(_ block: ArraySlice<Float>) async throws -> [Stretch] {
        let probabilities = try await detector.probabilities(in: block)
        kept += block
        return zip(probabilities, stride(from: 0, to: block.count, by: VoiceDetector.frame)).compactMap {
            step(Double($0), size: min(VoiceDetector.frame, block.count - $1))
        }
    }

    /// Ends the recording, and returns its last stretch if that was still open.
    mutating func finish() -> Stretch? { close(at: min(position, (quiet ?? position) + rules.trail)) }

    private mutating func drop(before place: Int) {
        guard place > start else { return }
        kept.removeFirst(place - start)
        start = place
    }

    private mutating func dropSilence() {
        if position > min(rules.opening, longest / 4) { drop(before: position - min(rules.lead, longest / 4)) }
    }

    private mutating func step(_ probability: Double, size: Int) -> Stretch? {
        let first = position
        position += size
        if probability >= rules.onset {
            (onset, quiet) = (onset ?? first, nil)
        } else if onset == nil {
            dropSilence()
        } else if probability < rules.offset {
            quiet = quiet ?? first
        }
        let length = position - start
        if let quiet {
            let paused = position - quiet
            if paused >= (3 * length < 2 * longest ? pause : Self.dip), probability < rules.offset {
                return close(at: quiet + min(rules.trail, paused * 2 / 3))
            }
        }
        return length + VoiceDetector.frame > longest ? cut() : nil
    }

    private mutating func close(at end: Int) -> Stretch? {
        let whole = unfinished
        (onset, quiet, wasCut) = (nil, nil, false)
        if whole == nil { dropSilence() } else { drop(before: end) }  // a blip may still lead into speech
        return whole?.before(end)
    }

    private mutating func cut() -> Stretch? {
        guard let whole = unfinished else { return close(at: position) }
        let searched = whole.samples.suffix(2 * Self.cutWithin)  // the cut falls in its second half
        let place = whole.start + searched.prefix(toPauseWithin: searched.count).endIndex
        (onset, quiet) = (max(whole.onset, place), quiet.map { max($0, place) })
        wasCut = true
        drop(before: place)
        return whole.before(place)
    }
}
