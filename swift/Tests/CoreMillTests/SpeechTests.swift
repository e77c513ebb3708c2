import Foundation
import Testing

@testable import CoreMill

@Suite struct SpeechTests {
    private func tone(_ hertz: Double, rate: Int, count: Int) -> [Float] {
        (0..<count).map { Float(sin(2 * .pi * hertz * Double($0) / Double(rate)) / 2) }
    }

    @Test(arguments: [8000, 44100, 48000, 44101])
    func aToneIsResampledToTheSameToneInAnyPieces(rate: Int) throws {
        let sound = tone(3000, rate: rate, count: rate / 10)
        var (resampler, found) = (try Resampler(from: rate), [Float]())
        for start in stride(from: 0, to: sound.count, by: 97) {
            found += resampler.resample(Array(sound[start...].prefix(97)))
        }
        found += resampler.resample([], isLast: true)
        #expect(try found == sound.asSpeech(from: rate) && found.count == 1600)
        let errors = zip(found, tone(3000, rate: 16000, count: 1600)).map { abs($0 - $1) }
        #expect(errors[200..<1400].allSatisfy { $0 < 1e-3 })
    }

    @Test func whatIsTooHighForTheModelIsFilteredOut() throws {
        #expect(
            try tone(8200, rate: 48000, count: 4800).asSpeech(from: 48000)[200..<1400].allSatisfy { abs($0) < 1e-4 })
    }

    @Test func updatesAddUpToTheTranscriptAndBadSamplesLoseNothing() async throws {
        var options = Transcript.Options(language: "en")
        (options.detectsVoice, options.maxTokens, options.fallsBack) = (false, 6, false)
        let live = try await load("v2/native-whisper/bundle").listen(sampleRate: 8000, options: options)
        try live.feed(tone(300, rate: 8000, count: 12000))
        await expectRefusal("NaN") { try live.feed([.nan]) }
        await expectRefusal("0 Hz") { try live.feed([0], sampleRate: 0) }
        try live.feed(tone(500, rate: 16000, count: 24000), sampleRate: 16000)
        let transcript = try await live.finish()
        let updates = try await live.reduce(into: []) { $0.append($1) }
        #expect(updates.flatMap(\.segments).map(\.tokens) == transcript.segments.map(\.tokens))
        #expect(transcript.duration == 3 && transcript.segments.count > 1 && updates.last?.partial == "")
        await expectRefusal("has ended") { try live.feed([0]) }
    }

    @Test func aCancelledTranscriptionEndsItsUpdates() async throws {
        let bundle = try await load("v2/native-whisper/bundle")
        await expectRefusal("no language") { try await bundle.listen(options: .init(language: "Klingon")) }
        let live = try await bundle.listen()
        live.cancel()
        await #expect(throws: CancellationError.self) { for try await _ in live {} }
    }

    @Test func subtitlesBreakAtSentencesAndKeepTextAsText() {
        func transcript(_ text: String, until end: Double) -> Transcript {
            let segment = Transcript.Segment(
                start: 3599, end: end, text: text, language: nil, tokens: [], stopReason: .endOfSequence)
            return Transcript(segments: [segment], duration: end)
        }

        #expect(
            transcript("The keeper climbed the stairs. He wrote the wind in a log.", until: 3602.5).subtitles(.srt)
                == "1\n00:59:59,000 --> 01:00:02,500\nThe keeper climbed the stairs.\nHe wrote the wind in a log.\n\n")
        let marked = transcript("<i>a</i> &\n--> b", until: 3600)
        #expect(marked.subtitles(.vtt).hasSuffix("01:00:00.000\n&lt;i&gt;a&lt;/i&gt; &amp; --&gt; b\n\n"))
        #expect(marked.subtitles(.srt).hasSuffix("\n<\u{2060}i>a<\u{2060}/i> & --\u{2060}> b\n\n"))
        #expect(transcript(" ", until: 3600).subtitles(.vtt) == "WEBVTT\n\n")
    }
}
