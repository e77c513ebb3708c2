"""Map the blobs of a model's weight files. Only their records are read."""

import mmap
import os
from pathlib import Path
from typing import NoReturn

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.coreml.blob_format import HEADER, RECORD, SENTINEL, TYPE_CODES, VERSION
from coremill.formats.mil import Constant, DataType, Mapped, Streamed, TensorType
from coremill.utils import files

_PREFIX = "@model_path/"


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
        self._source, self._needs_weights = source, needs_weights
        self._files: dict[str, _WeightFile] = {}
        self._blobs: dict[tuple[str, int, TensorType], Constant] = {}

    def get(self, file_name: str, offset: int, type: TensorType) -> Constant:
        if file_name not in self._files:
            path = files.inside(self._source.parent, file_name.removeprefix(_PREFIX), self._source)
            self._files[file_name] = _WeightFile(path, self._needs_weights)
        key = (file_name, offset, type)
        if key not in self._blobs:
            self._blobs[key] = self._files[file_name].blob(offset, type)
        return self._blobs[key]

    def close(self) -> None:
        """The blobs stay mapped."""
        for file in self._files.values():
            file.close()
