import Foundation
import Testing

@testable import CoreMill

/// What is done to a text, a picture or a sound before a model gets it.
struct InputTests {
    @Test func danishIsPreparedAsInPython() async throws {
        let recipe = try await load("v2/native-speaker/bundle").manifest.recipe(PlapreRecipe.self, to: "speak")
        let danish = try DanishText(recipe.prompt)
        #expect(
            try danish.utterances(of: "1.500 kr. -- Hej! Ja", splitting: true) == [
                "ettusinde og femhundrede kr.", "Hej!", "Ja.",
            ])
        for expected in Fixtures.shared.danish {
            #expect(try danish.utterances(of: expected.text, splitting: expected.splits) == expected.utterances)
        }
        await expectRefusal("is empty") { try danish.utterances(of: " -- ", splitting: true) }
        await expectRefusal("1,000,000") {
            try danish.utterances(of: String(repeating: "a", count: 1_000_001), splitting: true)
        }
    }

    @Test func aLongPictureIsCutAsInPython() throws {
        for expected in Fixtures.shared.strips {
            let picture = try RGBImage(
                width: expected.picture.width, height: expected.picture.height, rgb: expected.picture.bytes)
            let boxes = Strip.cut(picture) { _ in 64 }.map {
                [
                    $0.columns.lowerBound, $0.rows.lowerBound, $0.columns.upperBound, $0.rows.upperBound,
                    $0.overlaps ? 1 : 0,
                ]
            }
            #expect(boxes == expected.strips)
        }
        #expect(Set(Fixtures.shared.strips[0].strips.dropFirst().map(\.last)) == [0, 1])
    }

    @Test func aStripsTextIsPlacedOnThePage() throws {
        let page = try RGBImage(width: 10, height: 400, rgb: .init(repeating: 0, count: 12_000))
        let placed = Strip(columns: 0..<10, rows: 100..<300).placingBoxes(
            in: #"<p data-bbox="5 0 900 1000">"#, on: page)
        #expect(placed == #"<p data-bbox="5 250 900 750">"#)
        #expect(Strip.withoutOverlap("Tea 4\nJam 2 Sum 9", after: "Shop Egg 3\nTea 4") == "Jam 2 Sum 9")
        #expect(Strip.withoutOverlap("4 Jam 2 Sum 9", after: "Shop Egg 3 Tea 4") == "4 Jam 2 Sum 9")
    }

    @Test func aTransparentPictureGetsPythonsBackdrop() throws {
        for expected in Fixtures.shared.backdrops {
            let given = expected.picture
            #expect(try RGBImage(width: given.width, height: given.height, rgba: given.bytes).rgb == expected.rgb)
        }
        #expect(Set(Fixtures.shared.backdrops.map(\.rgb.first)) == [0, 128, 255])
        let faintWhite = try RGBImage(width: 2, height: 1, rgba: [60, 60, 60, 60, 0, 0, 0, 0], isPremultiplied: true)
        #expect(faintWhite.rgb == [60, 60, 60, 0, 0, 0])
    }

    @Test func samplesAreScaledOnlyIfTheirPeakPassesOne() async throws {
        #expect(
            try [Float]([8192, -16384]).scaledAsSound() == [0.5, -1]
                && [Float]([0.25, -0.5]).scaledAsSound() == [0.25, -0.5])
        await expectRefusal("NaN") { try [Float.nan].scaledAsSound() }

        let quiet = (0..<12_000).map { Float($0 == 0 ? 1 : sin(Double($0 * $0) * 1e-5) / 2) }
        let loud = quiet.map { $0 * 32768 }
        let routed = try await load("v2/native-router/bundle")
        var options = Transcript.Options()
        (options.maxTokens, options.detectsVoice) = (2, false)
        let (first, second) = (
            try await routed.transcribe(quiet, options: options), try await routed.transcribe(loud, options: options)
        )
        #expect(try #require(first.route?.probability) == second.route?.probability)
        #expect(first.segments.map(\.tokens) == second.segments.map(\.tokens))
        let speaker = try await load("v1/plapre-sound/bundle")
        #expect(
            try await speaker.encodeVoice(quiet, sampleRate: 24000)
                == speaker.encodeVoice(loud, sampleRate: speaker.speechSampleRate()))
    }

    @Test func allOfALongTextIsEmbeddedUnlessItIsTruncated() async throws {
        let bundle = try await load("v2/embedding/bundle")
        let start = String(repeating: "the cat sat ", count: 20)
        let whole = [try await bundle.embed(start + "on the mat"), try await bundle.embed(start + "in a boat")]
        #expect(whole[0].vector != whole[1].vector && !whole[0].isTruncated)
        let huge = String(repeating: "the cat sat ", count: 100_000)
        let cut = [
            try await bundle.embed(start, options: .init(truncates: true)),
            try await bundle.embed(huge, options: .init(truncates: true)),
        ]
        #expect(cut[0].vector == cut[1].vector && cut.allSatisfy { $0.isTruncated })
        await expectRefusal("1,000,000") { try await bundle.embed(huge) }
        await expectRefusal("leaves too little") { try await bundle.embed(start, options: .init(prompt: start)) }
    }

    @Test func aDecideRequestHasLimits() async throws {
        func request(_ state: JSONValue) -> JSONValue { ["state": state, "questions": ["q": ["type": "noul"]]] }

        await expectRefusal("16,000,000") {
            try DecideRequest(request(.string(String(repeating: "a", count: 16_000_000))))
        }
        await expectRefusal("200 levels") {
            try DecideRequest(request((0..<201).reduce(.null) { inner, _ in [inner] }))
        }
        await expectRefusal("twice") { try DecideRequest(request(["a": 1, "a": 2])) }
    }

    @Test func theGeneratorGivesSplitMix64sPublishedBitsAndNormalDraws() {
        var random = SeededGenerator(seed: 0)
        #expect([random.next(), random.next()] == [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4])
        let draws = (0..<20_000).map { _ in random.normal() }
        #expect(abs(draws.reduce(0, +) / 20_000) < 0.03 && abs(draws.reduce(0) { $0 + $1 * $1 } / 20_000 - 1) < 0.04)
    }
}
