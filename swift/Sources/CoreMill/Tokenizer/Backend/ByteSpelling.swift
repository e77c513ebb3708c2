/// How byte-level tokenizers spell bytes: a printable one as itself, and the others as the scalars from 256 on.
enum ByteSpelling {
    private static let unprintable = (0...UInt8.max).filter { $0 < 33 || (127...160).contains($0) || $0 == 173 }
    private static let scalars = (0...UInt8.max).map { byte in
        unprintable.firstIndex(of: byte).flatMap { Unicode.Scalar(256 + $0) } ?? Unicode.Scalar(byte)
    }

    /// Spells each byte of a text's UTF-8.
    static func spelled(_ text: Scalars) -> Scalars {
        var result: [Unicode.Scalar] = []
        result.reserveCapacity(text.count)
        for scalar in text {
            UTF8.encode(scalar) { result.append(scalars[Int($0)]) }
        }
        return result[...]
    }

    /// Returns the byte that a scalar spells, if it spells one.
    static func byte(of scalar: Unicode.Scalar) -> UInt8? {
        let value = Int(scalar.value)
        if value < 256 { return scalars[value] == scalar ? UInt8(value) : nil }
        return value - 256 < unprintable.count ? unprintable[value - 256] : nil
    }

    /// Returns the bytes that a token spells. One with any other scalar, such as an added token, stands for itself.
    static func bytes(of token: Scalars) -> [UInt8] {
        let spelled = token.compactMap(byte(of:))
        return spelled.count == token.count ? spelled : Array(token.string.utf8)
    }

    /// Returns the byte of a token such as `<0xE2>`, which is how the other tokenizers spell one.
    static func byte(ofToken token: Scalars) -> UInt8? {
        guard token.count == 6, token.hasPrefix("<0x"), token.last == ">" else { return nil }
        return UInt8(token.dropFirst(3).dropLast().string, radix: 16)
    }
}

extension [UInt8] {
    /// Appends a scalar as UTF-8.
    mutating func append(utf8Of scalar: Unicode.Scalar) { UTF8.encode(scalar) { append($0) } }
}

extension Scalars {
    /// Decodes UTF-8. What is not valid becomes U+FFFD.
    init(utf8 bytes: some Collection<UInt8>) { self = String(decoding: bytes, as: UTF8.self).scalars }
}
