// Reads one of the stand-in's files, and prints what came of it as JSON.

import AVFAudio
import Foundation

public enum Transcript {
    public static let sampleRate = 16000
}

let numbers = CommandLine.arguments.dropFirst().compactMap { Int($0) }
let file = AVAudioFile(length: Int64(numbers[0]), frames: Int64(numbers[1]), errorCode: numbers.dropFirst(2).first)
do {
    let samples = try file.monoSamples()
    let isInOrder = samples.indices.allSatisfy { samples[$0] == Float(3 * $0) }
    print(#"{"count": \#(samples.count), "in_order": \#(isInOrder), "buffered": \#(AVAudioPCMBuffer.allocated)}"#)
} catch let error as CoreMillError {
    print(error.localizedDescription)
    exit(2)
}
