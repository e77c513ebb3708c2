"""Write `weight.bin`. Sizes fix every offset beforehand, so blobs are made and written on all cores."""

import os
from collections.abc import Iterable
from pathlib import Path

from coremill.formats.coreml.blob_format import ALIGNMENT, HEADER, RECORD, SENTINEL, TYPE_CODES, VERSION
from coremill.formats.mil import Constant, DataType
from coremill.utils import progress
from coremill.utils.threads import in_parallel

_SMALLEST_BLOB = 10  # values; coremltools keeps shorter tensors in the program


def belongs_in_blob(constant: Constant) -> bool:
    """Integers wider than a byte stay in the program, as opsets before iOS 18 require."""
    dtype = constant.type.dtype
    storable = dtype in (DataType.FP16, DataType.FP32) or (dtype in TYPE_CODES and dtype.bits <= 8)
    return storable and constant.type.size >= _SMALLEST_BLOB


def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    return offset


def place_blobs(constants: Iterable[Constant]) -> tuple[dict[Constant, int], int]:
    """The offset of each blob's record, and the file's size."""
    offsets, end = {}, HEADER.size
    for constant in filter(belongs_in_blob, constants):
        offsets[constant] = end + -end % ALIGNMENT
        end = offsets[constant] + RECORD.size + constant.type.byte_count
    return offsets, end


def write_blobs(path: Path, constants: Iterable[Constant], activity: str) -> dict[Constant, int]:
    """Returns the offset of each blob's record."""
    offsets, end = place_blobs(constants)
    with path.open("wb") as file:
        descriptor = file.fileno()

        def write(constant: Constant) -> int:
            type, start = constant.type, offsets[constant] + RECORD.size
            unused_bits = -(type.size * type.dtype.bits) % 8
            record = RECORD.pack(SENTINEL, TYPE_CODES[type.dtype], type.byte_count, start, unused_bits)
            position = _write_at(descriptor, memoryview(record), offsets[constant])
            for piece in constant.storage():
                position = _write_at(descriptor, piece.data, position)
            assert position - start == type.byte_count, f"{type} gave {position - start} bytes"
            return position

        _write_at(descriptor, memoryview(HEADER.pack(len(offsets), VERSION)), 0)
        for position in in_parallel(write, offsets):
            progress.report(activity, position, end)
    return offsets
