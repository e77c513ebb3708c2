import CoreMill
import Foundation
import Observation

/// Runs the chat bundle's self-test and benchmark, for a report that can be shared.
@MainActor
@Observable
final class DeviceCheck {
    private(set) var report = ""
    private(set) var isRunning = false
    private let library: Library

    init(library: Library) { self.library = library }

    func run() async {
        guard !isRunning else { return }
        isRunning = true
        report = ProcessInfo.processInfo.operatingSystemVersionString + "\n"
        do {
            let bundle = try await library.bundle("chat")
            let test = try await bundle.selfTest()
            let worst = String(format: "%.3g of at most %.3g", test.errors.max() ?? 0, test.tolerance)
            report += "Self-test \(test.passed ? "passed" : "FAILED"): the worst error is \(worst).\n"
            report += test.promptFaults.map { $0 + "\n" }.joined()
            await bundle.unload()  // the benchmark loads a copy of its own
            let folder = library.url(of: "chat")
            report += try await SpeedReport.measure(contentsOf: folder, configuration: library.configuration).csv
        } catch {
            report += "Error: \(error.localizedDescription)\n"
        }
        isRunning = false
    }
}
