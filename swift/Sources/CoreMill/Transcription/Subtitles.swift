import Foundation

extension Transcript {
    /// A kind of subtitle file.
    public enum SubtitleFormat: String, Sendable {
        /// SubRip.
        case srt
        /// WebVTT.
        case vtt
    }

    /// Returns the text of a subtitle file. A cue has up to two lines of 42 columns, and lasts up to 7 s.
    public func subtitles(_ format: SubtitleFormat) -> String {
        func clock(_ milliseconds: Int) -> String {
            let (seconds, mark) = (milliseconds / 1000, format == .srt ? "," : ".")
            return String(
                format: "%02ld:%02ld:%02ld\(mark)%03ld", seconds / 3600, seconds / 60 % 60, seconds % 60,
                milliseconds % 1000)
        }

        let cues = segments.map(CueBreaker.init).flatMap { $0.cues(in: $0.text.indices) }
        var (file, reached) = (format == .vtt ? "WEBVTT\n\n" : "", 0)
        for (index, cue) in cues.enumerated() {
            // A brief cue stays longer where there is room.
            let start = max(cue.start, reached)
            let wanted = max(cue.end, start + 1000)
            reached = max(start + 1, index + 1 < cues.count ? min(wanted, cues[index + 1].start) : cue.end)
            let lines = cue.lines.map { format.asText($0) + "\n" }.joined()
            file += "\(index + 1)\n\(clock(start)) --> \(clock(reached))\n\(lines)\n"
        }
        return file
    }
}

extension Transcript.SubtitleFormat {
    /// Keeps a line from being read as markup. SRT has no escapes, so it gets a word joiner in a tag or an arrow.
    fileprivate func asText(_ line: String) -> String {
        switch self {
        case .srt: line.replacingMatches(of: #"<(?=\s*[/\w])|\{|\\|--(?=>)"#) { $0[0] + "\u{2060}" }
        case .vtt: line.replacingMatches(of: "[&<>]") { ["&": "&amp;", "<": "&lt;"][$0[0]] ?? "&gt;" }
        }
    }
}

/// Breaks one segment's text into cues and lines. A place is the index of a scalar.
private struct CueBreaker {
    /// Its times are in milliseconds.
    struct Cue {
        let start, end: Int
        let lines: [String]
    }

    private static let (lineColumns, longest) = (42, 7000)

    let text: [Unicode.Scalar]
    /// The columns before each place.
    private var columns = [0]
    private var anchors: [(place: Int, time: Double)] = []

    init(_ segment: Transcript.Segment) {
        let words = segment.text.unicodeScalars.split { $0.properties.isWhitespace || $0.value < 32 || $0.value == 127 }
        text = Array(words.joined(separator: " ".unicodeScalars))
        for scalar in text { columns.append(columns[columns.count - 1] + scalar.columns) }
        for word in segment.words ?? [] {
            guard let found = text[(anchors.last?.place ?? 0)...].firstMark(of: [word.text])?.index else { continue }
            anchors += [(found, word.start), (found + word.text.unicodeScalars.count, word.end)]
        }
        if anchors.isEmpty { anchors = [(0, segment.start), (text.count, segment.end)] }
    }

    private func time(at place: Int) -> Int {
        let index = anchors.lastIndex { $0.place <= place }
        var time = anchors[index ?? 0].time
        if let index, index + 1 < anchors.count {
            let (before, after) = (anchors[index], anchors[index + 1])
            time += (after.time - before.time) / Double(after.place - before.place) * Double(place - before.place)
        }
        return Int((1000 * time).rounded(.toNearestOrEven))
    }

    private func end(_ stop: Int) -> Int { text[stop - 1] == " " ? stop - 1 : stop }

    private func width(_ start: Int, _ stop: Int) -> Int { columns[end(stop)] - columns[start] }

    /// Returns the places to break: between words, or inside one too long for a line, but not before an accent.
    private func breaks(in range: Range<Int>) -> [Int] {
        func inside(_ start: Int, _ stop: Int) -> [Int] { Array(stride(from: start + 1, to: end(stop), by: 1)) }

        let (start, stop) = (range.lowerBound, range.upperBound)
        let between = inside(start, stop).filter { text[$0 - 1] == " " || text[$0].isUnspaced && text[$0].isSpoken }
        let long = zip([start] + between, between + [stop]).filter { width($0, $1) > Self.lineColumns }
        let marks: [Unicode.GeneralCategory] = [.nonspacingMark, .spacingMark, .enclosingMark]
        return between + long.flatMap(inside).filter { !marks.contains(text[$0].properties.generalCategory) }
    }

    /// Returns the break that balances the two sides best, with a bonus for one after punctuation.
    private func best(of breaks: [Int], in range: Range<Int>) -> Int? {
        func cost(_ place: Int) -> Double {
            let (start, last) = (range.lowerBound, text[end(place) - 1])
            let share = Double(width(start, place)) / Double(max(1, width(start, range.upperBound)))
            return abs(share - 0.5) - (last.isOne(of: ".?!。？！") ? 0.3 : last.isOne(of: ",;:、，；：") ? 0.2 : 0)
        }
        return breaks.min { cost($0) < cost($1) }
    }

    func cues(in range: Range<Int>) -> [Cue] {
        guard !range.isEmpty else { return [] }
        let (start, stop, breaks) = (range.lowerBound, range.upperBound, breaks(in: range))
        let (first, last) = (time(at: start), time(at: end(stop)))
        let fitting = breaks.filter { max(width(start, $0), width($0, stop)) <= Self.lineColumns }
        let isOneLine = width(start, stop) <= Self.lineColumns
        if last - first > Self.longest || !isOneLine && fitting.isEmpty, let middle = best(of: breaks, in: range) {
            return cues(in: start..<middle) + cues(in: middle..<stop)
        }
        let cuts = [start, isOneLine ? nil : best(of: fitting, in: range), stop].compactMap(\.self)
        let lines = zip(cuts, cuts.dropFirst()).map { text[$0..<$1].trimmedAtStart.trimmedAtEnd.string }
        return [Cue(start: first, end: min(last, first + Self.longest), lines: lines)]
    }
}

extension Unicode.Scalar {
    /// The blocks whose East Asian width is wide or full. Emoji are wide too.
    private static let wide: [ClosedRange<UInt32>] = [
        0x1100...0x115f, 0x2e80...0x303e, 0x3041...0x4dbf, 0x4e00...0xa4cf, 0xa960...0xa97f, 0xac00...0xd7a3,
        0xf900...0xfaff, 0xfe10...0xfe19, 0xfe30...0xfe6f, 0xff01...0xff60, 0xffe0...0xffe6, 0x1b000...0x1b2ff,
        0x1f200...0x1f265, 0x20000...0x3fffd,
    ]

    fileprivate var columns: Int {
        if [.nonspacingMark, .enclosingMark, .format].contains(properties.generalCategory) { return 0 }
        let isEmoji = properties.isEmojiPresentation && !(0x1f1e6...0x1f1ff).contains(value)  // a flag is two of those
        return isEmoji || Self.wide.contains { $0.contains(value) } ? 2 : 1
    }
}
