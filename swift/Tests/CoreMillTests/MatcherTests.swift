import Foundation
import Testing

@testable import CoreMill

/// The schemas and vocabularies of `tests/swift/schemas.py`.
private struct SchemaCase: Decodable {
    let name: String
    let schema: JSONSchema
    let valid, invalid: [String]

    static let folder: URL = {
        let folder = Fixtures.scratch()
        _ = try? python("-m", "tests.swift.schemas", "write", folder.path)
        return folder
    }()

    static func all() throws -> [Self] {
        try JSONDecoder().decode([Self].self, from: Data(contentsOf: folder.appendingPathComponent("cases.json")))
    }
}

private struct TestVocabulary {
    static let (kinds, end) = (["byte-level", "byte-fallback"], 0)

    let tokenizer: BundleTokenizer
    let index: TokenIndex
    let bytes: [[UInt8]?]

    init(_ kind: String = "byte-level") throws {
        let file = SchemaCase.folder.appendingPathComponent(kind + ".json")
        let tokenizer = try BundleTokenizer(file: file, settings: settings(template: ""))
        bytes = (0...).prefix { tokenizer.kind(of: $0) != nil }.map(tokenizer.bytes)
        (self.tokenizer, index) = (tokenizer, try TokenIndex(tokenizer, count: bytes.count))
    }

    func matcher(_ schema: JSONSchema?, tools: [Tool] = [], form: CallFormat = .llama, thinkingEnd: String? = nil)
        throws -> Matcher
    {
        try Matcher(
            schema: schema, tools: tools, form: form, thinkingEnd: thinkingEnd, endIDs: [Self.end],
            tokenizer: tokenizer, index: index)
    }

    func allowed(by matcher: Matcher) throws -> Set<Int> {
        var scores = [Float](repeating: 1, count: bytes.count)
        try matcher.mask(&scores)
        return Set(scores.indices.filter { scores[$0] == 1 })
    }

    /// Samples a reply from random logits, which favour closing a value more as it grows.
    func sample(_ matcher: Matcher, seed: UInt64) throws -> String {
        var random = SeededGenerator(seed: seed)
        var sampler = Sampler(.init(), prompt: [], tokenless: [], constraint: matcher)
        var (detokenizer, text) = (Detokenizer(tokenizer), "")
        let closers = [Self.end] + bytes.indices.filter { bytes[$0]?.contains(where: "\"]}".utf8.contains) == true }
        for step in 0..<2000 {
            var scores = bytes.map { _ in Float(random.uniform()) }
            for id in closers { scores[id] += Float(step - 6) * (bytes[id]?.count ?? 1 == 1 ? 0.02 : 0.002) }
            let id = try sampler.choose(from: &scores)
            if id == Self.end { return text + detokenizer.finish() }
            text += detokenizer.add(id)
        }
        throw CoreMillError.invalidInput("The reply did not end: \(text)")
    }
}

private func accepts(_ schema: JSONSchema, _ text: String) throws -> Bool {
    var grammar = Grammar()
    let start = try grammar.add(schema: schema.json)
    var recognizer = try Recognizer(grammar, start: start)
    return recognizer.take(Array(text.utf8)) && recognizer.isAccepting
}

struct MatcherTests {
    @Test(arguments: TestVocabulary.kinds)
    func everySampleValidatesInPython(kind: String) throws {
        let vocabulary = try TestVocabulary(kind)
        let samples = try SchemaCase.all().flatMap { each in
            try (0..<24).map { [each.name, try vocabulary.sample(vocabulary.matcher(each.schema), seed: $0)] }
        }
        #expect(samples.count >= 500 && Set(samples).count > 350)
        let file = SchemaCase.folder.appendingPathComponent(kind + "-samples.json")
        try JSONEncoder().encode(samples).write(to: file)
        #expect(try python("-m", "tests.swift.schemas", "validate", file.path) == "")
    }

