"""Pack a host table in MLX's affine form, which hosts already read."""

import numpy as np

from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.casting import cast_weights
from coremill.formats.tensors.packing import AffineTensor, pack_bits
from coremill.formats.tensors.safetensors_file import StoredTensor

_GROUPS = (64, 32)  # of those that MLX takes


def pack_table(name: str, table: LazyTensor, bits: int) -> AffineTensor | None:
    """Quantise a table to `bits` in groups of columns. Returns None if its rows do not fill whole words."""
    count, width = table.shape
    if width * bits % 32:
        return None
    group = next((group for group in _GROUPS if width % group == 0), width)
    name = name.removesuffix(".weight")
    most = (1 << bits) - 1
    dtype = np.dtype(np.float16)

    def parts(start: int, stop: int) -> tuple[Array, Array, Array]:
        rows = table.read_rows(start, stop).astype(np.float32).reshape(stop - start, -1, group)
        low, high = rows.min(axis=2), rows.max(axis=2)
        cast_weights(high, dtype, table.name)  # refuses what a port could not carry
        step = np.maximum((high - low) / most, np.finfo(dtype).smallest_subnormal)
        return rows, cast_weights(step, dtype, table.name), cast_weights(low, dtype, table.name)

    def codes(start: int, stop: int) -> Array:
        rows, step, low = parts(start, stop)
        chosen = np.clip(np.rint((rows - low[..., None]) / step[..., None]), 0, most)
        return np.ascontiguousarray(pack_bits(chosen, bits)).view(np.uint32).reshape(stop - start, -1)

    def of_groups(key: str, index: int) -> StoredTensor:
        def read_rows(start: int, stop: int) -> Array:
            starts = range(start, stop, 256)  # a block of these few columns would span far too many rows
            return np.concatenate([parts(first, min(first + 256, stop))[index] for first in starts])

        return StoredTensor(f"{name}.{key}", (count, width // group), read_rows, dtype)

    packed = StoredTensor(f"{name}.weight", (count, width * bits // 32), codes, np.dtype(np.uint32))
    return AffineTensor.from_parts(packed, of_groups("scales", 1), of_groups("biases", 2), bits)
