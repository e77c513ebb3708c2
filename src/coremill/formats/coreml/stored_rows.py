"""Read rows of a matrix from a package's `weight.bin`, so that a tied table need not be stored again."""

from pathlib import Path

import numpy as np

from coremill.formats.coreml.blobs import RECORD, SENTINEL, TYPE_CODES, WEIGHT_FILE
from coremill.formats.manifest.schema import TablePiece
from coremill.formats.mil import DataType, TensorType
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.packing import packed_size, unpack_bits
from coremill.formats.tensors.safetensors_file import OpenFile


def _blob(file: OpenFile, record: int, dtype: DataType, *shape: int) -> int:
    """Check that a blob has this type and shape, and return the offset of its data."""
    sentinel, code, count, start, _ = RECORD.unpack(file.read(record, RECORD.size).tobytes())
    type = TensorType(dtype, shape)
    if (sentinel, code, count) != (SENTINEL, TYPE_CODES[dtype], type.byte_count):
        raise file.damaged(f"the manifest's {type} is not at offset {record:,}")
    return int(start)


def open_piece(package: Path, piece: TablePiece, width: int, floats: DataType) -> LazyTensor:
    """Open a piece of a table as a lazy tensor whose rows are decompressed to float32."""
    file, dtype = OpenFile(package / WEIGHT_FILE), DataType(piece.type)
    start = _blob(file, piece.values, dtype, piece.rows, width)

    def small(record: int | None, *shape: int) -> LazyTensor | None:
        if record is None:
            return None
        return file.tensor("", _blob(file, record, floats, *shape), shape, floats.numpy)

    palettes = small(piece.palettes, -(-piece.rows // piece.group), 1 << dtype.bits)
    row_scales = small(piece.row_scales, piece.rows, 1)
    column_scales = small(piece.column_scales, 1, width)

    def read_rows(first: int, last: int) -> Array:
        if palettes:
            skipped = first * width % 8  # eight codes always end on a byte
            count = skipped + (last - first) * width
            offset = start + (first * width - skipped) * dtype.bits // 8
            codes = unpack_bits(file.read(offset, packed_size(count, dtype.bits)), dtype.bits, count)
            tables = palettes.take(np.arange(first, last) // piece.group)
            rows = np.take_along_axis(tables, codes[skipped:].reshape(-1, width), axis=1)
        else:
            stored = file.tensor("", start, (piece.rows, width), dtype.numpy)
            rows = stored.read_rows(first, last).astype(np.float32)
        if row_scales:
            rows *= row_scales.read_rows(first, last)
        return np.asarray(rows * column_scales.read() if column_scales else rows)

    return LazyTensor(piece.package, (piece.rows, width), read_rows)