    @Test(arguments: TestVocabulary.kinds)
    func everyValidDocumentIsAcceptedUnderAnyTokenization(kind: String) throws {
        let vocabulary = try TestVocabulary(kind)
        let byFirstByte = Dictionary(grouping: vocabulary.bytes.indices) { vocabulary.bytes[$0]?.first }
        var random = SeededGenerator(seed: 1)
        for each in try SchemaCase.all() {
            #expect(each.valid.count >= 2, "\(each.name)")
            for text in each.valid {
                let matcher = try vocabulary.matcher(each.schema)
                var rest = Array(text.utf8)[...]
                while !rest.isEmpty {
                    let next = byFirstByte[rest.first, default: []].filter {
                        rest.starts(with: vocabulary.bytes[$0] ?? [])
                    }
                    try #require(vocabulary.allowed(by: matcher).isSuperset(of: next), "\(each.name): \(text)")
                    #expect(rest.starts(with: matcher.forcedBytes()))
                    let id = try #require(next.randomElement(using: &random))
                    try matcher.accept(id)
                    rest = rest.dropFirst(vocabulary.bytes[id]?.count ?? 0)
                }
                #expect(try vocabulary.allowed(by: matcher).contains(TestVocabulary.end), "\(each.name): \(text)")
            }
        }
    }

    @Test func noInvalidDocumentIsAccepted() throws {
        let cases = try SchemaCase.all()
        #expect(cases.map(\.invalid.count).reduce(0, +) > 300)
        for each in cases {
            #expect(try each.invalid.filter { try accepts(each.schema, $0) } == [], "\(each.name)")
        }
    }

