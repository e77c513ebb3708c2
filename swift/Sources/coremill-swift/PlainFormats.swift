import CoreMill
import Foundation

/// PPM and WAV files, for Linux, which has neither ImageIO nor AVFoundation. `speak` also writes WAV on a Mac.
enum PlainFormats {
    /// Decodes a binary PPM file.
    static func picture(fromPPM file: [UInt8], named path: String) throws -> RGBImage {
        var (rest, fields) = (file[...], [String]())
        while fields.count < 4, let first = rest.first {
            let field = rest.prefix { first == UInt8(ascii: "#") ? $0 != 10 : $0 > 32 }
            if !field.isEmpty && first != UInt8(ascii: "#") { fields.append(String(decoding: field, as: UTF8.self)) }
            rest = rest.dropFirst(field.count + 1)
        }
        guard fields.count == 4, [fields[0], fields[3]] == ["P6", "255"], let width = Int(fields[1]),
            let height = Int(fields[2])
        else {
            throw CoreMillError.invalidInput(
                "\(path) is not a binary PPM file of 8 bits. `ffmpeg -i IN OUT.ppm` makes one.")
        }
        return try RGBImage(width: width, height: height, rgb: Array(rest))
    }

    /// Decodes a WAV file of integers or 32-bit floats. Its channels are averaged.
    static func sound(fromWAV file: [UInt8], named path: String) throws -> (samples: [Float], rate: Int) {
        func number(_ bytes: ArraySlice<UInt8>, at offset: Int, size: Int) -> Int {
            bytes.dropFirst(offset).prefix(size).reversed().reduce(0) { $0 << 8 | Int($1) }
        }

        var (chunks, rest) = ([String: ArraySlice<UInt8>](), file.dropFirst(12))
        while file.starts(with: "RIFF".utf8), rest.count >= 8 {
            let size = number(rest, at: 4, size: 4)
            chunks[String(decoding: rest.prefix(4), as: UTF8.self)] = rest.dropFirst(8).prefix(size)
            rest = rest.dropFirst(8 + size + size % 2)
        }
        let format = chunks["fmt "] ?? []
        let kind = number(format, at: number(format, at: 0, size: 2) == 0xfffe ? 24 : 0, size: 2)
        let (channels, size) = (number(format, at: 2, size: 2), number(format, at: 14, size: 2) / 8)
        guard let data = chunks["data"], channels > 0, kind == 1 && (2...4).contains(size) || kind == 3 && size == 4
        else {
            throw CoreMillError.invalidInput(
                "\(path) is not a WAV file of 16 to 32 bits. `ffmpeg -i IN -ar \(Transcript.sampleRate) OUT.wav` makes one."
            )
        }
        let values = (0..<data.count / size).map { index in
            let bits = UInt32(number(data, at: index * size, size: size)) << (32 - 8 * size)
            return kind == 3 ? Float(bitPattern: bits) : Float(Int32(bitPattern: bits)) * 0x1p-31
        }
        // Floats may be on the 16-bit scale. The peak is that of the channels, before they are mixed.
        let peak = values.reduce(1) { $1.isFinite ? max($0, abs($1)) : $0 }
        let samples = (0..<values.count / channels).map { frame in
            values[(frame * channels)...].prefix(channels).reduce(0) { $0 + $1 / peak } / Float(channels)
        }
        return (samples, number(format, at: 4, size: 4))
    }

    /// Encodes samples as a WAV file of 32-bit floats.
    static func wav(of samples: [Float], rate: Int) -> Data {
        func words(_ values: Int...) -> [UInt8] { values.map { UInt32(clamping: $0) }.withUnsafeBytes(Array.init) }

        var file = Array("RIFF".utf8) + words(36 + 4 * samples.count) + Array("WAVEfmt ".utf8)
        file += words(16, 1 << 16 | 3, rate, 4 * rate, 32 << 16 | 4) + "data".utf8 + words(4 * samples.count)
        return Data(file + samples.withUnsafeBytes(Array.init))
    }
}
