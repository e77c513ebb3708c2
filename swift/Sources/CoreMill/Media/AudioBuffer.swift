// Samples from AVFAudio's buffers. Linux lacks that framework, so this has been compiled only against a stand-in.

#if canImport(AVFAudio)
    import AVFAudio

    extension AVAudioPCMBuffer {
        /// Returns the mean of the channels, from -1 to 1, at the buffer's own rate.
        /// - Throws: ``CoreMillError/invalidInput(_:)`` if it holds neither 32-bit floats nor 16-bit integers.
        public func monoSamples() throws -> [Float] {
            let (channels, frames, step) = (Int(format.channelCount), Int(frameLength), stride)
            func mixed<Value>(_ data: UnsafePointer<UnsafeMutablePointer<Value>>, _ asFloat: (Value) -> Float)
                -> [Float]
            {
                (0..<frames).map { frame in
                    (0..<channels).reduce(0) { $0 + asFloat(data[$1][frame * step]) } / Float(channels)
                }
            }

            if let data = floatChannelData { return mixed(data) { $0 } }
            if let data = int16ChannelData { return mixed(data) { Float($0) / 32768 } }
            throw CoreMillError.invalidInput("The buffer holds neither 32-bit floats nor 16-bit integers.")
        }
    }
#endif
