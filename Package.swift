// swift-tools-version: 6.0

import PackageDescription

#if os(Linux)
    // Linux has none of Apple's frameworks. There, modules of the same names pass the work to Python's coremill,
    // so that the library compiles unchanged and can be tested.
    let packages: [Package.Dependency] = []
    let imports: [Target.Dependency] = ["Compression", "CoreML", "CryptoKit", "Jinja"]
    let bridgeImports: [Target.Dependency] = ["FoundationModels"]
    let linuxOnly: [Target] = [
        .target(name: "PythonBridge", path: "swift/StandIns/PythonBridge", exclude: ["server.py", "swift_jinja.py"]),
        .target(name: "Compression", dependencies: ["PythonBridge"], path: "swift/StandIns/Compression"),
        .target(name: "CoreML", dependencies: ["PythonBridge"], path: "swift/StandIns/CoreML"),
        .target(name: "CryptoKit", path: "swift/StandIns/CryptoKit"),
        .target(name: "FoundationModels", path: "swift/StandIns/FoundationModels"),
        .target(name: "Jinja", dependencies: ["PythonBridge"], path: "swift/StandIns/Jinja"),
        .executableTarget(name: "host-benchmark", dependencies: ["CoreMill"], path: "swift/Benchmark"),
        .executableTarget(name: "schema-benchmark", dependencies: ["CoreMill"], path: "swift/SchemaBenchmark"),
        .executableTarget(name: "tokenizer-benchmark", dependencies: ["CoreMill"], path: "swift/TokenizerBenchmark"),
    ]
#else
    let packages: [Package.Dependency] = [
        .package(url: "https://github.com/huggingface/swift-jinja.git", from: "2.4.2")
    ]
    let imports: [Target.Dependency] = [.product(name: "Jinja", package: "swift-jinja")]
    let bridgeImports: [Target.Dependency] = []
    let linuxOnly: [Target] = []
#endif

let package = Package(
    name: "coremill",
    platforms: [.iOS(.v18), .macOS(.v15)],
    products: [
        .library(name: "CoreMill", targets: ["CoreMill"]),
        .library(name: "CoreMillFoundationModels", targets: ["CoreMillFoundationModels"]),
        .executable(name: "coremill-swift", targets: ["coremill-swift"]),
    ],
    dependencies: packages,
    targets: linuxOnly + [
        .target(
            name: "CoreMill", dependencies: imports, path: "swift/Sources/CoreMill",
            resources: [.copy("Transcription/ShippedDetector")]),
        .target(
            name: "CoreMillFoundationModels", dependencies: ["CoreMill"] + bridgeImports,
            path: "swift/Sources/CoreMillFoundationModels"),
        .executableTarget(name: "coremill-swift", dependencies: ["CoreMill"], path: "swift/Sources/coremill-swift"),
        .testTarget(
            name: "CoreMillTests", dependencies: ["CoreMill", "CoreMillFoundationModels"],
            path: "swift/Tests/CoreMillTests"),
    ]
)
