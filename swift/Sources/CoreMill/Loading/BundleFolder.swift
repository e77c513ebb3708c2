import CryptoKit
import Foundation

/// A bundle's folder, with its manifest.
struct BundleFolder {
    let url: URL
    let manifest: Manifest

    init(_ url: URL) throws {
        let file = url.appendingPathComponent(Manifest.fileName)
        guard url.isFileURL, let json = try? Data(contentsOf: file) else {
            let cure =
                url.appendingPathComponent("meta.yaml").exists
                ? "For one in ANEMLL's format, `coremill upgrade` adds that file."
                : "Make one with `coremill convert`."
            throw CoreMillError.invalidInput("\(url.path) has no \(Manifest.fileName), so it is not a bundle. \(cure)")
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

    /// Returns where `coremill compile` leaves a package's compiled model.
    func compiledBeside(_ path: String) -> URL {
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

    /// Checks a package, and returns a hash of its program and weights.
    ///
    /// Its `Manifest.json` is left out, as Apple's tools rewrite that. An older bundle lists no hashes, so it is read.
    func key(ofPackage path: String) throws -> String {
        try check(path)
        let content = path + "/Data"
        var hashes = listedFiles(under: content).map { "\($0.key.dropFirst(content.count + 1)) \($0.value.sha256)" }
        if hashes.isEmpty {
            hashes = try url.appendingPathComponent(content).filesWithin.map {
                "\($0.path) \(try hash(of: content + "/" + $0.path))"
            }
        }
        guard !hashes.isEmpty else { throw CoreMillError.damagedBundle("\(url.path) lacks \(content).") }
        return SHA256.name(for: hashes.joined(separator: "\n"))
    }

    /// Returns a hash of the packages and tables, which is the same for bundles that compute the same KV cache.
    ///
    /// docs/reference/bundle-format.md defines it, and Python has it too.
    func contentHash() throws -> String {
        var lines: Set<String> = []
        for path in manifest.packages.map(\.path) + manifest.tables.values.compactMap(\.file) {
            var hashes = listedFiles(under: path).map { (name: $0.key, hash: $0.value.sha256) }
            if hashes.isEmpty {
                let within = url.appendingPathComponent(path).filesWithin.map { path + "/" + $0.path }
                hashes = try (within.isEmpty ? [path] : within).map { ($0, try hash(of: $0)) }
            }
            lines.formUnion(hashes.filter { $0.name != path + "/Manifest.json" }.map { "\($0.name) \($0.hash)\n" })
        }
        let sorted = lines.sorted { $0.utf8.lexicographicallyPrecedes($1.utf8) }
        return SHA256.hexadecimal(of: Data(sorted.joined().utf8))
    }

    /// Checks that a package's program and weights have the hashes that the manifest lists.
    func checkHashes(ofPackage path: String) throws {
        for (name, listed) in listedFiles(under: path + "/Data") where try hash(of: name) != listed.sha256 {
            throw CoreMillError.damagedBundle("\(name) in \(url.path) does not have the manifest's hash.")
        }
    }

    private func hash(of name: String) throws -> String {
        try translating(to: CoreMillError.damagedBundle, "Cannot read \(name) in \(url.path)") {
            try url.appendingPathComponent(name).sha256()
        }
    }
}
