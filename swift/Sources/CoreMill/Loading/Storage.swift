import CoreML
import CryptoKit
import Foundation
import Synchronization

/// The folder that holds downloads and compiled models.
///
/// A compiled model is named after its package's content, so bundles share it or leave it alone. Each bundle has a
/// record of those that it needs, and one is deleted only when no record names it and no loaded bundle uses it.
struct Storage: Sendable {
    /// What is known of one bundle.
    struct Record: Codable, Equatable {
        /// Where it was last loaded from.
        var path: String
        /// The repository's id, revision and any subfolder, if it was downloaded.
        var repository: [String]?
        /// The keys of its compiled models, by route. The bundle itself is "".
        var models: [String: [String]] = [:]
    }

    /// Keeps a loaded bundle's files from being deleted, for as long as it lives.
    final class Lease: Sendable {
        let storage: String, name: String, keys: [String]

        init(storage: String, name: String, keys: [String]) {
            (self.storage, self.name, self.keys) = (storage, name, keys)
        }
    }

    private struct Held {
        weak var lease: Lease?
    }

    /// Its lock is also held while records are changed or files are deleted.
    private static let held = Mutex<[Held]>([])

    let url: URL

    init(_ url: URL) { self.url = url }

    private var compiled: URL { url.appendingPathComponent("compiled") }
    private var records: URL { url.appendingPathComponent("bundles") }
    private var downloads: URL { url.appendingPathComponent("downloads") }

    func download(named name: String) -> URL { downloads.appendingPathComponent(name) }

    /// Returns where a download's files wait until all of them have arrived.
    static func partial(of download: URL) -> URL { download.appendingPathExtension("partial") }

    /// Returns the name of a bundle's record. An app's folders move with each update, so their paths are no part of it.
    func name(of folder: URL) -> String {
        if folder.deletingLastPathComponent().plainPath == downloads.plainPath { return folder.lastPathComponent }
        let path = folder.plainPath
        for (label, base) in [("app", Bundle.main.bundleURL), ("home", URL(fileURLWithPath: NSHomeDirectory()))] {
            guard let app = Bundle.main.bundleIdentifier, path.hasPrefix(base.plainPath + "/") else { continue }
            return SHA256.name(for: "\(app) \(label) \(path.dropFirst(base.plainPath.count))")
        }
        return SHA256.name(for: path)
    }

    /// The names of the bundles that have a record or a download, whole or not.
    var names: [String] { Set((entries(of: records) + entries(of: downloads)).map(\.name)).sorted() }

