import CryptoKit
import Foundation

#if canImport(FoundationNetworking)
    import FoundationNetworking
#endif

/// A bundle on the Hugging Face hub, and its copy on this device.
public struct HubRepository: Sendable {
    /// The repository's id, such as `owner/name`.
    public var id: String
    /// A branch, a tag or a commit. Name a commit in an app that you ship, so that its model cannot change.
    public var revision: String
    /// The bundle's folder within the repository, if it is not the root.
    public var subfolder: String?
    /// The access token for a private or gated repository. It is sent to `endpoint` alone.
    public var token: String?
    /// The hub, or a server with the same paths.
    public var endpoint: URL

    /// Names a repository. Nothing is fetched yet.
    public init(
        _ id: String, revision: String = "main", subfolder: String? = nil, token: String? = nil,
        endpoint: URL = URL(string: "https://huggingface.co")!
    ) {
        (self.id, self.revision, self.subfolder, self.token, self.endpoint) = (id, revision, subfolder, token, endpoint)
    }

    /// Returns the folder of this device's copy. ``StoredBundle/remove()`` frees its space.
    public func folder(in storage: URL = .coreMillStorage) -> URL {
        let name = SHA256.name(for: [id, revision, subfolder ?? ""].joined(separator: "\n"))
        return Storage(storage).download(named: name)
    }

    /// Returns whether the copy is whole, so that loading needs no network.
    public func isDownloaded(in storage: URL = .coreMillStorage) -> Bool {
        folder(in: storage).appendingPathComponent(Manifest.fileName).exists
    }

    /// Brings the copy up to date, and gives its folder.
    ///
    /// Every file is checked against the manifest's hash. After an error or a cancellation, the next call goes on
    /// from the bytes that arrived. An earlier copy stays whole until all of the new one is here. When the hub
    /// asks to wait, a request is tried again up to three times.
    /// - Parameters:
    ///   - storage: The folder that holds downloads and compiled models.
    ///   - progress: Gets the share of the bytes that are here, on any thread.
    @discardableResult
    public func download(to storage: URL = .coreMillStorage, progress: @escaping @Sendable (Double) -> Void = { _ in })
        async throws -> URL
    {
        try checkID()
        return try await Self.turns.run { try await fetchAll(into: storage, progress: progress) }
    }

    /// Fetches only the manifest, and describes the bundle from it. Nothing is kept on the device.
    /// - Throws: ``CoreMillError``, or `CancellationError`.
    public func info() async throws -> BundleInfo {
        try checkID()
        let file = FileManager.default.temporaryDirectory.appendingPathComponent("CoreMill-\(UUID().uuidString).json")
        defer { try? FileManager.default.removeItem(at: file) }
        return BundleInfo(try await fetchManifest(to: file))
    }

    private func checkID() throws {
        let parts = id.components(separatedBy: "/")
        guard parts.count == 2, [id, revision, subfolder ?? "x"].allSatisfy(Manifest.staysInside) else {
            throw CoreMillError.invalidInput("\"\(id)\" at \"\(revision)\" is not a hub id such as owner/name.")
        }
    }

    private func fetchManifest(to file: URL) async throws -> Manifest {
        try await fetch(Manifest.fileName, to: file, limit: 1 << 26) { _ in }
        let json = try translating(to: CoreMillError.storage, "Cannot read \(file.path)") { try Data(contentsOf: file) }
        return try Manifest(json: json, origin: id)
    }

    /// How often a request is repeated when the hub asks to wait, and the most seconds that are waited each time.
    private static let (retries, longestWait) = (3, 300)

    /// Two downloads of one repository would write the same partial files, and a removal would delete them.
    static let turns = TaskQueue()

