/// A range of samples. One that a model wrote may end before it starts.
struct SampleSpan {
    let start, end: Int

    /// Returns how many samples two spans share. For spans that lie apart, it is minus their distance.
    func overlap(_ other: SampleSpan) -> Int { min(end, other.end) - max(start, other.start) }
}

/// Returns whether a text is too short for so much speech, which means that the model skipped some.
func isSparse(tokens: Int, seconds: Double) -> Bool { seconds >= 2 && Double(tokens) < 1.5 * seconds }

/// Gathers stretches into runs that hold at most `longest` samples together.
struct Packer {
    /// No segment runs across such a pause.
    static let longPause = 2 * Transcript.sampleRate

    let longest: Int
    let overLongPauses: Bool
    private var pack: [Stretch] = []

    init(longest: Int, overLongPauses: Bool) { (self.longest, self.overLongPauses) = (longest, overLongPauses) }

    /// Adds stretches, and returns the runs that are now full. `isLast` gives the final one too.
    mutating func add(_ stretches: some Sequence<Stretch>, isLast: Bool) -> [[Stretch]] {
        var full: [[Stretch]] = []
        for stretch in stretches {
            let isFull = pack.reduce(stretch.samples.count) { $0 + $1.samples.count } > longest
            if let last = pack.last, isFull || !overLongPauses && stretch.onset - last.offset > Self.longPause {
                full.append(pack)
                pack = []
            }
            pack.append(stretch)
        }
        guard isLast, !pack.isEmpty else { return full }
        defer { pack = [] }
        return full + [pack]
    }
}

/// Stretches, end to end.
struct PackedWindow {
    /// How far a model's times may stray into the next stretch.
    private static let slip = Transcript.sampleRate
    /// Of the levels in a window: about 10 dB.
    private static let widestRange = 3.0

    let stretches: [Stretch]
    private(set) var samples: [Float] = []
    /// Where each stretch's speech lies in `samples`.
    private(set) var spans: [SampleSpan] = []

    init(_ stretches: [Stretch]) {
        self.stretches = stretches
        let least = (stretches.map(\.level).max() ?? 0) / Self.widestRange
        for stretch in stretches {
            let shift = samples.count - stretch.start
            spans.append(SampleSpan(start: stretch.onset + shift, end: stretch.offset + shift))
            // A soft one is raised towards the loudest, or a model may take it for background.
            let level = stretch.level
            let gain = Float(level > 0 && level < least ? least / level : 1)
            samples += stretch.samples.map { $0 * gain }
        }
    }

    /// Returns the stretches that a span is about: those that it covers, or else the nearest.
    func owners(of span: SampleSpan, among candidates: ClosedRange<Int>? = nil) -> ClosedRange<Int> {
        let candidates = candidates ?? 0...spans.count - 1
        let own = candidates.filter {
            2 * span.overlap(spans[$0]) >= min(2 * Self.slip, spans[$0].end - spans[$0].start)
        }
        let nearest = candidates.max { span.overlap(spans[$0]) < span.overlap(spans[$1]) } ?? 0
        return (own.first ?? nearest)...(own.last ?? nearest)
    }

    @discardableResult
    private func move(_ start: inout Double, _ end: inout Double, among: ClosedRange<Int>? = nil) -> ClosedRange<Int> {
        func inRecording(_ place: Int, _ index: Int) -> Double {
            let span = spans[index]
            return seconds(stretches[index].onset + min(max(place, span.start), span.end) - span.start)
        }

        let span = SampleSpan(start: sampleCount(start), end: sampleCount(end))
        let own = owners(of: span, among: among)
        (start, end) = (inRecording(span.start, own.lowerBound), inRecording(span.end, own.upperBound))
        return own
    }

    /// Moves a segment from the window's time to the recording's, and leaves out the pauses at its ends.
    func placed(_ segment: Transcript.Segment) -> Transcript.Segment {
        var moved = segment
        let own = move(&moved.start, &moved.end)
        return moved.with(
            segment.words?.map { word in
                var word = word
                move(&word.start, &word.end, among: own)
                return word
            })
    }
}
