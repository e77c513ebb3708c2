import Foundation
import Testing

@testable import CoreMill

/// Surya's blocks, against what its own client made of the same replies.
struct BlockTests {
    private struct Recorded: Decodable {
        struct Request: Decodable, Equatable {
            let instruction: String
            let maxTokens: Int?
            let size: [Int]
            let sum: Int
            let temperature, topP: Double?
        }

        struct Region: Decodable {
            let bbox: [Double]
            let label, rawLabel, html: String?
            let readingOrder, position, count, rowId, colId: Int?
            let confidence: Double?
            let skipped, error: Bool?
        }

        struct Result: Decodable {
            let blocks, bboxes, rows, cols, cells: [Region]?
            let imageBbox: [Double]
            let error: Bool?
        }

        struct Case: Decodable {
            let name, task: String
            let size: [Int]
            let ink: [[Int]]
            let replies: [String]
            let requests: [Request]
            let result: Result
        }

        let resized: [[Int]]
        let cases: [Case]
    }

    private func vectors<Value: Decodable>(_ name: String, as _: Value.Type) throws -> Value {
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        let file = Fixtures.root.appendingPathComponent("tests/vectors/\(name).json")
        return try decoder.decode(Value.self, from: Data(contentsOf: file))
    }

    private func suryaRecipe() throws -> VisionRecipe.Instructions {
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        return try decoder.decode(
            VisionRecipe.Instructions.self, from: Data(contentsOf: Fixtures.url("surya_ocr.json")))
    }

    private func picture(of recorded: Recorded.Case) throws -> RGBImage {
        let width = recorded.size[0]
        var rgb = [UInt8](repeating: 255, count: 3 * width * recorded.size[1])
        for ink in recorded.ink {
            for row in ink[1]..<ink[3] {
                for index in 3 * (row * width + ink[0])..<3 * (row * width + ink[2]) { rgb[index] = UInt8(ink[4]) }
            }
        }
        return try RGBImage(width: width, height: recorded.size[1], rgb: rgb)
    }

    private func edges(_ box: OCRPage.Box) -> [Double] { [box.left, box.top, box.right, box.bottom] }

    @Test func requestsAndResultsAreThoseOfSuryasClient() async throws {
        let recipe = try suryaRecipe()
        let (rules, resize) = try (#require(recipe.blocks), #require(recipe.resize))
        for expected in try vectors("surya_client", as: Recorded.self).cases {
            var (requests, sent) = ([Recorded.Request](), [(given: RGBImage, resized: RGBImage)]())
            let reader = PageReader(tasks: recipe.tasks, rules: rules) { picture, instruction, options in
                let resized = try sent.first { $0.given == picture }?.resized ?? resize.applied(to: picture)
                sent.append((picture, resized))
                let samples = options.temperature > 0
                requests.append(
                    .init(
                        instruction: instruction, maxTokens: options.maxTokens, size: [resized.width, resized.height],
                        sum: resized.rgb.reduce(0) { $0 + Int($1) }, temperature: samples ? options.temperature : nil,
                        topP: samples ? options.topP : nil))
                var reply = Generation()
                reply.text = try #require(expected.replies.dropFirst(requests.count - 1).first, "\(expected.name)")
                reply.stopReason = .endOfSequence
                reply.logprobs = [1, 1 / Double(requests.count), 0.01].map { .init(id: 0, logprob: log($0), top: []) }
                return reply
            }
            let (page, result) = (try await reader.read(picture(of: expected), task: expected.task), expected.result)
            let name = Comment(rawValue: expected.name)
            #expect(requests == expected.requests, name)
            #expect(edges(page.bounds) == result.imageBbox, name)
            #expect(page.hasError == result.error ?? (expected.name == "no layout either"), name)
            let blocks = result.blocks ?? result.bboxes ?? []
            #expect(page.blocks.count == blocks.count, name)
            for (ours, theirs) in zip(page.blocks, blocks) {
                #expect([ours.label, ours.rawLabel] == [theirs.label, theirs.rawLabel], name)
                #expect(ours.html.scalars == (theirs.html ?? "").scalars, name)
                #expect(edges(ours.box) == theirs.bbox, name)
                #expect(ours.readingOrder == theirs.readingOrder ?? theirs.position, name)
                #expect(abs(ours.confidence - (theirs.confidence ?? 0)) < 1e-9, name)
                #expect(ours.isSkipped == theirs.skipped ?? ours.isSkipped && !ours.hasError, name)
                #expect(ours.count == theirs.count ?? ours.count, name)
            }
            let cells = page.table?.cells ?? []
            #expect((page.table?.rows ?? []).map(edges) == (result.rows ?? []).map(\.bbox), name)
            #expect((page.table?.columns ?? []).map(edges) == (result.cols ?? []).map(\.bbox), name)
            #expect(cells.map { edges($0.box) } == (result.cells ?? []).map(\.bbox), name)
            #expect(cells.map { [$0.row, $0.column] } == (result.cells ?? []).map { [$0.rowId, $0.colId] }, name)
        }
    }

    @Test func aPictureGetsTheClientsSize() throws {
        let resize = try #require(suryaRecipe().resize)
        for sizes in try vectors("surya_client", as: Recorded.self).resized {
            #expect(resize.size(for: (sizes[1], sizes[0])) == (sizes[3], sizes[2]))
        }
    }

    @Test func aStuckReplyIsStoppedUnlessItIsTheLastThatThereIs() async throws {
        let recipe = try suryaRecipe()
        var lengths: [Int] = []
        let reader = PageReader(tasks: recipe.tasks, rules: try #require(recipe.blocks)) { _, _, options in
            var (reply, scores) = (Generation(), [Float]())
            defer { lengths.append(reply.tokens.count) }
            while reply.tokens.count < options.maxTokens ?? 0 {
                try options.logitProcessors.first?(&scores, reply.tokens)
                reply.tokens.append(reply.tokens.count < 64 ? 9 : reply.tokens.count % 7)
            }
            reply.stopReason = .maxTokens
            return reply
        }
        let page = try await reader.read(RGBImage(width: 1, height: 1, rgb: [0, 0, 0]), task: "page")
        #expect(lengths == [Int](repeating: 2112, count: 7) + [3072])
        #expect(page.fellBack && page.hasError && page.stopReason == .maxTokens)
    }

    @Test func htmlBecomesMarkdown() throws {
        for expected in try vectors("markdown", as: [[String: String]].self) {
            #expect(Markup(parsing: expected["html"] ?? "").markdown == expected["markdown"])
        }
        #expect(Markup(parsing: "&copy; &yuml; &mdash; &unknown;").text == "© ÿ — &unknown;")
        #expect(Markup(parsing: String(repeating: "<div><ul><li>", count: 300) + "deep").markdown.hasSuffix("deep"))
    }

    @Test func aStripsBlocksMoveOntoThePageAndComeOnce() {
        let block = OCRPage.Block(label: "Text", box: .init(left: 5, top: 10, right: 50, bottom: 40), html: "a")
        let moved = Strip(columns: 0..<60, rows: 100..<200).placing([block], after: [block])
        #expect(moved.map { edges($0.box) } == [[5, 110, 50, 140]] && moved[0].readingOrder == 1)
        #expect(Strip(columns: 0..<60, rows: 10..<110, overlaps: true).placing([block], after: [block]).isEmpty)
    }
}
