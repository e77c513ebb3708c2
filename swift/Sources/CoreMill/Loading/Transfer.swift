import Foundation

#if canImport(FoundationNetworking)
    import FoundationNetworking
#endif

/// One GET that adds to a file, from where an earlier one stopped.
final class Transfer: NSObject, URLSessionDataDelegate, @unchecked Sendable {
    /// The hub's answer that there were too many requests, and the seconds to wait if it says.
    struct RateLimit: Error {
        let seconds: Int?

        init(_ response: HTTPURLResponse) {
            let reset = response.value(forHTTPHeaderField: "RateLimit")?.pieces(around: #"\bt=(\d+)"#)[0].groups.last
            seconds = (response.value(forHTTPHeaderField: "Retry-After") ?? reset).flatMap { Int($0) }
        }
    }

    private let url: URL
    private let token: String?
    private let destination: URL
    private let limit: Int
    private let progress: @Sendable (Int) -> Void
    // After `run` starts the task, only the session's serial queue uses these.
    private var file: FileHandle?
    private var size: Int
    private var failure: (any Error)?
    private let ended = AsyncStream.makeStream(of: (any Error)?.self)

    /// `progress` gets the file's size, which may not pass `limit`.
    init(_ url: URL, token: String?, to destination: URL, limit: Int, progress: @escaping @Sendable (Int) -> Void) {
        (self.url, self.token, self.destination, self.limit, self.progress) = (url, token, destination, limit, progress)
        size = destination.size ?? 0
    }

    private func request(for target: URL) -> URLRequest {
        var request = URLRequest(url: target, cachePolicy: .reloadIgnoringLocalCacheData)
        request.setValue("identity", forHTTPHeaderField: "Accept-Encoding")  // a range counts the stored bytes
        if size > 0 { request.setValue("bytes=\(size)-", forHTTPHeaderField: "Range") }
        // Large files are redirected to another server, which must not see the token.
        if let token, (target.scheme, target.host, target.port ?? 0) == (url.scheme, url.host, url.port ?? 0) {
            request.setValue("Bearer \(token)", forHTTPHeaderField: "Authorization")
        }
        return request
    }

    func run() async throws {
        let session = URLSession(configuration: .ephemeral, delegate: self, delegateQueue: nil)
        defer { session.finishTasksAndInvalidate() }
        let task = session.dataTask(with: request(for: url))
        // Not cancelled itself, so that the file is closed before anyone can open it again.
        let ending = Task { await ended.stream.first { _ in true } ?? nil }
        task.resume()
        let error = await withTaskCancellationHandler {
            await ending.value
        } onCancel: {
            task.cancel()
        }
        try Task.checkCancellation()
        if let limit = error as? RateLimit { throw limit }
        if let error {
            throw error as? CoreMillError
                ?? .download("Cannot fetch \(url.absoluteString): \(error.localizedDescription) Try again.")
        }
    }

    func urlSession(
        _ session: URLSession, task: URLSessionTask, willPerformHTTPRedirection response: HTTPURLResponse,
        newRequest: URLRequest, completionHandler: @escaping @Sendable (URLRequest?) -> Void
    ) {
        completionHandler(newRequest.url.map(request(for:)))
    }

    private func rateLimit(of task: URLSessionTask) -> RateLimit? {
        (task.response as? HTTPURLResponse).flatMap { $0.statusCode == 429 ? RateLimit($0) : nil }
    }

    /// A server that ignores the range sends the whole file.
    private func open(for response: URLResponse?) throws -> FileHandle {
        if let file { return file }
        let status = (response as? HTTPURLResponse)?.statusCode ?? 0
        guard status == 200 || status == 206 else {
            let cure = [401, 403].contains(status) ? "the id, and the token for a private or gated one" : "the id"
            throw CoreMillError.download("The hub answered \(status) for \(url.absoluteString). Check \(cure).")
        }
        if status == 200 || size == 0 {
            try Data().write(to: destination)
            size = 0
        }
        let opened = try FileHandle(forWritingTo: destination)
        try opened.seekToEnd()
        file = opened
        return opened
    }

    func urlSession(_ session: URLSession, dataTask: URLSessionDataTask, didReceive data: Data) {
        guard failure == nil, rateLimit(of: dataTask) == nil else { return }
        do {
            try translating(to: CoreMillError.storage, "Cannot write \(destination.path)") {
                let file = try open(for: dataTask.response)
                guard size + data.count <= limit else {
                    throw CoreMillError.download("\(url.absoluteString) is longer than the manifest says.")
                }
                try file.write(contentsOf: data)
            }
            size += data.count
            progress(size)
        } catch {
            failure = error
            dataTask.cancel()
        }
    }

    func urlSession(_ session: URLSession, task: URLSessionTask, didCompleteWithError error: (any Error)?) {
        if let limit = rateLimit(of: task) { failure = limit }
        if error == nil && failure == nil {
            do { _ = try open(for: task.response) } catch { failure = error }  // for a reply with no body
        }
        try? file?.close()
        ended.continuation.yield(failure ?? error)
    }
}
