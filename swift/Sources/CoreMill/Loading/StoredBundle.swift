import Foundation

/// What CoreMill keeps on this device for one bundle: its download, whole or partial, and its compiled models.
public struct StoredBundle: Sendable, Identifiable {
    /// The name under which it is stored.
    public let id: String
    /// The bundle's folder. One that was not downloaded may since have been moved or deleted.
    public let folder: URL
    private let storage: Storage

    /// Finds what is kept for the bundle in a folder.
    public init(folder: URL, in storage: URL = .coreMillStorage) {
        self.storage = Storage(storage)
        (id, self.folder) = (self.storage.name(of: folder), folder)
    }

    /// Finds what is kept for a repository.
    public init(_ repository: HubRepository, in storage: URL = .coreMillStorage) {
        self.init(folder: repository.folder(in: storage), in: storage)
    }

    private init(id: String, in storage: Storage) {
        let (record, download) = (storage.record(named: id), storage.download(named: id))
        let isDownload = record?.repository != nil || download.exists
        (self.id, self.storage) = (id, storage)
        folder = isDownload ? download : record.map { URL(fileURLWithPath: $0.path) } ?? download
    }

    /// Lists every bundle for which something is kept, also those whose download was cancelled.
    public static func all(in storage: URL = .coreMillStorage) -> [StoredBundle] {
        Storage(storage).names.map { StoredBundle(id: $0, in: Storage(storage)) }
    }

    /// The repository that it was downloaded from, without its token and endpoint.
    ///
    /// For a download that CoreMill 0.2.0 made, it is nil until that is next loaded.
    public var repository: HubRepository? {
        guard let parts = storage.record(named: id)?.repository, parts.count >= 2 else { return nil }
        return HubRepository(parts[0], revision: parts[1], subfolder: parts.dropFirst(2).first)
    }

    /// The folders that are kept for it. Bundles that have the same package share its compiled model.
    public var files: [URL] { storage.files(of: id) }

    /// The size of ``files``, in bytes.
    public var size: Int { Self.size(of: files) }

    /// The part of ``size`` that its compiled models take.
    public var compiledSize: Int { Self.size(of: storage.compiledModels(of: id)) }

    /// What its manifest says. It is nil while a first download is unfinished, or if the app's folder is gone.
    public var info: BundleInfo? { try? BundleInfo(contentsOf: folder) }

    private static func size(of folders: [URL]) -> Int {
        folders.flatMap { $0.filesWithin }.reduce(0) { $0 + ($1.url.size ?? 0) }
    }

    /// Deletes ``files``, but for what another bundle shares. A folder that the app supplied is never deleted.
    ///
    /// It waits for downloads that are running, so cancel this bundle's first.
    /// - Throws: ``CoreMillError/storage(_:)`` if the bundle is still loaded, or a file cannot be deleted.
    public func remove() async throws {
        try await HubRepository.turns.run {
            try Task.checkCancellation()
            try storage.remove(id)
        }
    }
}
