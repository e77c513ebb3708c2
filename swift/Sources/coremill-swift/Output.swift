import CoreMill
import Foundation

/// A command's output file, which is written without harm to what the user already has.
struct Output {
    private static let manifests = ["coremill.json", "meta.yaml"]
    private static let scratchMark = ".coremill-swift-"

    private let path: String
    /// The file that any links lead to.
    private let real: URL

    /// Refuses an output that would replace one of the `inputs` or a file of a bundle. Make it before the work.
    init(_ path: String, inputs: [String]) throws {
        self.path = path
        real = Self.resolved(path)
        guard let own = Self.status(of: path) else { return }
        let cause: String
        if own.st_mode & S_IFMT == S_IFDIR {
            cause = "is a folder"
        } else if access(path, W_OK) != 0 {
            cause = "is read-only"
        } else if inputs.compactMap(Self.status).contains(where: { ($0.st_dev, $0.st_ino) == (own.st_dev, own.st_ino) })
        {
            cause = "is also an input, which would be lost"
        } else if [URL(fileURLWithPath: path), real].contains(where: Self.isPartOfModel) {
            cause = "belongs to a bundle, which would be damaged"
        } else {
            return
        }
        throw CoreMillError.invalidInput("\(path) \(cause). Choose another output.")
    }

    private static func status(of path: String) -> stat? {
        var status = stat()
        return stat(path, &status) == 0 ? status : nil
    }

    /// Follows links, also to a file that is not there yet.
    private static func resolved(_ path: String) -> URL {
        var url = URL(fileURLWithPath: path)
        for _ in 0..<40 {
            guard let target = try? FileManager.default.destinationOfSymbolicLink(atPath: url.path) else { break }
            let folder = url.deletingLastPathComponent().resolvingSymlinksInPath()
            url = URL(fileURLWithPath: target.hasPrefix("/") ? target : folder.path + "/" + target)
        }
        return url.resolvingSymlinksInPath()
    }

    private static func isPartOfModel(_ file: URL) -> Bool {
        let parts = file.standardizedFileURL.pathComponents
        return parts.indices.dropFirst().contains { depth in
            let folder = URL(fileURLWithPath: parts[..<depth].joined(separator: "/"))
            let name = parts[depth...].joined(separator: "/")
            if ["mlpackage", "mlmodelc"].contains(folder.pathExtension) || manifests.contains(name) { return true }
            guard let json = try? Data(contentsOf: folder.appendingPathComponent(manifests[0])),
                let manifest = try? JSONSerialization.jsonObject(with: json) as? [String: Any]
            else { return false }
            // Early bundles list no files.
            let isUsual = ["tokenizer.json", "config.json", "speakers.json", ".safetensors"].contains(
                where: name.hasSuffix)
            return (manifest["files"] as? [String: Any])?[name] != nil || isUsual && depth == parts.count - 1
        }
    }

    /// Writes the file. An earlier one stays until the new one is whole, and passes on its mode, owner and other names.
    func write(_ data: Data) throws {
        do {
            try replace(with: data)
        } catch {
            throw CoreMillError.storage("Cannot write \(path): \(error.localizedDescription) Choose another output.")
        }
    }

    private func replace(with data: Data) throws {
        let earlier = Self.status(of: path)
        if let earlier, earlier.st_mode & S_IFMT != S_IFREG {  // such as a pipe
            return try FileHandle(forWritingTo: URL(fileURLWithPath: path)).write(contentsOf: data)
        }
        let folder = real.deletingLastPathComponent()
        try FileManager.default.createDirectory(at: folder, withIntermediateDirectories: true)
        Self.clearAbandoned(in: folder)
        let scratch = folder.appendingPathComponent("\(Self.scratchMark)\(UUID().uuidString).tmp").path
        let descriptor = try Self.checked(open(scratch, O_WRONLY | O_CREAT | O_EXCL, earlier == nil ? 0o666 : 0o600))
        defer {
            unlink(scratch)
            close(descriptor)
        }
        flock(descriptor, LOCK_EX)
        try FileHandle(fileDescriptor: descriptor).write(contentsOf: data)
        if let earlier {
            // A rename would part the file from its hard links. The scratch file has shown that the data has room.
            if earlier.st_nlink > 1 {
                let file = try FileHandle(forWritingTo: real)
                try file.write(contentsOf: data)
                return try file.truncate(atOffset: UInt64(data.count))
            }
            _ = fchown(descriptor, earlier.st_uid, earlier.st_gid)  // not every user may
            try Self.checked(fchmod(descriptor, earlier.st_mode & 0o7777))
        }
        try Self.checked(rename(scratch, real.path))
    }

    /// Deletes the partial files of runs that were killed. A live run holds a lock on its own.
    private static func clearAbandoned(in folder: URL) {
        let names = (try? FileManager.default.contentsOfDirectory(atPath: folder.path)) ?? []
        for name in names where name.hasPrefix(scratchMark) && name.hasSuffix(".tmp") {
            let path = folder.appendingPathComponent(name).path
            guard let descriptor = try? checked(open(path, O_RDONLY | O_NONBLOCK)) else { continue }
            if flock(descriptor, LOCK_EX | LOCK_NB) == 0 { unlink(path) }
            close(descriptor)
        }
    }

    /// Turns a system call's failure into an error.
    @discardableResult
    private static func checked(_ result: Int32) throws -> Int32 {
        guard result >= 0 else { throw CoreMillError.storage(String(cString: strerror(errno)) + ".") }
        return result
    }
}
