import Foundation

/// Rows that stay on the host. Their file is mapped, and never read whole.
protocol Rows {
    var count: Int { get }

    /// `values` holds one row.
    func read(row: Int, into values: UnsafeMutableBufferPointer<Float>)
}

/// A matrix of plain numbers, or of codes, somewhere in a file.
struct StoredMatrix: Rows {
    let scalar: Scalar
    let count: Int
    let columns: Int
    let file: Data
    let start: Int

    func read(row: Int, into values: UnsafeMutableBufferPointer<Float>) {
        file.withUnsafeBytes { scalar.load(from: $0.baseAddress! + start + row * columns * scalar.size, into: values) }
    }

    func floats(ofRow row: Int) -> [Float] {
        var values = [Float](repeating: 0, count: columns)
        values.withUnsafeMutableBufferPointer { read(row: row, into: $0) }
        return values
    }
}

extension Data {
    init(mapping url: URL) throws {
        self = try translating(to: CoreMillError.damagedBundle, "Cannot read \(url.path)") {
            try Data(contentsOf: url, options: .alwaysMapped)
        }
    }

    /// Fills `values` from a little-endian stream of codes at `start`. `value` gets a column and its code.
    func readCodes(
        at start: Int, from first: Int, bits: Int, into values: UnsafeMutableBufferPointer<Float>,
        _ value: (Int, Int) -> Float
    ) {
        withUnsafeBytes { bytes in
            for column in values.indices {
                let (byte, shift) = ((first + column) * bits).quotientAndRemainder(dividingBy: 8)
                var pair = Int(bytes[start + byte])
                if shift + bits > 8 { pair |= Int(bytes[start + byte + 1]) << 8 }
                values[column] = value(column, pair >> shift & (1 << bits - 1))
            }
        }
    }
}

extension StoredMatrix {
    private struct Entry: Decodable {
        let dtype: String?
        let shape: [Int]?
        let offsets: [Int]?

        enum CodingKeys: String, CodingKey {
            case dtype, shape
            case offsets = "data_offsets"
        }
    }

    private static let types: [String: Scalar] = ["F16": .fp16, "BF16": .bf16, "F32": .fp32, "U32": .int32]

    /// From a safetensors file.
    fileprivate init(_ key: String, in file: Data, named name: String) throws {
        let length = file.count < 8 ? .max : file.withUnsafeBytes { $0.loadUnaligned(as: UInt64.self) }
        guard length <= max(file.count - 8, 0),
            let entry = try? JSONDecoder().decode([String: Entry].self, from: file[8..<8 + Int(length)])[key]
        else { throw CoreMillError.damagedBundle("\(name) is not a safetensors file that holds \(key).") }
        guard let scalar = Self.types[entry.dtype ?? ""], let shape = entry.shape, shape.count == 2,
            let count = elementCount(of: shape), let offset = entry.offsets?.first, offset >= 0,
            offset <= file.count - 8 - Int(length) - count * scalar.size
        else { throw CoreMillError.damagedBundle("\(key) in \(name) is not a whole matrix of a known type.") }
        self.init(scalar: scalar, count: shape[0], columns: shape[1], file: file, start: 8 + Int(length) + offset)
    }
}

/// MLX's packing: a value is its code times its group's scale, plus its bias.
private struct AffineRows: Rows {
    let bits: Int
    let codes: StoredMatrix
    let scales: StoredMatrix
    let biases: StoredMatrix

    var count: Int { codes.count }

    func holds(width: Int) -> Bool {
        (1...8).contains(bits) && codes.scalar == .int32 && width * bits == 32 * codes.columns
            && scales.count == count && biases.count == count && biases.columns == scales.columns
            && width.isMultiple(of: scales.columns)
    }

    func read(row: Int, into values: UnsafeMutableBufferPointer<Float>) {
        let (scales, biases) = (scales.floats(ofRow: row), biases.floats(ofRow: row))
        let group = values.count / scales.count
        codes.file.readCodes(at: codes.start, from: row * values.count, bits: bits, into: values) { column, code in
            Float(code) * scales[column / group] + biases[column / group]
        }
    }
}

/// A matrix from which the host looks up rows: plain, packed, or in the head's own weights.
struct Table {
    let rows: Int
    let width: Int
    private let scale: Float
    private let pieces: [any Rows]

    init(_ entry: Manifest.Table, in bundle: BundleFolder) throws {
        let width = entry.shape.last ?? 0
        if let listed = entry.pieces, !listed.isEmpty {
            var files: [String: Data] = [:]
            pieces = try listed.map { piece in
                let file = try files[piece.package] ?? Data(mapping: bundle.weightFile(of: piece.package))
                files[piece.package] = file
                return try WeightRows(piece, in: file, width: width, floats: bundle.manifest.precision ?? .fp16)
            }
        } else {
            pieces = [try Self.open(entry, in: bundle, width: width)]
        }
        (rows, self.width, scale) = (pieces.reduce(0) { $0 + $1.count }, width, Float(entry.scale ?? 1))
        guard entry.shape == [rows, width] else {
            throw CoreMillError.damagedBundle("A table has \(rows) rows, and is not the manifest's \(entry.shape).")
        }
    }

    private static func open(_ entry: Manifest.Table, in bundle: BundleFolder, width: Int) throws -> any Rows {
        guard let name = entry.file, let key = entry.key else {
            throw CoreMillError.damagedBundle("The manifest has a table with no file and key.")
        }
        try bundle.check(name)
        let file = try Data(mapping: bundle.url.appendingPathComponent(name))
        let (stored, module) = (try StoredMatrix(key, in: file, named: name), key.dropLast(".weight".count))
        let packed = try entry.bits.map { bits in
            try AffineRows(
                bits: bits, codes: stored, scales: StoredMatrix("\(module).scales", in: file, named: name),
                biases: StoredMatrix("\(module).biases", in: file, named: name))
        }
        guard packed?.holds(width: width) ?? (stored.columns == width) else {
            throw CoreMillError.damagedBundle("\(key) in \(name) is not the manifest's \(entry.shape).")
        }
        return packed ?? stored
    }

    /// Fills `values`, which holds `width`, with a row times the table's scale.
    func read(row: Int, into values: UnsafeMutableBufferPointer<Float>) {
        var row = row
        for piece in pieces {
            if (0..<piece.count).contains(row) { piece.read(row: row, into: values) }
            row -= piece.count
        }
        if scale != 1 {
            for column in 0..<width { values[column] *= scale }
        }
    }
}
