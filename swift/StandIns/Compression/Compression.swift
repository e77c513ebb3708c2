// A stand-in for the one call of Apple's Compression that CoreMill makes. Its names are C's.
// swift-format-ignore-file

import PythonBridge

public struct compression_algorithm: Sendable {}

public let COMPRESSION_ZLIB = compression_algorithm()

/// Gives the size of the raw deflate stream, at the level that Apple's documentation names. It writes no bytes.
public func compression_encode_buffer(
    _ dst_buffer: UnsafeMutablePointer<UInt8>, _ dst_size: Int, _ src_buffer: UnsafePointer<UInt8>, _ src_size: Int,
    _ scratch_buffer: UnsafeMutableRawPointer?, _ algorithm: compression_algorithm
) -> Int {
    let bytes = UnsafeBufferPointer(start: src_buffer, count: src_size).map(Int.init)
    let size = (try? PythonBridge.shared.call("deflated_size", ["data": bytes]).value as? Int) ?? 0
    return size <= dst_size ? size : 0
}
