"""Read and write safetensors files a few rows at a time.

The `safetensors` library maps the whole file, so every page that it touches counts as the process's
memory, and it writes only tensors that are already in memory.
"""

import json
import math
import os
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors.casting import cast_weights
from coremill.formats.tensors.lazy import Array, LazyTensor
from coremill.utils.files import parse_json, refuse_lfs_pointer

MAX_HEADER_BYTES = 100 << 20

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_WRAPPERS = re.compile(r"^(?:(?:base_model|model|thinker|language_model|text_model)\.)+")


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """A tensor exactly as a file holds it."""

    dtype: np.dtype[Any]


class OpenFile:
    """A file that several threads read at offsets. It closes with its last tensor."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CoremillError(f"Cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def damaged(self, cause: str) -> CoremillError:
        """Return the error for damage to this file."""
        return CoremillError(f"{self.path} is damaged: {cause}. Download or copy it again.")

    def read(self, offset: int, count: int) -> Array:
        """Read `count` bytes at `offset`, as uint8."""
        if offset + count > self.size:
            raise self.damaged(f"it is cut short, at {self.size} of at least {offset + count} bytes")
        data, done = np.empty(count, np.uint8), 0
        while done < count:
            received = os.preadv(self._descriptor, [data[done:].data], offset + done)
            if not received:
                raise self.damaged("it shrank while it was being read")
            done += received
        return data

    def tensor(self, name: str, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> StoredTensor:
        """Return the contiguous tensor at `offset`, unread. A scalar becomes one row."""
        shape = shape or (1,)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize

        def read_rows(start: int, stop: int) -> Array:
            data = self.read(offset + start * row_bytes, (stop - start) * row_bytes)
            return data.view(dtype).reshape(stop - start, *shape[1:])

        return StoredTensor(name, shape, read_rows, dtype)


def _read_header(file: OpenFile) -> tuple[dict[str, Any], int]:
    refuse_lfs_pointer(file.read(0, min(file.size, 64)).tobytes(), file.path)
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if length > MAX_HEADER_BYTES:
        raise file.damaged(f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    header = parse_json(file.read(8, length).tobytes().decode(errors="replace"), f"The header of {file.path}")
    if not isinstance(header, dict):
        raise file.damaged("its header is not a JSON object")
    header.pop("__metadata__", None)
    return header, 8 + length


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 48 for value in values)


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Check a safetensors file's header, and return its tensors, unread."""
    file = OpenFile(path)
    header, data_start = _read_header(file)
    tensors, spans = {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if (
                _are_sizes(shape) and _are_sizes([start, end]) and len(shape) <= 32
            ):
                if dtype not in DTYPES:
                    raise CoremillError(
                        f"{path}: tensor {name} has type {dtype}. Use a bf16 or fp16 release."
                    )
                if end - start != math.prod(shape) * DTYPES[dtype].itemsize:
                    raise file.damaged(f"tensor {name} has {end - start} bytes, which is not {dtype} {shape}")
                if data_start + end > file.size:
                    raise file.damaged(f"it is cut short, and tensor {name} lies past its end")
                tensors[name] = file.tensor(name, data_start + start, tuple(shape), DTYPES[dtype])
                spans.append((start, end, name))
            case _:
                raise file.damaged(f"the header's entry for {name} is not a tensor")
    reached = 0
    for start, end, name in sorted(spans):
        if start < reached:
            raise file.damaged(f"tensor {name} overlaps another")
        reached = end
    return tensors


def stored_as(tensor: LazyTensor, dtype: np.dtype[Any]) -> StoredTensor:
    """Return `tensor`, to be cast to float16 or float32 as it is read."""

    def read_rows(start: int, stop: int) -> Array:
        return cast_weights(tensor.read_rows(start, stop), dtype, tensor.name)

    return StoredTensor(tensor.name, tensor.shape, read_rows, dtype)


def write_safetensors(path: Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Write a safetensors file, a block of rows at a time."""
    # The widest types come first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + tensor.size * tensor.dtype.itemsize
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            for block in tensor.blocks():
                file.write(np.ascontiguousarray(block).view(np.uint8).data)


def plain_name(stored: str) -> str:
    """Strip wrapper prefixes from a weight's name: `model.language_model.layers.0.x` becomes `layers.0.x`."""
    return _WRAPPERS.sub("", stored)
