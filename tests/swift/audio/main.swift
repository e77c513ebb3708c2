// Reads one of the stand-in's files or buffers, and prints what came of it as JSON.

import AVFAudio
import Foundation

// What the errors name.
public struct JSONValue: Equatable, Sendable {}

public enum Generation {
    public enum StopReason: String, Sendable { case maxTokens, toolCalls }
}

// What the adapters hand their samples to.
public struct Transcript {
    public struct Options { public init() {} }
    public struct Segment {}

    public static let sampleRate = 16000
}

public struct LiveTranscription {
    func feed(_ samples: [Float], sampleRate: Int?) throws { print("[\(samples), \(sampleRate ?? 0)]") }
}

public struct ModelBundle {
    func transcribe(_ samples: [Float], options: Transcript.Options, onSegment: (Transcript.Segment) -> Void)
        async throws -> Transcript
    {
        print(samples.count)
        return Transcript()
    }
}

/// Two frames, whose channels are 0.25 and 0.75, and then -0.5 and 0.
func buffer(_ kind: AVAudioCommonFormat, interleaved: Bool) -> AVAudioPCMBuffer {
    let format = AVAudioFormat(commonFormat: kind, sampleRate: 44100, channels: 2, interleaved: interleaved)!
    let buffer = AVAudioPCMBuffer(pcmFormat: format, frameCapacity: 8)!
    for (index, value) in [Float(0.25), 0.75, -0.5, 0].enumerated() {
        buffer.floatChannelData?[index % 2][index / 2 * buffer.stride] = value
        buffer.int16ChannelData?[index % 2][index / 2 * buffer.stride] = Int16(value * 32768)
    }
    buffer.frameLength = 2
    return buffer
}

let numbers = CommandLine.arguments.dropFirst().compactMap { Int($0) }
do {
    if CommandLine.arguments[1] == "buffers" {
        try LiveTranscription().feed(buffer(.pcmFormatFloat32, interleaved: false))
        try LiveTranscription().feed(buffer(.pcmFormatInt16, interleaved: true))
        exit(0)
    } else if numbers.isEmpty {
        _ = try await ModelBundle().transcribe(contentsOf: URL(fileURLWithPath: CommandLine.arguments[1]))
        exit(0)
    }
    let file = AVAudioFile(length: Int64(numbers[0]), frames: Int64(numbers[1]), errorCode: numbers.dropFirst(2).first)
    let samples = try file.monoSamples()
    let isInOrder = samples.indices.allSatisfy { samples[$0] == Float(3 * $0) }
    print(#"{"count": \#(samples.count), "in_order": \#(isInOrder), "buffered": \#(AVAudioPCMBuffer.allocated)}"#)
} catch let error as CoreMillError {
    print(error.localizedDescription)
    exit(2)
}
