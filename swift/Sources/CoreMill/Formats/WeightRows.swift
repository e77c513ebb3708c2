import Foundation

/// Rows of a matrix in a package's `weight.bin`: plain, int8, or palettized with a table for each group of rows.
struct WeightRows: Rows {
    private enum Form {
        case plain(StoredMatrix)
        case int8(start: Int)
        case codes(start: Int, bits: Int, palettes: StoredMatrix, group: Int)
    }

    let count: Int
    private let file: Data
    private let form: Form
    private let rowScales: StoredMatrix?
    private let columnScales: [Float]?

    /// Palettes and scales are `floats`.
    init(_ piece: Manifest.Table.Piece, in file: Data, width: Int, floats: Scalar) throws {
        let misfit = CoreMillError.damagedBundle("\(piece.package) does not hold the table that the manifest says.")
        let (rows, group) = (piece.rows, piece.group ?? 1)
        guard let size = elementCount(of: [rows, width]), (1...rows).contains(group) else { throw misfit }

        /// A record has a mark, a type, the data's size, and where that starts.
        func start(ofRecord record: Int, bytes: Int) throws -> Int {
            guard record >= 0, record <= file.count - 64 else { throw misfit }
            let (mark, stored, start) = file.withUnsafeBytes { all in
                let fields = UnsafeRawBufferPointer(rebasing: all[record...])
                let sizes = [8, 16].map { fields.loadUnaligned(fromByteOffset: $0, as: Int.self) }
                return (fields.loadUnaligned(as: UInt32.self), sizes[0], sizes[1])
            }
            guard mark == 0xdead_beef, stored == bytes, start >= 0, start <= file.count - bytes else { throw misfit }
            return start
        }
        func matrix(_ record: Int, _ count: Int, _ columns: Int, _ scalar: Scalar) throws -> StoredMatrix {
            let start = try start(ofRecord: record, bytes: count * columns * scalar.size)
            return StoredMatrix(scalar: scalar, count: count, columns: columns, file: file, start: start)
        }

        if let scalar = Scalar(rawValue: piece.type) {
            form = .plain(try matrix(piece.values, rows, width, scalar))
        } else if piece.type == "int8" {
            form = .int8(start: try start(ofRecord: piece.values, bytes: size))
        } else if let bits = (1...8).first(where: { piece.type == "uint\($0)" }), let palettes = piece.palettes {
            form = try .codes(
                start: start(ofRecord: piece.values, bytes: (size * bits + 7) / 8), bits: bits,
                palettes: matrix(palettes, (rows + group - 1) / group, 1 << bits, floats), group: group)
        } else {
            throw misfit
        }
        (count, self.file) = (rows, file)
        rowScales = try piece.rowScales.map { try matrix($0, rows, 1, floats) }
        columnScales = try piece.columnScales.map { try matrix($0, 1, width, floats).floats(ofRow: 0) }
    }

    func read(row: Int, into values: UnsafeMutableBufferPointer<Float>) {
        switch form {
        case .plain(let matrix): matrix.read(row: row, into: values)
        case .int8(let start):
            file.readCodes(at: start, from: row * values.count, bits: 8, into: values) {
                Float(Int8(truncatingIfNeeded: $1))
            }
        case .codes(let start, let bits, let palettes, let group):
            let palette = palettes.floats(ofRow: row / group)
            file.readCodes(at: start, from: row * values.count, bits: bits, into: values) { palette[$1] }
        }
        let scale = rowScales?.floats(ofRow: row)[0] ?? 1
        for column in values.indices { values[column] = values[column] * scale * (columnScales?[column] ?? 1) }
    }
}
