import Foundation

extension RGBImage: Codable {
    private enum CodingKeys: CodingKey {
        case width, height, rgb
    }

    /// Decodes a picture, and checks that it has three bytes for each pixel.
    public init(from decoder: any Decoder) throws {
        let fields = try decoder.container(keyedBy: CodingKeys.self)
        try self.init(
            width: fields.decode(Int.self, forKey: .width), height: fields.decode(Int.self, forKey: .height),
            rgb: Array(fields.decode(Data.self, forKey: .rgb)))
    }

    /// Encodes the picture, with its pixels as `Data`.
    public func encode(to encoder: any Encoder) throws {
        var fields = encoder.container(keyedBy: CodingKeys.self)
        try fields.encode(width, forKey: .width)
        try fields.encode(height, forKey: .height)
        try fields.encode(Data(rgb), forKey: .rgb)
    }
}
