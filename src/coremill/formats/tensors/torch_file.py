"""Read the tensors of a `torch.save` file, without torch and without running anything that it names."""

import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.tensors.lazy import Array
from coremill.formats.tensors.safetensors_file import DTYPES, MAX_HEADER_BYTES, OpenFile, StoredTensor
from coremill.utils.files import refuse_lfs_pointer

_STORAGE_TYPES = {
    "BFloat16Storage": "BF16",
    "BoolStorage": "BOOL",
    "ByteStorage": "U8",
    "CharStorage": "I8",
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "IntStorage": "I32",
    "LongStorage": "I64",
}
_ZIP_LOCAL_HEADER = 30  # bytes; the last four give the lengths of the name and the extra field


@dataclass(frozen=True)
class _View:
    storage: tuple[str, str]  # its key in the archive, and its type
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorsOnly(pickle.Unpickler):
    """An unpickler that builds only tensor views. A pickle can call nothing but what `find_class` returns."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        super().__init__(stream)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise UnsupportedError(
            f"{self._path} asks to run {module}.{name}, and coremill reads only plain tensors from such a file. "
            "Save a plain state_dict, or use safetensors."
        )

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, dtype, key, *_ = pid
        return key, dtype


def _open_view(file: OpenFile, entry: zipfile.ZipInfo, name: str, view: _View) -> StoredTensor:
    dtype = DTYPES[view.storage[1]]
    shape = view.shape or (1,)
    strides = view.strides or (1,)
    if not all(type(n) is int and n >= 0 for n in (view.offset, *shape, *strides)):
        raise file.damaged(f"tensor {name} has an impossible shape")

    def reach(rows: int) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip((rows, *shape[1:]), strides, strict=True))

    lengths = file.read(entry.header_offset + _ZIP_LOCAL_HEADER - 4, 4).view("<u2")
    start = entry.header_offset + _ZIP_LOCAL_HEADER + int(lengths.sum()) + view.offset * dtype.itemsize
    needed = (view.offset + max(reach(shape[0]), math.prod(shape))) * dtype.itemsize
    if entry.compress_type != zipfile.ZIP_STORED or needed > entry.file_size:
        raise file.damaged(f"tensor {name} does not lie within its storage")

    def read_rows(first: int, stop: int) -> Array:
        data = file.read(start + first * strides[0] * dtype.itemsize, reach(stop - first) * dtype.itemsize)
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return np.ascontiguousarray(np.ndarray((stop - first, *shape[1:]), dtype, data, 0, byte_strides))

    return StoredTensor(name, shape, read_rows, dtype)


def open_torch_file(path: Path) -> dict[str, StoredTensor]:
    """Return the tensors of a saved `state_dict`, unread."""
    file = OpenFile(path)
    start = file.read(0, min(file.size, 64)).tobytes()
    refuse_lfs_pointer(start, path)
    if start.startswith(b"\x80"):
        raise UnsupportedError(
            f"{path} is in the format of PyTorch before 1.6. Load it there and save it again."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if entries["data.pkl"].file_size > MAX_HEADER_BYTES:
                raise file.damaged(f"its index is larger than {MAX_HEADER_BYTES} bytes")
            with archive.open(entries["data.pkl"]) as stream:
                views = _TensorsOnly(stream, path).load()
        if not (isinstance(views, dict) and all(isinstance(view, _View) for view in views.values())):
            raise UnsupportedError(
                f"{path} holds more than named tensors. Save the model's plain state_dict."
            )
        return {
            str(name): _open_view(file, entries[f"data/{view.storage[0]}"], name, view)
            for name, view in views.items()
        }
    except CoremillError:
        raise
    except Exception as error:  # a garbled archive or pickle can raise nearly anything
        raise file.damaged(f"it is not a readable PyTorch file ({error!r})") from None