    private func fetchAll(into storage: URL, progress: @escaping @Sendable (Double) -> Void) async throws -> URL {
        try Task.checkCancellation()
        let folder = folder(in: storage)
        let (system, arriving) = (FileManager.default, Storage.partial(of: folder))
        func onDisk<Result>(_ work: () throws -> Result) throws -> Result {
            try translating(to: CoreMillError.storage, "Cannot write in \(folder.path)", work)
        }
        let newManifest = arriving.appendingPathComponent(Manifest.fileName)
        try onDisk { try arriving.makeLastingFolder() }
        try Storage(storage).note(self)
        try? system.removeItem(at: newManifest)
        let manifest = try await fetchManifest(to: newManifest)
        guard let files = manifest.files?.sorted(by: { $0.key < $1.key }), !files.isEmpty else {
            throw CoreMillError.unsupported(
                "The manifest of \(id) lists no files, so they cannot be checked. Convert the model again.")
        }

        let total = Double(max(1, files.reduce(0) { $0 + $1.value.size }))
        var (done, arrived) = (0, [(from: URL, to: URL)]())
        for (path, listed) in files {
            func isWhole(_ file: URL) throws -> Bool { try file.size == listed.size && file.sha256() == listed.sha256 }
            let target = folder.appendingPathComponent(path)
            if try !onDisk({ try isWhole(target) }) {
                let partial = arriving.appendingPathComponent(SHA256.name(for: path + listed.sha256))
                if !partial.exists || partial.size ?? 0 < listed.size {
                    try await fetch(path, to: partial, limit: listed.size) { [done] in
                        progress(Double(done + $0) / total)
                    }
                }
                guard partial.size ?? 0 >= listed.size else {
                    throw CoreMillError.download("\(path) of \(id) ended early. Try again.")
                }
                guard try onDisk({ try isWhole(partial) }) else {
                    try? system.removeItem(at: partial)
                    throw CoreMillError.download("\(path) of \(id) does not have the manifest's hash. Try again.")
                }
                arrived.append((partial, target))
            }
            done += listed.size
            progress(Double(done) / total)
        }

        // The manifest marks a whole copy, so the old one goes first and the new one comes last.
        let marker = folder.appendingPathComponent(Manifest.fileName)
        let earlier = (try? BundleFolder(folder))?.manifest.files ?? [:]
        try? system.removeItem(at: marker)
        for path in earlier.keys where manifest.files?[path] == nil {
            try? system.removeItem(at: folder.appendingPathComponent(path))
        }
        try onDisk {
            try folder.makeLastingFolder()
            for (source, target) in arrived + [(newManifest, marker)] {
                try system.createDirectory(at: target.deletingLastPathComponent(), withIntermediateDirectories: true)
                try? system.removeItem(at: target)
                try system.moveItem(at: source, to: target)
            }
            try system.removeItem(at: arriving)
        }
        return folder
    }

    private func fetch(_ path: String, to file: URL, limit: Int, progress: @escaping @Sendable (Int) -> Void)
        async throws
    {
        let plain = CharacterSet(charactersIn: "-._~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz")
        let inRepository = (subfolder.map { $0 + "/" } ?? "") + path
        let segments =
            id.components(separatedBy: "/") + ["resolve", revision] + inRepository.components(separatedBy: "/")
        let base = endpoint.absoluteString.hasSuffix("/") ? endpoint.absoluteString : endpoint.absoluteString + "/"
        let escaped = segments.map { $0.addingPercentEncoding(withAllowedCharacters: plain) ?? $0 }
        guard let url = URL(string: base + escaped.joined(separator: "/")) else {
            throw CoreMillError.invalidInput("\(endpoint) is not the address of a hub.")
        }
        for attempt in 0... {
            do {
                return try await Transfer(url, token: token, to: file, limit: limit, progress: progress).run()
            } catch let refusal as Transfer.RateLimit {
                let seconds = max(0, refusal.seconds ?? 1 << attempt)
                guard attempt < Self.retries, seconds <= Self.longestWait else {
                    throw CoreMillError.download("The hub answered 429 for \(id): too many requests. Try again later.")
                }
                try await Task.sleep(for: .seconds(seconds))
            }
        }
    }
}