    @Test(
        arguments: [
            (.string(), [#""\ud83d\ude42""#, #""\u00E9\/""#], [#""\ud83d""#, #""\ude42""#, #""\x""#, "\"\t\""]),
            (.string(maxLength: 1), [#""\ud83d\ude42""#, #""🙂""#], ["\"e\u{301}\""]),
            (.integer(), ["\(Int.max)", "\(Int.min)", "0"], ["9223372036854775808", "-0", "01", "1.0", "1e2", "-"]),
            (.integer(minimum: .max - 1), ["\(Int.max - 1)"], ["\(Int.max - 2)"]),
            (.number(), ["-0.0", "1E+20", "2.5e-7"], ["1e999", "1.", ".5", "1e", "+1"]),
            (["type": "number", "exclusiveMaximum": 1], ["0.9999999999999999"], ["0.99999999999999999", "1"]),
            (["type": "number", "minimum": 1e-7, "maximum": 1e300], ["0.0000001"], ["0.00000009", "0"]),
            (
                ["properties": ["a": ["type": "null"]], "additionalProperties": true], [#"{"a": null, "aa": 1}"#],
                [#"{"a": 1}"#, #"{"a": null, "a": 1}"#, #"{"\u0061": 1}"#]
            ),
        ] as [(JSONSchema, [String], [String])])
    func edges(schema: JSONSchema, allowed: [String], refused: [String]) throws {
        #expect(try (allowed + refused).filter { try accepts(schema, $0) } == allowed)
    }

    @Test func deepAmbiguityDoesNotMultiply() throws {
        let schema = try #require(SchemaCase.all().first { $0.name == "ambiguous" }).schema
        let text =
            String(repeating: #"{"left": "#, count: 500) + "1" + String(repeating: #", "sign": "*"}"#, count: 500)
        #expect(try accepts(schema, text))
    }

    @Test func theBytesThatMustFollowAreGiven() throws {
        let vocabulary = try TestVocabulary()
        let matcher = try vocabulary.matcher(.object(["city": .enumeration(["Oslo", "Osaka"]), "n": .integer()]))
        for (forced, next) in [(#"{"city": "Os"#, "l"), (#"o", "n": "#, "1"), ("", "}"), ("", "")] {
            #expect(String(decoding: matcher.forcedBytes(), as: UTF8.self) == forced)
            for id in try vocabulary.tokenizer.encode(forced + next) { try matcher.accept(id) }
        }
        #expect(try vocabulary.allowed(by: matcher) == [TestVocabulary.end])
    }

    @Test func thinkingIsFreeUpToItsMark() throws {
        let vocabulary = try TestVocabulary()
        let matcher = try vocabulary.matcher(.null, thinkingEnd: "<a")
        func say(_ text: String) throws -> [[UInt8]?] {
            for id in try vocabulary.tokenizer.encode(text) { try matcher.accept(id) }
            return try vocabulary.allowed(by: matcher).map { vocabulary.bytes[$0] }
        }
        #expect(try say("Hm").count == vocabulary.bytes.count - 1)
        #expect(vocabulary.bytes.count { $0?.first == UInt8(ascii: "a") } > 1)
        #expect(try say("<").filter { $0?.first == UInt8(ascii: "a") } == [[UInt8(ascii: "a")]])
        #expect(try Set(say("a").map { $0?.first }) == Set("\nn".utf8.map { $0 }))
        #expect(try say("\nnull") == [nil])
    }

    @Test(arguments: CallFormat.allCases)
    func aForcedCallIsReadInEveryForm(form: CallFormat) throws {
        let vocabulary = try TestVocabulary()
        let schema = JSONSchema.object(["days": .integer(minimum: 1, maximum: 7), "to": .string(maxLength: 6)])
        let tools = [Tool(name: "trip", description: "", parameters: schema.json), Tool(name: "stay", description: "")]
        let names = try (UInt64(0)..<12).map { seed in
            let text = try vocabulary.sample(vocabulary.matcher(nil, tools: tools, form: form), seed: seed)
            var parser = ReplyParser(stop: [], format: .init(calls: form), tools: tools)
            #expect(parser.finish(with: text, isCut: false) == "")
            let call = try #require(parser.toolCalls.first, "\(text)")
            #expect(try accepts(call.name == "trip" ? schema : .constant([:]), call.arguments.description), "\(text)")
            return call.name
        }
        #expect(Set(names) == ["trip", "stay"])
    }

    @Test(
        arguments: [
            (.object(["a": ["pattern": "x"]]), "at #/properties/a, the keyword pattern is not supported"),
            (.array(of: ["format": "date"]), "at #/items, the keyword format"), (["not": [:]], "keyword not"),
            (["uniqueItems": true], "uniqueItems"), (["multipleOf": 2], "multipleOf"),
            (["oneOf": [["type": "integer"], ["type": "number"]]], "two alternatives of oneOf"),
            (["$ref": "https://example.com/a.json"], "points to nothing"), (["$ref": "#"], "leads back to itself"),
            (.anyOf([.reference(), .null]), "leads back to itself"), (["type": "text"], #"type cannot be "text""#),
            (["maxItems": -1], "maxItems cannot be -1"), (["items": 3], "an object or a boolean"),
            (["const": [1], "minItems": 2], "minItems is not supported beside"),
            (.integer(minimum: 2, maximum: 1), "no value meets it"),
            (.object(["a": .reference()]), "no value meets it"),
            (.array(of: .string(minLength: 2, maxLength: 1), minItems: 1), "no value meets it"),
        ] as [(JSONSchema, String)])
    func theRestIsRefusedByName(schema: JSONSchema, phrase: String) async {
        await expectRefusal(phrase) { try TestVocabulary().matcher(schema) }
    }

    @Test func aSchemaThatMultipliesIsRefused() async {
        let either = JSONSchema.anyOf([.integer(minimum: 0), .integer(maximum: 9)]).json
        await expectRefusal("too large") {
            try TestVocabulary().matcher(["allOf": .array(Array(repeating: either, count: 40))])
        }
    }

    @Test func aVocabularyWithoutBytesIsRefused() async {
        await expectRefusal("cannot be held to a schema") {
            try TokenIndex(tokenizer("word-piece", template: ""), count: 9)
        }
    }
}
