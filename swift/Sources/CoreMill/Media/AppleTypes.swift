// Pixels and samples from Apple's own types. Linux has neither framework, so this file has never been compiled.

#if canImport(AVFAudio) && canImport(CoreImage)
    import AVFAudio
    import CoreImage

    extension Picture {
        /// Renders an image in sRGB. Transparent parts get a backdrop that contrasts with what is drawn.
        ///
        /// Load a photo with the option `applyOrientationProperty`.
        public init(_ image: CIImage) throws {
            let bounds = image.extent.integral
            guard !bounds.isInfinite, !bounds.isEmpty else {
                throw CoreMillError.invalidInput("The image has no size.")
            }
            let (width, height) = (Int(bounds.width), Int(bounds.height))
            var rgba = [UInt8](repeating: 0, count: 4 * width * height)
            CIContext().render(
                image, toBitmap: &rgba, rowBytes: 4 * width, bounds: bounds, format: .RGBA8,
                colorSpace: CGColorSpace(name: CGColorSpace.sRGB))
            try self.init(width: width, height: height, rgba: rgba, isPremultiplied: true)
        }
    }

    extension AVAudioFile {
        /// Reads the rest of the file as one channel at `sampleRate`.
        public func monoSamples(at sampleRate: Int = Transcript.sampleRate) throws -> [Float] {
            let count = Double(length) * Double(sampleRate) / processingFormat.sampleRate
            guard let format = AVAudioFormat(standardFormatWithSampleRate: Double(sampleRate), channels: 1),
                let converter = AVAudioConverter(from: processingFormat, to: format),
                let input = AVAudioPCMBuffer(pcmFormat: processingFormat, frameCapacity: .init(clamping: length)),
                let output = AVAudioPCMBuffer(pcmFormat: format, frameCapacity: .init(clamping: Int(count) + 1))
            else { throw CoreMillError.invalidInput("\(url.path) holds no sound that can be resampled.") }
            try read(into: input)
            nonisolated(unsafe) var waiting: AVAudioPCMBuffer? = input
            var failure: NSError?
            converter.downmix = true
            converter.convert(to: output, error: &failure) { _, status in
                status.pointee = waiting == nil ? .endOfStream : .haveData
                return waiting.take()
            }
            if let failure { throw failure }
            return Array(UnsafeBufferPointer(start: output.floatChannelData?[0], count: Int(output.frameLength)))
        }
    }
#endif
