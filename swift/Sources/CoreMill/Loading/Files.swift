import CryptoKit
import Foundation

extension URL {
    /// The default folder for downloads and compiled models. It is in Application Support, which is never purged.
    public static var coreMillStorage: URL {
        let support = FileManager.default.urls(for: .applicationSupportDirectory, in: .userDomainMask).first
        return (support ?? FileManager.default.temporaryDirectory).appendingPathComponent("CoreMill")
    }

    var exists: Bool { FileManager.default.fileExists(atPath: path) }

    /// The path with links and dots resolved, for comparing.
    var plainPath: String { standardizedFileURL.resolvingSymlinksInPath().path }

    // No date is read here or elsewhere, as an app would have to declare that in its privacy manifest.
    private var attributes: [FileAttributeKey: Any]? { try? FileManager.default.attributesOfItem(atPath: plainPath) }

    var size: Int? { (attributes?[.size] as? NSNumber)?.intValue }

    /// The files in this folder at any depth, in the order of their paths within it.
    var filesWithin: [(path: String, url: URL)] {
        ((try? FileManager.default.subpathsOfDirectory(atPath: plainPath)) ?? []).sorted()
            .map { (path: $0, url: appendingPathComponent($0)) }
            .filter { $0.url.attributes?[.type] as? FileAttributeType == .typeRegular }
    }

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

    static func hexadecimal(of data: Data) -> String {
        var hash = SHA256()
        for start in stride(from: 0, to: data.count, by: 1 << 20) {
            hash.update(data: data.dropFirst(start).prefix(1 << 20))
        }
        return hash.hexadecimal
    }

    static func name(for text: String) -> String { String(hexadecimal(of: Data(text.utf8)).prefix(24)) }
}
