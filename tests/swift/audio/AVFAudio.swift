// As much of AVFAudio as the adapters need. A file's frame i is i, and the converter keeps every nth frame.

import Foundation

public typealias AVAudioFrameCount = UInt32

public final class AVAudioFormat {
    public let sampleRate: Double
    public let channelCount: UInt32
    public let isInterleaved: Bool
    public let commonFormat: AVAudioCommonFormat

    public init?(commonFormat: AVAudioCommonFormat, sampleRate: Double, channels: UInt32, interleaved: Bool) {
        (self.commonFormat, self.sampleRate, channelCount, isInterleaved) = (
            commonFormat, sampleRate, channels, interleaved
        )
    }

    public convenience init?(standardFormatWithSampleRate rate: Double, channels: UInt32) {
        self.init(commonFormat: .pcmFormatFloat32, sampleRate: rate, channels: channels, interleaved: false)
    }
}

public enum AVAudioCommonFormat { case pcmFormatFloat32, pcmFormatInt16 }

public class AVAudioBuffer {}

public final class AVAudioPCMBuffer: AVAudioBuffer {
    /// The frames of all the buffers that were made.
    public nonisolated(unsafe) static var allocated = 0
    public let frameCapacity: AVAudioFrameCount
    public var frameLength: AVAudioFrameCount = 0
    public let floatChannelData: UnsafePointer<UnsafeMutablePointer<Float>>?
    public let int16ChannelData: UnsafePointer<UnsafeMutablePointer<Int16>>?
    public let format: AVAudioFormat
    public let stride: Int

    public init?(pcmFormat: AVAudioFormat, frameCapacity: AVAudioFrameCount) {
        let (count, frames) = (Int(pcmFormat.channelCount), Int(frameCapacity))
        func channels<Value>() -> UnsafePointer<UnsafeMutablePointer<Value>> {
            let values = UnsafeMutablePointer<Value>.allocate(capacity: count * frames)
            let starts = UnsafeMutablePointer<UnsafeMutablePointer<Value>>.allocate(capacity: count)
            for index in 0..<count { starts[index] = values + index * (pcmFormat.isInterleaved ? 1 : frames) }
            return UnsafePointer(starts)
        }

        floatChannelData = pcmFormat.commonFormat == .pcmFormatFloat32 ? channels() : nil
        int16ChannelData = pcmFormat.commonFormat == .pcmFormatInt16 ? channels() : nil
        (self.frameCapacity, format, stride) = (frameCapacity, pcmFormat, pcmFormat.isInterleaved ? count : 1)
        Self.allocated += Int(frameCapacity)
    }
}

public final class AVAudioFile {
    public let url = URL(fileURLWithPath: "/sound.mp3")
    public let processingFormat = AVAudioFormat(standardFormatWithSampleRate: 48000, channels: 2)!
    public let length: Int64
    public var framePosition: Int64 = 0
    private let frames: Int64
    private let errorCode: Int?

    /// It claims `length` frames, and has `frames`. A read after those throws, if there is an `errorCode`.
    public init(length: Int64, frames: Int64, errorCode: Int?) {
        (self.length, self.frames, self.errorCode) = (length, frames, errorCode)
    }

    /// Only `/sound.mp3` is there.
    public convenience init(forReading url: URL) throws {
        guard url.path == "/sound.mp3" else { throw NSError(domain: "AVFAudio", code: 2) }
        self.init(length: 48000, frames: 48000, errorCode: nil)
    }

    public func read(into buffer: AVAudioPCMBuffer, frameCount: AVAudioFrameCount) throws {
        if let errorCode, framePosition == frames { throw NSError(domain: "AVFAudio", code: errorCode) }
        let count = min(Int64(frameCount), frames - framePosition)
        for index in 0..<count { buffer.floatChannelData?[0][Int(index)] = Float(framePosition + index) }
        buffer.frameLength = AVAudioFrameCount(count)
        framePosition += count
    }
}

public enum AVAudioConverterInputStatus { case haveData, noDataNow, endOfStream }

public enum AVAudioConverterOutputStatus { case haveData, inputRanDry, endOfStream, error }

public final class AVAudioConverter {
    public var downmix = false
    private let step: Int
    private var (seen, waiting) = (0, ArraySlice<Float>())

    public init?(from source: AVAudioFormat, to target: AVAudioFormat) {
        step = Int(source.sampleRate / target.sampleRate)
    }

    public func convert(
        to output: AVAudioPCMBuffer, error: UnsafeMutablePointer<NSError?>?,
        withInputFrom input:
            @escaping @Sendable (UInt32, UnsafeMutablePointer<AVAudioConverterInputStatus>) ->
            AVAudioBuffer?
    ) -> AVAudioConverterOutputStatus {
        output.frameLength = 0
        while output.frameLength < output.frameCapacity {
            guard let sample = waiting.popFirst() else {
                var status = AVAudioConverterInputStatus.noDataNow
                guard let piece = input(output.frameCapacity, &status) as? AVAudioPCMBuffer, status == .haveData else {
                    return status == .endOfStream ? .endOfStream : .inputRanDry
                }
                waiting += UnsafeBufferPointer(start: piece.floatChannelData?[0], count: Int(piece.frameLength))
                continue
            }
            if seen.isMultiple(of: step) {
                output.floatChannelData?[0][Int(output.frameLength)] = sample
                output.frameLength += 1
            }
            seen += 1
        }
        return .haveData
    }
}
