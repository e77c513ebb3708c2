import CoreML
import CryptoKit
import Foundation

extension URL {
    /// The default folder for downloads and compiled models. It is in Application Support, which is never purged.
    public static var coreMillStorage: URL {
        let support = FileManager.default.urls(for: .applicationSupportDirectory, in: .userDomainMask).first
        return (support ?? FileManager.default.temporaryDirectory).appendingPathComponent("CoreMill")
    }

    var exists: Bool { FileManager.default.fileExists(atPath: path) }

    private var attributes: [FileAttributeKey: Any]? {
        try? FileManager.default.attributesOfItem(atPath: resolvingSymlinksInPath().path)
    }

    var size: Int? { (attributes?[.size] as? NSNumber)?.intValue }

    var modified: Date? { attributes?[.modificationDate] as? Date }

    /// Makes this folder. What is in it can be made or fetched again, so it is kept out of backups.
    func makeLastingFolder() throws {
        try FileManager.default.createDirectory(at: self, withIntermediateDirectories: true)
        #if canImport(Darwin)
            var (folder, values) = (self, URLResourceValues())
            values.isExcludedFromBackup = true
            try folder.setResourceValues(values)
        #endif
    }

    /// Hashes this file, and returns the digest in hexadecimal. It can be cancelled.
    func sha256() throws -> String {
        let file = try FileHandle(forReadingFrom: self)
        defer { try? file.close() }
        var (hash, isAtEnd) = (SHA256(), false)
        while !isAtEnd {
            try Task.checkCancellation()
            try autoreleasing {
                let piece = try file.read(upToCount: 1 << 20) ?? Data()
                hash.update(data: piece)
                isAtEnd = piece.isEmpty
            }
        }
        return hash.hexadecimal
    }
}

extension SHA256 {
    fileprivate var hexadecimal: String { finalize().map { String(format: "%02x", $0) }.joined() }

    static func name(for text: String) -> String {
        var hash = SHA256()
        hash.update(data: Data(text.utf8))
        return String(hash.hexadecimal.prefix(24))
    }
}

/// A bundle's folder, with its manifest.
struct BundleFolder {
    let url: URL
    let manifest: Manifest

    init(_ url: URL) throws {
        let file = url.appendingPathComponent(Manifest.fileName)
        guard url.isFileURL, let json = try? Data(contentsOf: file) else {
            throw CoreMillError.invalidInput(
                "\(url.path) has no \(Manifest.fileName), so it is not a bundle. Make one with `coremill convert`.")
        }
        (self.url, manifest) = (url, try Manifest(json: json, origin: file.path))
    }

    private func listedFiles(under path: String) -> [(key: String, value: Manifest.File)] {
        (manifest.files ?? [:]).filter { $0.key == path || $0.key.hasPrefix(path + "/") }.sorted { $0.key < $1.key }
    }

    /// Checks that the file or folder is there, and that each file has the size that the manifest lists.
    func check(_ path: String) throws {
        guard url.appendingPathComponent(path).exists else {
            throw CoreMillError.damagedBundle("\(url.path) lacks \(path).")
        }
        for (name, listed) in listedFiles(under: path) {
            let size = url.appendingPathComponent(name).size
            guard size == listed.size else {
                throw CoreMillError.damagedBundle(
                    "\(name) in \(url.path) has \(size ?? 0) bytes, but the manifest lists \(listed.size).")
            }
        }
    }

    private func compiledBeside(_ path: String) -> URL {
        url.appendingPathComponent(path).deletingPathExtension().appendingPathExtension("mlmodelc")
    }

    /// Finds a package's weights. If only its compiled form was shipped, the compiler must have left them unchanged.
    func weightFile(of path: String) throws -> URL {
        let name = path + "/Data/com.apple.CoreML/weights/weight.bin"
        guard !url.appendingPathComponent(name).exists, compiledBeside(path).exists else {
            try check(name)
            return url.appendingPathComponent(name)
        }
        let file = compiledBeside(path).appendingPathComponent("weights/weight.bin")
        guard let listed = manifest.files?[name], file.size == listed.size, try file.sha256() == listed.sha256 else {
            throw CoreMillError.unsupported(
                "The embeddings are read from the weights of \(path), and its compiled form holds other bytes. "
                    + "Ship that package too, or convert with --no-share-embeddings.")
        }
        return file
    }

    /// Finds the compiled model beside a package, or else compiles the package into `storage`.
    ///
    /// Core ML remembers its slow work for a device by the compiled model's path, so the path must last.
    func compiled(_ path: String, in storage: URL) async throws -> URL {
        let package = url.appendingPathComponent(path)
        if compiledBeside(path).exists { return compiledBeside(path) }
        try check(path)

        // An app's own folder moves with each update, so the place is named after what stays.
        let owner = [url.lastPathComponent, manifest.source?.model ?? "", path].joined(separator: "\n")
        let place = storage.appendingPathComponent("compiled").appendingPathComponent(SHA256.name(for: owner))
        let target = place.appendingPathComponent(SHA256.name(for: fingerprint(of: path)) + ".mlmodelc")
        if target.exists { return target }

        let fresh: URL
        do {
            fresh = try await MLModel.compileModel(at: package)
        } catch {
            throw CoreMillError.coreML("Core ML could not compile \(path): \(error.localizedDescription)")
        }
        let (files, arriving) = (FileManager.default, place.appendingPathComponent(UUID().uuidString))
        defer { for leftover in [fresh, arriving] { try? files.removeItem(at: leftover) } }
        try translating(to: CoreMillError.storage, "Cannot keep the compiled \(path) in \(storage.path)") {
            try place.makeLastingFolder()
            try files.moveItem(at: fresh, to: arriving)  // between volumes this copies, so the name comes last
            do { try files.moveItem(at: arriving, to: target) } catch  where target.exists {}  // another was quicker
        }
        let earlier = (try? files.contentsOfDirectory(atPath: place.path)) ?? []
        for name in earlier where name.hasSuffix(".mlmodelc") && name != target.lastPathComponent {
            try? files.removeItem(at: place.appendingPathComponent(name))
        }
        return target
    }

    /// Returns a text that changes with the package. An older manifest lists no hashes, and then sizes and dates serve.
    private func fingerprint(of path: String) -> String {
        let hashes = listedFiles(under: path).map(\.value.sha256)
        guard hashes.isEmpty else { return hashes.joined() }
        let package = url.appendingPathComponent(path)
        let names = (try? FileManager.default.subpathsOfDirectory(atPath: package.path)) ?? []
        return names.sorted().map(package.appendingPathComponent).map { file in
            "\(file.size ?? 0) \(file.modified?.timeIntervalSince1970 ?? 0)\n"
        }.joined()
    }
}