    /// Lists what CoreMill wrote in a folder: each such name starts with a hash.
    private func entries(of folder: URL) -> [(name: String, url: URL)] {
        ((try? FileManager.default.contentsOfDirectory(atPath: folder.path)) ?? []).sorted()
            .filter { $0.hasMatch(of: #"\A[0-9a-f]{24}(\.|\z)"#) }
            .map { (String($0.prefix(24)), folder.appendingPathComponent($0)) }
    }

    private func recordFile(_ name: String) -> URL { records.appendingPathComponent(name + ".json") }

    func record(named name: String) -> Record? {
        try? JSONDecoder().decode(Record.self, from: Data(contentsOf: recordFile(name)))
    }

    private func keys(of name: String) -> [String] { record(named: name)?.models.values.flatMap { $0 } ?? [] }

    private func downloadedFiles(of name: String) -> [URL] {
        [download(named: name), Self.partial(of: download(named: name))].filter(\.exists)
    }

    /// Lists a bundle's download, its partial files and its compiled models.
    func files(of name: String) -> [URL] { downloadedFiles(of: name) + compiledModels(of: name) }

    func compiledModels(of name: String) -> [URL] {
        let keys = keys(of: name)
        return entries(of: compiled).filter { keys.contains($0.name) }.map(\.url)
    }

    /// Writes a record only if it changes, so a bundle that needs nothing here leaves nothing.
    private func changeRecord(of folder: URL, _ change: (inout Record) -> Void) throws {
        let name = name(of: folder)
        let old = record(named: name) ?? Record(path: folder.path)
        var new = old
        new.path = folder.path
        change(&new)
        guard new != old else { return }
        try translating(to: CoreMillError.storage, "Cannot write in \(url.path)") {
            try records.makeLastingFolder()
            try JSONEncoder().encode(new).write(to: recordFile(name), options: .atomic)
        }
    }

    /// Records which repository a download is of.
    func note(_ repository: HubRepository) throws {
        let parts = [repository.id, repository.revision] + (repository.subfolder.map { [$0] } ?? [])
        try Self.held.withLock { _ in try changeRecord(of: repository.folder(in: url)) { $0.repository = parts } }
    }

    /// Records the compiled models that a bundle needs now, and deletes those that nothing needs any more.
    /// - Parameters:
    ///   - keys: Those of the packages that have no compiled model beside them.
    ///   - folder: The bundle's folder.
    ///   - route: The route that the keys are of, or "" for the bundle itself.
    ///   - routes: The routes that the bundle itself has.
    /// - Returns: A lease, to be kept while the bundle is loaded.
    /// - Throws: ``CoreMillError/storage(_:)`` if the record cannot be written.
    func claim(_ keys: [String], for folder: URL, route: String = "", routes: [String] = []) throws -> Lease {
        let lease = Lease(storage: url.plainPath, name: name(of: folder), keys: keys)
        try Self.held.withLock { held in
            held = held.filter { $0.lease != nil } + [Held(lease: lease)]
            try changeRecord(of: folder) { record in
                if route.isEmpty { record.models = record.models.filter { routes.contains($0.key) } }
                record.models[route] = keys.isEmpty ? nil : keys.sorted()
            }
            try? sweep(sparing: leases(among: held))  // what cannot be deleted does not stop a load
        }
        return lease
    }

    /// Deletes a bundle's download, its record, and the compiled models that no other bundle needs.
    func remove(_ name: String) throws {
        try Self.held.withLock { held in
            let leases = leases(among: held)
            guard !leases.contains(where: { $0.name == name }) else {
                throw CoreMillError.storage(
                    "This bundle is loaded, so its files are in use. Release its ModelBundle, chats and streams first.")
            }
            try translating(to: CoreMillError.storage, "Cannot delete in \(url.path)") {
                // The manifest marks a whole copy, so it goes first.
                let marker = download(named: name).appendingPathComponent(Manifest.fileName)
                for file in [marker] + downloadedFiles(of: name) + [recordFile(name)] where file.exists {
                    try FileManager.default.removeItem(at: file)
                }
                try sweep(sparing: leases)
            }
        }
    }

    private func leases(among held: [Held]) -> [Lease] {
        let path = url.plainPath
        return held.compactMap(\.lease).filter { $0.storage == path }
    }

    private func sweep(sparing leases: [Lease]) throws {
        let present = entries(of: compiled)  // listed first, as another process writes its record before its models
        var needed = Set(leases.flatMap(\.keys))
        for name in names {
            if record(named: name)?.repository != nil && downloadedFiles(of: name).isEmpty {
                try FileManager.default.removeItem(at: recordFile(name))  // the app has deleted that download itself
            }
            needed.formUnion(keys(of: name))
        }
        for entry in present where !needed.contains(entry.name) { try FileManager.default.removeItem(at: entry.url) }
    }

    /// Returns the compiled model with this key, and first compiles the package at `path` if there is none.
    ///
    /// Core ML remembers its slow work for a device by the compiled model's path, so the path must last.
    func model(_ key: String, compiling path: String, of bundle: BundleFolder) async throws -> URL {
        let target = compiled.appendingPathComponent(key + ".mlmodelc")
        if target.exists { return target }
        try bundle.checkHashes(ofPackage: path)  // else a damaged copy would be kept under a sound one's key

        let fresh: URL
        do {
            fresh = try await MLModel.compileModel(at: bundle.url.appendingPathComponent(path))
        } catch {
            throw CoreMillError.coreML("Core ML could not compile \(path): \(error.descriptionWithCauses)")
        }
        let (files, arriving) = (FileManager.default, compiled.appendingPathComponent("\(key).\(UUID().uuidString)"))
        defer { for leftover in [fresh, arriving] { try? files.removeItem(at: leftover) } }
        try translating(to: CoreMillError.storage, "Cannot keep the compiled \(path) in \(url.path)") {
            try compiled.makeLastingFolder()
            try files.moveItem(at: fresh, to: arriving)  // between volumes this copies, so the name comes last
            do { try files.moveItem(at: arriving, to: target) } catch  where target.exists {}  // another was quicker
        }
        return target
    }
}
