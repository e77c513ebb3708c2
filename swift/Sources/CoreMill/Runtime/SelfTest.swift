import Foundation

/// How near this device comes to the ids and logits that the bundle's self-test expects.
public struct SelfTestResult: Sendable, Codable {
    /// The RMS error of the top logits, for each probed token. It is infinite where a logit is not finite.
    /// There are none if the bundle stores no logits, as an embedder does.
    public let errors: [Double]
    /// The most that an error may be.
    public let tolerance: Double
    /// A sentence for each text or conversation that does not get Python's ids.
    public let promptFaults: [String]

    /// Creates a result, as for a preview or a test.
    public init(errors: [Double], tolerance: Double, promptFaults: [String] = []) {
        self.errors = errors
        self.tolerance = tolerance
        self.promptFaults = promptFaults
    }

    /// Whether every error is within the tolerance, and every prompt is right.
    public var passed: Bool { promptFaults.isEmpty && errors.allSatisfy { $0 <= tolerance } }
}

extension ModelBundle {
    /// Replays the probes that `coremill convert` stored, to show whether this device makes the right prompts and logits.
    public func selfTest() async throws -> SelfTestResult {
        if let routes = manifest.routes {
            var results: [SelfTestResult] = []
            for route in routes { results.append(try await model(of: route).selfTest()) }
            if let result = results.first(where: { !$0.passed }) ?? results.last { return result }
        }
        let promptFaults = try manifest.text.promptTest?.faults(of: neededTokenizer())
        guard let test = manifest.selfTest else {
            if let promptFaults { return SelfTestResult(errors: [], tolerance: .infinity, promptFaults: promptFaults) }
            throw CoreMillError.unsupported("This bundle has no self-test. Convert it with --self-test.")
        }
        let known = 0..<manifest.vocabulary
        guard test.ids.indices.contains(test.start), test.topIDs.count == test.ids.count - test.start,
            test.topIDs.map(\.count) == test.topLogits.map(\.count),
            test.topIDs.allSatisfy({ !$0.isEmpty && $0.allSatisfy(known.contains) })
        else { throw CoreMillError.damagedBundle("The self-test's expected logits do not fit its ids.") }

        return try await runner.perform { runner in
            var (session, errors) = (Session(), [Double]())
            try session.check(test.ids, on: runner)
            session.conditioning = try runner.silentEncoder()
            session.waitsForPrefill = true
            try await session.prefill(test.ids[..<test.start], on: runner)
            var isFull = false  // steps of one token alternate with full ones, as in a reply
            while errors.count < test.topIDs.count {
                let tokens = try test.ids[session.ids.count...].prefix(isFull ? session.capacity(on: runner) : 1)
                let later = try session.decode(tokens, rows: tokens.count, on: runner)
                for logits in [session.logits] + later {
                    let (best, expected) = (test.topIDs[errors.count], test.topLogits[errors.count])
                    let squares = zip(best, expected).map { pow(Double(logits[$0]) - Double($1), 2) }
                    let isFinite = logits.areAllBelow(.infinity, inMagnitude: true)
                    errors.append(isFinite ? (squares.reduce(0, +) / Double(squares.count)).squareRoot() : .infinity)
                }
                isFull.toggle()
            }
            return SelfTestResult(errors: errors, tolerance: test.tolerance, promptFaults: promptFaults ?? [])
        }
    }
}

extension Runner {
    /// Returns the encoder's results for inputs of zero, if the decoder has cross-attention. It is probed with those.
    fileprivate func silentEncoder() throws -> Conditioning {
        let inputs = try (manifest.plans["decode"]?.calls ?? []).flatMap { try manifest.function($0).inputs }
        guard inputs.contains(where: { if case .given = $0.role { true } else { false } }) else {
            return Conditioning()
        }
        var zeros: [String: [Float]] = [:]
        for port in try manifest.plan(named: "audio").calls.flatMap({ try manifest.function($0).inputs }) {
            if case .given(let key) = port.role {
                zeros[key] = Array(repeating: 0, count: elementCount(of: port.shape) ?? 0)
            }
        }
        return Conditioning(given: try run("audio", given: zeros).tensors)
    }
}
