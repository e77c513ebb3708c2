import CoreMill
import Foundation

/// The app's bundles. Each is loaded at its first use, and then shared.
@MainActor
final class Library {
    let configuration: ModelBundle.Configuration
    private let folder: URL
    private var loads: [String: Task<ModelBundle, any Error>] = [:]

    init(folder: URL, configuration: ModelBundle.Configuration = .init()) {
        self.folder = folder
        self.configuration = configuration
    }

    func url(of name: String) -> URL { folder.appending(path: name) }

    func bundle(_ name: String) async throws -> ModelBundle {
        let load =
            loads[name] ?? Task { try await ModelBundle.load(contentsOf: url(of: name), configuration: configuration) }
        loads[name] = load
        do {
            return try await load.value
        } catch {
            loads[name] = nil  // so that the next use tries again
            throw error
        }
    }
}
