import Foundation
import PythonBridge
import Synchronization

public enum MLComputeUnits: Int, Sendable {
    case cpuOnly, cpuAndGPU, all, cpuAndNeuralEngine
}

open class MLModelConfiguration: NSObject {
    open var computeUnits = MLComputeUnits.all
    open var functionName: String?
}

open class MLPredictionOptions: NSObject {
    open var outputBackings: [String: Any] = [:]
}

open class MLFeatureValue: NSObject {
    public let multiArrayValue: MLMultiArray?

    public init(multiArray: MLMultiArray) { multiArrayValue = multiArray }
}

public protocol MLFeatureProvider: AnyObject {
    var featureNames: Set<String> { get }

    func featureValue(for featureName: String) -> MLFeatureValue?
}

open class MLDictionaryFeatureProvider: NSObject, MLFeatureProvider {
    private let values: [String: MLFeatureValue]

    public init(dictionary: [String: Any]) throws {
        values = try dictionary.mapValues { value in
            guard let feature = value as? MLFeatureValue else { throw BridgeError("\(value) is no feature value.") }
            return feature
        }
    }

    public var featureNames: Set<String> { Set(values.keys) }

    public func featureValue(for featureName: String) -> MLFeatureValue? { values[featureName] }
}

public final class MLState: Sendable {
    let handle: PythonBridge.Handle?
    let isInUse = Atomic(false)

    init(_ handle: PythonBridge.Handle?) { self.handle = handle }

    public func withMultiArray<R>(for stateName: String, _ body: (MLMultiArray) throws -> R) rethrows -> R {
        let place: PythonBridge.Fields = ["state": handle?.number ?? 0, "name": stateName]
        guard let reply = try? PythonBridge.shared.call("read_state", place), let shape = reply.value as? [Int],
            let array = try? MLMultiArray(shape: shape.map { NSNumber(value: $0) }, dataType: .float16)
        else { fatalError("There is no state \(stateName).") }  // Core ML raises an exception
        array.dense = reply.payload
        defer { _ = try? PythonBridge.shared.call("write_state", place, payload: array.dense) }
        return try body(array)
    }
}

/// Not in Core ML: the state of the device, for tests.
public enum StandInDevice {
    /// While it is set, a prediction fails unless its model was loaded for the CPU alone, as iOS may make it.
    public static let isInBackground = Atomic(false)
}

/// Runs on coremill's `portable` engine, whatever the compute units.
open class MLModel: NSObject {
    private static let packageName = "source.mlpackage"
    private let handle: PythonBridge.Handle
    private let predictions = Atomic(0)
    private let computeUnits: MLComputeUnits

    public init(contentsOf url: URL, configuration: MLModelConfiguration) throws {
        let package = url.appendingPathComponent(Self.packageName)
        guard url.pathExtension == "mlmodelc", FileManager.default.fileExists(atPath: package.path) else {
            throw BridgeError("\(url.path) is not a compiled model.")
        }
        computeUnits = configuration.computeUnits
        handle = try .init("load_model", ["path": package.path, "function": configuration.functionName ?? NSNull()])
    }

    /// The result is in a temporary folder. It has the weights where Apple's has, and a copy of the package to run.
    open class func compileModel(at modelURL: URL) async throws -> URL {
        let files = FileManager.default
        let name = "\(modelURL.deletingPathExtension().lastPathComponent)_\(UUID().uuidString).mlmodelc"
        let compiled = files.temporaryDirectory.appendingPathComponent(name)
        let package = compiled.appendingPathComponent(packageName)
        try files.createDirectory(at: compiled.appendingPathComponent("weights"), withIntermediateDirectories: true)
        try files.copyItem(at: modelURL, to: package)
        let weights = package.appendingPathComponent("Data/com.apple.CoreML/weights/weight.bin")
        if files.fileExists(atPath: weights.path) {
            try files.linkItem(at: weights, to: compiled.appendingPathComponent("weights/weight.bin"))
        }
        return compiled
    }

    public func makeState() -> MLState { MLState(try? .init("make_state", ["model": handle.number])) }

    open func prediction(from input: any MLFeatureProvider, options: MLPredictionOptions) throws
        -> any MLFeatureProvider
    {
        try StandInClock.counting { try predict(input, nil, options) }
    }

    public func prediction(from input: any MLFeatureProvider, using state: MLState, options: MLPredictionOptions)
        throws -> any MLFeatureProvider
    {
        guard !state.isInUse.exchange(true, ordering: .acquiring) else {
            throw BridgeError("Two predictions on one state overlap.")
        }
        defer { state.isInUse.store(false, ordering: .releasing) }
        return try StandInClock.counting { try predict(input, state, options) }
    }

    // Apple has these overloads too, and an async caller gets them in place of those above.
    open func prediction(from input: any MLFeatureProvider, options: MLPredictionOptions = .init()) async throws
        -> any MLFeatureProvider
    {
        try predict(input, nil, options)
    }

    public func prediction(
        from input: any MLFeatureProvider, using state: MLState, options: MLPredictionOptions = .init()
    ) async throws -> any MLFeatureProvider {
        try { try prediction(from: input, using: state, options: options) }()
    }

    private func predict(_ input: any MLFeatureProvider, _ state: MLState?, _ options: MLPredictionOptions) throws
        -> any MLFeatureProvider
    {
        guard computeUnits == .cpuOnly || !StandInDevice.isInBackground.load(ordering: .relaxed) else {
            throw BridgeError("The device refuses work from the background.")
        }
        var (listed, payload) = ([PythonBridge.Fields](), Data())
        for name in input.featureNames {
            guard let array = input.featureValue(for: name)?.multiArrayValue else { continue }
            guard !options.outputBackings.values.contains(where: { $0 as? MLMultiArray === array }) else {
                throw BridgeError("The input \(name) is also the backing of an output.")
            }
            listed.append(["name": name, "type": array.dataType.rawValue, "shape": array.sizes])
            payload += array.dense
        }
        let arguments: PythonBridge.Fields = [
            "model": handle.number, "state": state?.handle?.number ?? NSNull(), "inputs": listed,
        ]
        let reply = try PythonBridge.shared.call("predict", arguments, payload: payload)
        let takesBackings = predictions.add(1, ordering: .relaxed).newValue % 3 != 0  // one is only a request
        var (outputs, offset) = ([String: Any](), 0)
        for output in reply.value as? [PythonBridge.Fields] ?? [] {
            guard let name = output["name"] as? String, let shape = output["shape"] as? [Int],
                let type = MLMultiArrayDataType(rawValue: output["type"] as? Int ?? 0)
            else { throw BridgeError("Python's reply is damaged.") }
            let backing = options.outputBackings[name] as? MLMultiArray
            if let backing, backing.sizes != shape || backing.dataType != type {
                throw BridgeError("The backing of \(name) does not have its shape and type.")
            }
            let array =
                try (takesBackings ? backing : nil)
                ?? MLMultiArray(shape: shape.map { NSNumber(value: $0) }, dataType: type)
            array.dense = reply.payload[offset..<offset + array.count * type.size]
            offset += array.count * type.size
            outputs[name] = MLFeatureValue(multiArray: array)
        }
        return try MLDictionaryFeatureProvider(dictionary: outputs)
    }
}
