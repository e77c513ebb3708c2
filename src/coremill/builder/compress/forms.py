"""Compressed weights as the inputs of Core ML's `constexpr_*` ops. Each is fitted when it is written."""

import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from coremill.builder.compress.palette import Palette
from coremill.formats.mil import Constant, DataType, Immediate, Streamed, TensorType
from coremill.formats.mil.constants import to_storage
from coremill.formats.mil.weights import CompressedWeight
from coremill.formats.tensors import Array, Shape

Stored = dict[str, Array]  # the bytes of each part
_LARGE = ("indices", "quantized_data")


def _lazy_parts(types: Mapping[str, TensorType], fit: Callable[[], Stored]) -> dict[str, Constant]:
    """Return constants that share one call of `fit`. The large part is freed as soon as it has been handed over."""
    lock, ready = threading.Lock(), Stored()

    def part(name: str) -> Streamed:
        def produce() -> Iterator[Array]:
            with lock:
                if name not in ready:
                    ready.update(fit())
                stored = ready.pop(name) if name in _LARGE else ready[name]
            yield stored

        return Streamed(types[name], produce)

    return {name: part(name) for name in types}


def stored_palette(palette: Palette, dtype: DataType) -> Stored:
    """Return the stored bytes of a palette's codes, tables and scales."""
    bits = palette.tables.shape[1].bit_length() - 1
    floats = {"lut": palette.tables, "rows": palette.row_scales, "columns": palette.column_scales}
    stored = {name: to_storage(values, dtype) for name, values in floats.items() if values is not None}
    return {"indices": to_storage(palette.codes, DataType(f"uint{bits}")), **stored}


def palette_weight(
    label: str, shape: Shape, bits: int, group: int, dtype: DataType, scaled: bool, fit: Callable[[], Stored]
) -> CompressedWeight:
    """Describe a weight for `constexpr_lut_to_dense`. The tables are grouped along output rows only (Q3)."""
    types = {
        "indices": TensorType(DataType(f"uint{bits}"), shape),
        "lut": TensorType(dtype, (shape[0] // group, *[1] * (len(shape) - 1), 1 << bits, 1)),
    }
    if scaled:
        area = [1] * (len(shape) - 2)  # a convolution has axes after its channels, and `linear` has none
        types["rows"] = TensorType(dtype, (1, shape[0], *area))
        types["columns"] = TensorType(dtype, (1, shape[1], *area))
    parts = _lazy_parts(types, fit)
    rows, columns = parts.pop("rows", None), parts.pop("columns", None)
    return CompressedWeight(label, "constexpr_lut_to_dense", parts, rows, columns)


def int8_weight(label: str, shape: Shape, dtype: DataType, fit: Callable[[], Stored]) -> CompressedWeight:
    """Describe a weight for `constexpr_affine_dequantize`, with a scale for each row."""
    types = {"quantized_data": TensorType(DataType.INT8, shape), "scale": TensorType(dtype, shape[:1])}
    fixed = {"zero_point": Immediate(np.array(0, np.int8)), "axis": Immediate(np.array(0, np.int32))}
    return CompressedWeight(label, "constexpr_affine_dequantize", _lazy_parts(types, fit) | fixed)
