// What the host takes for a token, without the stand-in's own time. `benchmarks/swift_host.py` runs it.

import CoreML
import CoreMill
import Foundation
import Synchronization

/// Gives every row of a random model a text, at no cost.
struct Digits: TextTokenizer {
    func encode(_ text: String) -> [Int] { [] }
    func encode(_ messages: [Message], tools: [Tool], variables: [String: JSONValue]) -> [Int] { [] }
    func encodeAsText(_ text: String) -> [Int] { [] }
    func id(of token: String) -> Int? { nil }
    func decode(_ ids: [Int]) -> String { ids.map { " \($0)" }.joined() }
    func kind(of id: Int) -> TokenKind? { .text }
}

func residentMiB() -> Double {
    let fields = (try? String(contentsOfFile: "/proc/self/statm", encoding: .utf8))?.split(separator: " ")
    return (Double(fields?[1] ?? "") ?? .nan) * Double(getpagesize()) / 0x1p20
}

/// The time from one token's scores to the next's.
final class Laps: Sendable {
    private let marks = Mutex<[Duration]>([])
    private let start = ContinuousClock.now

    func mark() { marks.withLock { $0.append(ContinuousClock.now - start - StandInClock.elapsed) } }

    var milliseconds: [Double] { marks.withLock { zip($0, $0.dropFirst()).map { ($1 - $0) / .milliseconds(1) } } }
}

let (folder, storage, wanted) = (CommandLine.arguments[1], CommandLine.arguments[2], Int(CommandLine.arguments[3]) ?? 0)
var configuration = ModelBundle.Configuration(storage: URL(fileURLWithPath: storage), tokenizer: Digits())
configuration.loadsInBackground = false
let bundle = try await ModelBundle.load(contentsOf: URL(fileURLWithPath: folder), configuration: configuration)
let ways = [("greedy", GenerationOptions()), ("top-p", GenerationOptions(temperature: 0.8, topP: 0.9, seed: 1))]
var (times, memory, made) = ([String: [Double]](), [JSONValue](), 0)

// Each reply fills the second half of the context, or less. The two ways take turns.
let length = min(wanted / 10 + 1, bundle.contextLength / 2)
for round in 0..<10 {
    var (name, options) = ways[round % 2]
    let laps = Laps()
    (options.endIDs, options.logitProcessors) = ([], [{ _, _ in laps.mark() }])
    let prompt = Prompt.tokens(Array(1...bundle.contextLength - length + 1))
    made += try await bundle.generate(prompt, options: options).tokens.count
    times[name, default: []] += laps.milliseconds
    memory.append([.integer(made), .number(residentMiB())])
}
let report = ways.map { (key: $0.0, value: JSONValue.array(times[$0.0, default: []].map(JSONValue.number))) }
print(JSONValue.object(report + [("memory", .array(memory))]))
