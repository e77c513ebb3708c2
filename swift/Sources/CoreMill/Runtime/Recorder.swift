import Foundation

/// Saves calls in the format that `coremill diagnose` reads: docs/reference/writing-a-host.md specifies it.
final class Recorder {
    struct Index: Encodable {
        /// A text, messages or audio.
        struct Prompt: Encodable {
            struct Turn: Encodable {
                let role: String
                let content: [[String: String]]
            }

            var text: String?
            var raw: Bool?
            var system: String?
            var messages: [Turn]?
            var audio: String?
            var language: String?
        }

        struct Call: Encodable {
            let package: String
            let function: String
            let inputs: [String: String]
            let outputs: [String: String]
        }

        var formatVersion = 1
        let engine = "CoreMill"
        var prompt: Prompt?
        var promptIDs: [Int] = []
        var tokens: [Int] = []
        var logits: [String] = []
        var calls: [Call] = []

        enum CodingKeys: String, CodingKey {
            case engine, prompt, tokens, logits, calls
            case formatVersion = "format_version"
            case promptIDs = "prompt_ids"
        }
    }

    var index = Index()
    private let folder: URL
    private var count = 0
    /// An encoder's results go into every step, and are saved once.
    private var given: [ObjectIdentifier: (array: AnyObject, file: String)] = [:]
    private let manifest: Manifest

    init(folder: URL, for manifest: Manifest) throws {
        guard (try? FileManager.default.contentsOfDirectory(atPath: folder.path))?.isEmpty ?? true else {
            throw CoreMillError.invalidInput("\(folder.path) is not empty. Choose a new folder for the recording.")
        }
        (self.folder, self.manifest) = (folder, manifest)
    }

    func add(_ call: Manifest.Call, inputs: [String: Tensor], outputs: [String: Tensor]) throws {
        let made = try outputs.mapValues { try save($0.floats, shape: $0.shape) }
        for port in try manifest.function(call).outputs {
            guard case .result = port.role, let array = outputs[port.name]?.array, let file = made[port.name],
                manifest.plans["audio"]?.calls.contains(call) == true
            else { continue }
            given[ObjectIdentifier(array)] = (array, file)
        }
        let sent = try inputs.mapValues {
            try given[ObjectIdentifier($0.array)]?.file ?? save($0.floats, shape: $0.shape)
        }
        index.calls.append(.init(package: call.package, function: call.function, inputs: sent, outputs: made))
    }

    /// Where the format has no words for a prompt, its ids stand alone.
    func describe(_ prompt: Prompt) throws {
        switch prompt {
        case .raw(let text): index.prompt = .init(text: text, raw: true)
        case .messages(let all)
        where [[.user], [.system, .user]].contains(all.map(\.role)) && all.allSatisfy(\.pictures.isEmpty):
            index.prompt = .init(text: all.last?.content, system: all.dropLast().first?.content)
        case .messages(let all) where all.allSatisfy({ $0.json.members?.count == 2 }):
            let turns = try all.map { message in
                let files = try message.pictures.map {
                    try save($0.rgb.map(Float.init), shape: [$0.height, $0.width, 3])
                }
                let parts = files.map { ["type": "image", "image": $0] } + [["type": "text", "text": message.content]]
                return Index.Prompt.Turn(role: message.role.rawValue, content: parts)
            }
            (index.prompt, index.formatVersion) = (.init(messages: turns), 2)
        default: break
        }
    }

    func describe(_ samples: [Float], language: String?) throws {
        index.prompt = .init(audio: try save(samples, shape: [samples.count]), language: language)
        index.formatVersion = 2
    }

    func add(logits: [Float]) throws { index.logits.append(try save(logits, shape: [logits.count])) }

    func finish() throws { try write(JSONEncoder().encode(index), to: "index.json") }

    /// As a .npy file, whose values start at a multiple of 64 bytes.
    private func save(_ values: [Float], shape: [Int]) throws -> String {
        var header = "{'descr': '<f4', 'fortran_order': False, 'shape': (\(shape.map { "\($0)," }.joined()))}"
        header += String(repeating: " ", count: 63 - (10 + header.utf8.count) % 64) + "\n"
        var data = Data([0x93] + "NUMPY".utf8)
        data.append(contentsOf: [1, 0, UInt8(header.utf8.count & 0xff), UInt8(header.utf8.count >> 8 & 0xff)])
        data.append(contentsOf: header.utf8)
        values.withUnsafeBytes { data.append(contentsOf: $0) }
        count += 1
        try write(data, to: "\(count).npy")
        return "\(count).npy"
    }

    private func write(_ data: Data, to name: String) throws {
        try translating(to: CoreMillError.storage, "Cannot write in \(folder.path)") {
            try FileManager.default.createDirectory(at: folder, withIntermediateDirectories: true)
            try data.write(to: folder.appendingPathComponent(name))
        }
    }
}
