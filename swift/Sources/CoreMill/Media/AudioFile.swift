// Samples from AVFAudio's files. Linux lacks that framework, so this has been compiled only against a stand-in.

#if canImport(AVFAudio)
    import AVFAudio
    import Foundation

    extension AVAudioFile {
        /// Reads the rest of the file as one channel at `sampleRate`. Only the result is held in memory as a whole.
        /// - Throws: ``CoreMillError/invalidInput(_:)`` if the file cannot be read to its end, or `CancellationError`.
        public func monoSamples(at sampleRate: Int = Transcript.sampleRate) throws -> [Float] {
            let pieceSize: AVAudioFrameCount = 1 << 14
            guard sampleRate > 0,
                let format = AVAudioFormat(standardFormatWithSampleRate: Double(sampleRate), channels: 1),
                let converter = AVAudioConverter(from: processingFormat, to: format),
                let input = AVAudioPCMBuffer(pcmFormat: processingFormat, frameCapacity: pieceSize),
                let output = AVAudioPCMBuffer(pcmFormat: format, frameCapacity: pieceSize)
            else { throw CoreMillError.invalidInput("\(url.path) holds no sound that can be resampled.") }
            converter.downmix = true

            let reader = PieceReader(file: self, buffer: input)
            var samples: [Float] = []
            while true {
                try Task.checkCancellation()
                var failure: NSError?
                output.frameLength = 0
                let status = converter.convert(to: output, error: &failure) { _, status in
                    let piece = reader.next()
                    status.pointee = piece == nil ? .endOfStream : .haveData
                    return piece
                }
                if let error = reader.failure ?? failure {
                    throw CoreMillError.invalidInput("Cannot read \(url.path): \(error.descriptionWithCauses)")
                }
                samples += UnsafeBufferPointer(start: output.floatChannelData?[0], count: Int(output.frameLength))
                if status != .haveData { return samples }
            }
        }
    }

    /// Reads a file a buffer at a time. The converter calls it on the thread that waits for the conversion.
    private final class PieceReader: @unchecked Sendable {
        private let file: AVAudioFile
        private let buffer: AVAudioPCMBuffer
        private(set) var failure: NSError?

        init(file: AVAudioFile, buffer: AVAudioPCMBuffer) { (self.file, self.buffer) = (file, buffer) }

        /// Returns the next piece, or nil at the end or after a failure.
        func next() -> AVAudioPCMBuffer? {
            do {
                try file.read(into: buffer, frameCount: buffer.frameCapacity)
                return buffer.frameLength > 0 ? buffer : nil
            } catch {
                // A read at the end may throw, and the length of an MP3, AAC or Opus file is only an estimate.
                let endOfFile = -39
                let secondsLeft = Double(file.length - file.framePosition) / file.processingFormat.sampleRate
                if secondsLeft > 1 && (error as NSError).code != endOfFile { failure = error as NSError }
                return nil
            }
        }
    }
#endif
