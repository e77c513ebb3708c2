import Foundation
import Synchronization

/// What went wrong in Python, or in reaching it.
public struct BridgeError: LocalizedError {
    public let errorDescription: String?

    public init(_ message: String) { errorDescription = message }
}

/// The one Python process that does the stand-ins' work. `COREMILL_PYTHON` names its interpreter.
///
/// Tests that run many commands share a running server, and name its input's and output's descriptors in
/// `COREMILL_BRIDGE`, as starting Python takes longer than most of them do.
///
/// A message is a line of JSON, and then as many raw bytes as its `bytes` says.
public final class PythonBridge: @unchecked Sendable {
    public typealias Fields = [String: Any]

    public static let shared = PythonBridge()

    private let lock = NSLock()
    private var process: Process?
    private var ends: (requests: FileHandle, replies: FileHandle)?
    private var unread = Data()
    private let released = Mutex<[Int]>([])

    private func start() throws {
        signal(SIGPIPE, SIG_IGN)
        let inherited = ProcessInfo.processInfo.environment["COREMILL_BRIDGE"]?.split(separator: ",").compactMap {
            Int32($0)
        }
        if let inherited, inherited.count == 2 {
            ends = (FileHandle(fileDescriptor: inherited[0]), FileHandle(fileDescriptor: inherited[1]))
            return
        }
        let (requests, replies) = (Pipe(), Pipe())
        let python = ProcessInfo.processInfo.environment["COREMILL_PYTHON"] ?? "python3"
        let script = URL(fileURLWithPath: #filePath).deletingLastPathComponent().appendingPathComponent("server.py")
        let process = Process()
        process.executableURL = URL(fileURLWithPath: "/usr/bin/env")
        process.arguments = [python, script.path]
        process.standardInput = requests
        process.standardOutput = replies
        try process.run()
        self.process = process
        ends = (requests.fileHandleForWriting, replies.fileHandleForReading)
    }

    private func readMore() throws {
        let more = ends?.replies.availableData ?? Data()
        guard !more.isEmpty else {
            throw BridgeError("Python has ended. Set COREMILL_PYTHON to an interpreter that has coremill.")
        }
        unread.append(more)
    }

    private var lineLength: Int? {
        unread.withUnsafeBytes { bytes in
            bytes.baseAddress.flatMap { start in memchr(start, 10, bytes.count).map { UnsafeRawPointer($0) - start + 1 }
            }
        }
    }

    private func take(_ count: Int) throws -> Data {
        while unread.count < count { try readMore() }
        defer { unread = Data(unread.dropFirst(count)) }
        return Data(unread.prefix(count))
    }

    private func exchange(_ fields: Fields, _ payload: Data) throws -> (fields: Fields, payload: Data) {
        let handles = released.withLock { list in
            defer { list = [] }
            return list
        }
        let header = fields.merging(["bytes": payload.count, "release": handles]) { $1 }
        let message = try JSONSerialization.data(withJSONObject: header) + [10] + payload
        try? ends?.requests.write(contentsOf: message)  // a dead process shows in the read
        while lineLength == nil { try readMore() }
        let line = try take(lineLength ?? 0)
        let reply = try JSONSerialization.jsonObject(with: line) as? Fields ?? [:]
        return (reply, try take(reply["bytes"] as? Int ?? 0))
    }

    /// Calls the server's function `name`. While it runs, it may ask questions, which `answer` answers.
    @discardableResult
    public func call(
        _ name: String, _ arguments: Fields = [:], payload: Data = Data(), answer: ((Any) -> Fields)? = nil
    ) throws -> (value: Any, payload: Data) {
        lock.lock()
        defer { lock.unlock() }
        if ends == nil { try start() }
        var reply = try exchange(["call": name, "arguments": arguments], payload)
        while let question = reply.fields["question"], let answer {
            reply = try exchange(answer(question), Data())
        }
        if let message = reply.fields["error"] as? String { throw BridgeError(message) }
        return (reply.fields["value"] ?? NSNull(), reply.payload)
    }

    /// A Python object, which lives as long as this does.
    public final class Handle: Sendable {
        public let number: Int

        public init(_ name: String, _ arguments: Fields) throws {
            number = try PythonBridge.shared.call(name, arguments).value as? Int ?? 0
        }

        deinit { PythonBridge.shared.released.withLock { $0.append(number) } }
    }
}
