import CoreMill
import Foundation

#if canImport(AVFAudio) && canImport(CoreImage)
    import AVFAudio
    import CoreImage
#endif

/// Reads the files that a command is given.
enum Inputs {
    /// Reads a file, or with "-" standard input.
    static func bytes(_ path: String) throws -> [UInt8] {
        let data =
            path == "-"
            ? try FileHandle.standardInput.readToEnd() ?? Data() : FileManager.default.contents(atPath: path)
        guard let data else { throw CoreMillError.invalidInput("Cannot read \(path).") }
        return Array(data)
    }

    /// Reads UTF-8 text, without a byte order mark or carriage returns before line feeds.
    static func text(_ path: String) throws -> String {
        guard let text = String(validating: try bytes(path), as: UTF8.self) else {
            throw CoreMillError.invalidInput("\(path) is not UTF-8 text.")
        }
        let scalars = text.replacingOccurrences(of: "\r\n", with: "\n").unicodeScalars
        return String(scalars.dropFirst(scalars.first == "\u{feff}" ? 1 : 0))
    }

    static func json(_ path: String) throws -> JSONValue {
        guard let value = JSONValue(parsing: try text(path)) else {
            throw CoreMillError.invalidInput("\(path) is not JSON, or is nested more than 100 deep.")
        }
        return value
    }

    /// Reads a picture: on a Mac in any format that ImageIO reads, and elsewhere from a PPM file.
    static func picture(_ path: String) throws -> RGBImage {
        #if canImport(CoreImage)
            guard let image = CIImage(data: Data(try bytes(path)), options: [.applyOrientationProperty: true]) else {
                throw CoreMillError.invalidInput("\(path) is damaged, or is not a picture.")
            }
            return try RGBImage(image)
        #else
            try PlainFormats.picture(fromPPM: bytes(path), named: path)
        #endif
    }

    /// Reads one channel, at whichever rate is nearest to hand.
    static func speech(_ path: String) throws -> (samples: [Float], rate: Int) {
        #if canImport(AVFAudio)
            (try sound(path), Transcript.sampleRate)
        #else
            try PlainFormats.sound(fromWAV: bytes(path), named: path)
        #endif
    }

    /// Reads one channel at `rate`: on a Mac in any format that AVFoundation reads, and elsewhere from a WAV file.
    static func sound(_ path: String, at rate: Int = Transcript.sampleRate) throws -> [Float] {
        #if canImport(AVFAudio)
            guard let file = try? AVAudioFile(forReading: URL(fileURLWithPath: path)) else {
                throw CoreMillError.invalidInput("\(path) is missing or damaged, or is not sound.")
            }
            return try file.monoSamples(at: rate)
        #else
            let found = try PlainFormats.sound(fromWAV: bytes(path), named: path)
            guard found.rate == rate else {
                throw CoreMillError.invalidInput(
                    "\(path) is at \(found.rate) Hz. `ffmpeg -i IN -ar \(rate) OUT.wav` resamples it.")
            }
            return found.samples
        #endif
    }
}
