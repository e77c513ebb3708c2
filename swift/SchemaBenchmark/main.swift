// What the host takes for each token of a document, with and without its schema. `benchmarks/swift_schemas.py` runs it.

import CoreML
import CoreMill
import Foundation
import Synchronization

struct Case: Decodable {
    let schema: JSONSchema
    let ids: [Int]
}

/// The times at which each token's scores arrived, without the stand-in's own time.
final class Marks: Sendable {
    let times = Mutex<[Duration]>([])
}

let paths = CommandLine.arguments.dropFirst().map { URL(fileURLWithPath: $0) }
let bundle = try await ModelBundle.load(contentsOf: paths[0], configuration: .init(storage: paths[1]))

/// Makes the model write `ids`, and returns the milliseconds from each token's scores to the next's.
func write(_ ids: [Int], under schema: JSONSchema?) async throws -> [Double] {
    let (marks, start) = (Marks(), ContinuousClock.now)
    var options = GenerationOptions(jsonSchema: schema)
    (options.endIDs, options.speculates) = ([ids[ids.count - 1]], false)
    options.logitProcessors.append { scores, tokens in
        scores[ids[tokens.count]] = 1e4
        marks.times.withLock { $0.append(ContinuousClock.now - start - StandInClock.elapsed) }
    }
    guard try await bundle.generate(.tokens([1]), options: options).tokens == ids else {
        throw CoreMillError.invalidInput("The schema does not allow its document.")
    }
    return marks.times.withLock { zip($0, $0.dropFirst()).map { ($1 - $0) / .milliseconds(1) } }
}

var (held, free) = ([Double](), [Double]())
let before = clock()
_ = try await bundle.generate(.tokens([1]), options: .init(maxTokens: 1, jsonSchema: .null))
let indexing = Double(clock() - before) / 1e6
for each in try JSONDecoder().decode([Case].self, from: Data(contentsOf: paths[2])) {
    held += try await write(each.ids, under: each.schema)
    free += try await write(each.ids, under: nil)
}
print(try JSONValue(encoding: ["indexing": [indexing], "held": held, "free": free]))
