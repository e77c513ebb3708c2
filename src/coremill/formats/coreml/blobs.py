"""Read and write `weight.bin`, the blob file of a Core ML package."""

import mmap
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.mil import Constant, DataType, Mapped, Streamed, TensorType
from coremill.utils import files, progress
from coremill.utils.threads import in_parallel

WEIGHT_FILE = "Data/com.apple.CoreML/weights/weight.bin"  # in a package that coremill wrote
ALIGNMENT = 64
VERSION = 2
SENTINEL = 0xDEADBEEF
HEADER = struct.Struct("<II56x")  # blob count, version
RECORD = struct.Struct("<IIQQQ32x")  # sentinel, type code, byte count, data offset, unused bits at the end

TYPE_CODES = {
    DataType.FP16: 1,
    DataType.FP32: 2,
    DataType.UINT8: 3,
    DataType.INT8: 4,
    DataType.BF16: 5,
    DataType.INT16: 6,
    DataType.UINT16: 7,
    DataType.INT4: 8,
    DataType.UINT1: 9,
    DataType.UINT2: 10,
    DataType.UINT4: 11,
    DataType.UINT3: 12,
    DataType.UINT6: 13,
    DataType.INT32: 14,
    DataType.UINT32: 15,
}

_PREFIX = "@model_path/"

_SMALLEST_BLOB = 10  # values; coremltools keeps shorter tensors in the program


class Absent(Streamed):
    """A blob whose file is only a Git LFS pointer. Its type is known, and its values are not."""

    def __init__(self, type: TensorType, file: Path) -> None:
        def refuse() -> NoReturn:
            raise files.lfs_pointer_error(file)

        super().__init__(type, refuse)
        self.file = file


class _WeightFile:
    def __init__(self, path: Path, needs_weights: bool) -> None:
        self._path = path
        try:
            # Records are read with pread, as a page fault would bring in the weights around each.
            self._file = path.open("rb")
            start = self._file.read(HEADER.size)
            self._is_absent = files.is_lfs_pointer(start) and not needs_weights
            if self._is_absent:
                return
            files.refuse_lfs_pointer(start, path)
            if len(start) < HEADER.size or HEADER.unpack(start)[1] != VERSION:
                raise self._damaged("it does not start as a Core ML weight file does")
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            raise CoremillError(
                f"Cannot read {path}: {error.strerror}. Copy the whole model again."
            ) from None

    def _damaged(self, cause: str) -> CoremillError:
        return CoremillError(f"{self._path} is damaged: {cause}. Download or convert the model again.")

    def _require(self, start: int, count: int) -> None:
        if start + count > len(self._bytes):
            raise self._damaged(
                f"it has {len(self._bytes):,} bytes, but the model wants {count:,} at offset {start:,}"
            )

    def blob(self, offset: int, type: TensorType) -> Constant:
        if self._is_absent:
            return Absent(type, self._path)
        self._require(offset, RECORD.size)
        sentinel, code, count, start, _ = RECORD.unpack(os.pread(self._file.fileno(), RECORD.size, offset))
        if sentinel != SENTINEL:
            raise self._damaged(f"no weight starts at offset {offset:,}")
        self._require(start, count)
        # Before iOS 18 a tensor of bytes could hold codes of any width.
        codes = (TYPE_CODES.get(type.dtype), TYPE_CODES[DataType.UINT8] if type.dtype.is_packed else None)
        if code not in codes or count != type.byte_count:
            raise self._damaged(
                f"the {count:,} bytes at offset {offset:,} are not the {type} that is declared"
            )
        return Mapped(type, self._bytes[start : start + count], self._path, offset)

    def close(self) -> None:
        self._file.close()


class Blobs:
    """The blobs that the program in `source` names. Each is one object, however often it is named."""

    def __init__(self, source: Path, needs_weights: bool = True) -> None:
        self._source = source
        self._needs_weights = needs_weights
        self._files: dict[str, _WeightFile] = {}
        self._blobs: dict[tuple[str, int, TensorType], Constant] = {}

    def get(self, file_name: str, offset: int, type: TensorType) -> Constant:
        """Return the blob whose record is at `offset` in a weight file."""
        if file_name not in self._files:
            path = files.inside(self._source.parent, file_name.removeprefix(_PREFIX), self._source)
            self._files[file_name] = _WeightFile(path, self._needs_weights)
        key = (file_name, offset, type)
        if key not in self._blobs:
            self._blobs[key] = self._files[file_name].blob(offset, type)
        return self._blobs[key]

    def close(self) -> None:
        """Close the files. The blobs stay mapped."""
        for file in self._files.values():
            file.close()


def belongs_in_blob(constant: Constant) -> bool:
    """Return whether a constant goes in the weight file. Before iOS 18, integers wider than a byte may not."""
    dtype = constant.type.dtype
    storable = dtype in (DataType.FP16, DataType.FP32) or (dtype in TYPE_CODES and dtype.bits <= 8)
    return storable and constant.type.size >= _SMALLEST_BLOB


def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    return offset


def place_blobs(constants: Iterable[Constant]) -> tuple[dict[Constant, int], int]:
    """Lay out the weight file, and return the offset of each blob's record and the file's size."""
    offsets, end = {}, HEADER.size
    for constant in filter(belongs_in_blob, constants):
        offsets[constant] = end + -end % ALIGNMENT
        end = offsets[constant] + RECORD.size + constant.type.byte_count
    return offsets, end


def write_blobs(path: Path, constants: Iterable[Constant], activity: str) -> dict[Constant, int]:
    """Write the weight file, and return the offset of each blob's record."""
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
