// Linux lacks AVFAudio, so this has been compiled only against a stand-in.

#if canImport(AVFAudio)
    import AVFAudio
    import Foundation

    extension LiveTranscription {
        /// Adds a buffer at any rate, as a tap of an `AVAudioEngine` gets them. Its samples are copied.
        /// - Throws: ``CoreMillError/invalidInput(_:)`` if the buffer is not valid or the transcription has ended.
        public func feed(_ buffer: AVAudioPCMBuffer) throws {
            try feed(buffer.monoSamples(), sampleRate: Int(buffer.format.sampleRate.rounded()))
        }
    }

    extension ModelBundle {
        /// Transcribes a sound file, in any format that `AVAudioFile` reads.
        /// - Parameters:
        ///   - url: The file.
        ///   - options: The language, and how to decode.
        ///   - onSegment: Gets each segment as soon as it is known, on any thread.
        /// - Returns: The segments, with their times.
        /// - Throws: ``CoreMillError``, or `CancellationError`.
        public func transcribe(
            contentsOf url: URL, options: Transcript.Options = .init(),
            onSegment: @escaping @Sendable (Transcript.Segment) -> Void = { _ in }
        ) async throws -> Transcript {
            let file = try translating(to: CoreMillError.invalidInput, "Cannot read \(url.path) as sound") {
                try AVAudioFile(forReading: url)
            }
            return try await transcribe(file.monoSamples(), options: options, onSegment: onSegment)
        }
    }
#endif
