// What a bundle's tokenizer takes to load, and to encode some files. `benchmarks/swift_tokenizer.py` runs it.

import CoreMill
import Foundation

/// Reads a size of this process, such as "VmRSS", in megabytes.
func megabytes(_ name: String) throws -> Double {
    let lines = try String(contentsOfFile: "/proc/self/status", encoding: .utf8).split(separator: "\n")
    let kibibytes = lines.first { $0.hasPrefix(name) }.flatMap { Double(String($0.filter(\.isNumber))) }
    return (kibibytes ?? .nan) * 1024 / 1e6
}

/// Returns the result of some work, and the processor's time for it in seconds.
func timed<Value>(_ work: () throws -> Value) rethrows -> (value: Value, seconds: JSONValue) {
    let start = clock()
    let value = try work()
    return (value, .number(Double(clock() - start) / 1e6))
}

let before = try megabytes("VmRSS")
let loading = try timed {
    let tokenizer = try ModelBundle.loadTokenizer(contentsOf: URL(fileURLWithPath: CommandLine.arguments[1]))
    _ = try tokenizer.encode("Tables that are made at their first use count as loading: é.")
    return tokenizer
}
let peak = try megabytes("VmHWM") - before
var encodings: [JSONValue] = []
for path in CommandLine.arguments.dropFirst(2) {
    let text = try String(contentsOfFile: path, encoding: .utf8)
    let encoding = try timed { try loading.value.encode(text) }
    encodings.append(["tokens": .integer(encoding.value.count), "seconds": encoding.seconds])
}
print(["seconds": loading.seconds, "megabytes": .number(peak), "encodings": .array(encodings)] as JSONValue)
