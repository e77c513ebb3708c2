import Foundation
import Testing

@testable import CoreMill

/// Proposals change the number of steps, and nothing else.
struct SpeculationTests {
    /// Proposes from the known reply, with each token replaced by a wrong one at that chance.
    final class Oracle: Proposer {
        let (ids, wrong): ([Int], Double)
        var random = SeededGenerator(seed: 0)

        init(_ ids: [Int], wrong: Double) { (self.ids, self.wrong) = (ids, wrong) }

        func propose(after held: [Int], most: Int, on runner: isolated Runner) async -> [Int] {
            ids.dropFirst(held.count).prefix(most).map { random.uniform() < wrong ? ($0 + 1) % 259 : $0 }
        }
    }

    @Test(arguments: ["llama-state-ladder", "gemma3-state-ladder", "gemma3-io-ladder", "gemma4-io-ladder", "separate"])
    func noProposalChangesAReply(name: String) async throws {
        let replies = try await load(name).runner.perform { runner in
            var replies: [(ids: [Int], rows: [[Float]], steps: Int)] = []
            for wrong in [nil, 0, 0.3, 1] as [Double?] {
                var (session, ids, rows) = (Session(), [5, 6, 7], [[Float]]())
                try await session.start(ids, on: runner)
                let (before, oracle) = (session.steps, wrong.map { Oracle(replies[0].ids, wrong: $0) })
                _ = try await session.generate(maxTokens: nil, proposer: oracle, on: runner) { scores in
                    rows.append(scores)
                    ids.append(scores.firstIndex(of: scores.largest) ?? 0)
                    return (ids[ids.count - 1], nil)
                }
                #expect(session.ids == ids.dropLast() && session.ids.count == 44)
                replies.append((ids, rows, session.steps - before))
            }
            return replies
        }
        #expect(replies.allSatisfy { $0.ids == replies[0].ids && worstError($0.rows, replies[0].rows) < 0.005 })
        let steps = replies.map(\.steps)
        #expect(steps[0] == 41 && steps[1] < 13 && steps[1] < steps[2] && steps[2] < 41 && steps[3] == 41)
    }

    @Test func lookupProposesWhatPythonDoes() throws {
        let file = Fixtures.root.appendingPathComponent("tests/vectors/lookup.json")
        for vector in try JSONDecoder().decode([[String: String]].self, from: Data(contentsOf: file)) {
            let (prompt, reply) = (vector["prompt"]!.split(separator: " "), vector["reply"]!.split(separator: " "))
            var (lookup, words) = (Lookup(), prompt + reply)
            words.sort()
            for count in 1...reply.count {
                lookup.follow((prompt + reply.prefix(count)).compactMap(words.firstIndex))
            }
            let proposed = lookup.propose(most: 7).map { words[$0] }.joined(separator: " ")
            #expect(proposed == vector["proposed"], "\(vector["name"] ?? "")")
        }
    }

    @Test func whatASchemaForcesIsProposed() async throws {
        let bundle = try await load("tools")
        let schema: JSONValue = [
            "type": "object", "properties": ["capital_of_the_country": ["enum": ["Oslo", "Paris"]]],
            "required": ["capital_of_the_country"],
        ]
        var options = GenerationOptions(jsonSchema: JSONSchema(schema))
        let reply = try await bundle.generate("Hi", options: options)
        options.speculates = false
        let plain = try await bundle.generate("Hi", options: options)
        #expect(reply.tokens == plain.tokens && plain.steps == plain.tokens.count && reply.steps < plain.steps / 3)
    }

    @Test func aDraftThatCannotServeIsRefused() async throws {
        for (name, draft, cause) in [
            ("anemll", "llama-state", "one token wide"), ("lfm2-io", "llama-state", "recurrent state"),
            ("llama-state", "lfm2-io", "cannot be a draft"), ("llama-state", "tools", "another tokenizer"),
        ] {
            var options = GenerationOptions.tokens(2)
            options.draft = try await load(draft)
            await expectRefusal(cause) { [options] in try await load(name).generate(.tokens([5]), options: options) }
        }
    }

    @Test func aReplyStartsBeforePrefillHasLoadedAndTheNextLengthIsPrepared() async throws {
        var configuration = ModelBundle.Configuration.testing()
        configuration.loadsInBackground = true
        let bundle = try await ModelBundle.load(
            contentsOf: Fixtures.url("llama-state-ladder"), configuration: configuration)
        let prompt = Array(5..<16)
        let (early, late) = try await bundle.runner.perform { runner in
            runner.unload()
            var rows: [[Float]] = []
            for expected in [["decode_12"], ["prefill_12", "decode_12"]] {
                let (session, calls) = (Session(), Log<String>())
                session.listener = { call, _, _ in if call.package == "chunk_1.mlpackage" { calls.add(call.function) } }
                // Nothing suspends before the first step, so prefill cannot have arrived by then.
                try await session.start(prompt, on: runner)
                #expect(calls.values.starts(with: expected))
                rows.append(session.logits)
                _ = try await runner.prefill(of: runner.step(for: 12))
            }
            #expect(Array(runner.preparing.keys) == [26])
            await runner.preparing[26]?.value
            return (rows[0], rows[1])
        }
        #expect(worstError([early], [late]) < 0.005)
    }
}
