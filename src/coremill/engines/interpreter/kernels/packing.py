"""Recognise the weights that a `PackedMatrix` can hold."""

import math
from collections.abc import Mapping

import numpy as np

from coremill.engines.interpreter.kernels.formats import (
    SPAN,
    AffineFormat,
    NibblePalette,
    PaletteFormat,
    PlainFormat,
    WeightFormat,
    palette_planes,
)
from coremill.engines.interpreter.kernels.jit import host
from coremill.engines.interpreter.kernels.matrix import PackedMatrix
from coremill.engines.interpreter.kernels.wide_palettes import WIDE_SPAN, LargePalette, SmallPalette
from coremill.formats.mil import Constant, DataType
from coremill.formats.tensors import Array, Shape

_FLOATS = (DataType.FP16, DataType.FP32)
_STEPS = (DataType.INT8, DataType.UINT8, DataType.INT4, DataType.UINT4)
_MAX_COLUMNS = 1 << 16  # a tile of rows is expanded on the stack
Inputs = Mapping[str, Constant]


def _stored(constant: Constant) -> Array:
    pieces = list(constant.storage())
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _columns(shape: Shape) -> int:
    """Return a weight's column count. A convolution's channels and taps count together."""
    return math.prod(shape[1:])


def _is_matrix(shape: Shape) -> bool:
    columns = _columns(shape)
    return len(shape) >= 2 and shape[0] > 0 and 0 < columns <= _MAX_COLUMNS and columns % SPAN == 0


def _palette_format(bits: int, entries: Array, columns: int) -> tuple[WeightFormat, Array]:
    """Return the fastest palette format for this processor, and its tables, from [groups, entries]."""
    is_wide = host().is_wide and columns % WIDE_SPAN == 0
    if is_wide and bits <= 4:
        return SmallPalette(bits), SmallPalette.tables(entries)
    if is_wide and host().has("avx512vbmi") and entries.dtype == np.float16:
        return LargePalette(bits), LargePalette.tables(entries)
    if bits == 4 and entries.dtype == np.float16 and columns % NibblePalette.span == 0:
        return NibblePalette(bits, entries.itemsize), NibblePalette.tables(entries)
    return PaletteFormat(bits, entries.itemsize), palette_planes(entries)


def _palette(inputs: Inputs, shape: Shape) -> PackedMatrix | None:
    indices, lut = inputs["indices"], inputs["lut"]
    sizes = lut.type.static_shape
    groups, entries = (sizes[0], sizes[-2]) if len(sizes) > 2 else (1, lut.type.size)
    bits = entries.bit_length() - 1
    is_by_rows = 0 < lut.type.size == groups * entries and shape[0] % groups == 0
    if not (is_by_rows and lut.type.dtype in _FLOATS and entries in (2, 4, 8, 16, 64, 256)):
        return None
    if indices.type.byte_count * 8 != math.prod(shape) * bits:
        return None
    format, tables = _palette_format(bits, lut.array().reshape(groups, entries), _columns(shape))
    return PackedMatrix(format, _stored(indices), shape[0], _columns(shape), tables)


def _affine(data: Constant, scale: Array, offset: Array, shape: Shape, rounds: bool) -> PackedMatrix | None:
    """Pack integer weights. `scale` and `offset` are [groups of rows, blocks of columns]."""
    if scale.ndim != 2:
        return None
    tables = np.stack(np.broadcast_arrays(scale, offset), -1, dtype=np.float32)
    rows, columns = shape[0], _columns(shape)
    groups, blocks = tables.shape[:2]
    dtype = data.type.dtype
    if dtype not in _STEPS or data.type.shape != shape or rows % groups or columns % (blocks * SPAN):
        return None
    block = columns // blocks if blocks > 1 else None
    format = AffineFormat(dtype.bits, dtype.numpy.kind == "i", block, rounds, bool(offset.any()))
    return PackedMatrix(format, _stored(data), rows, columns, tables)


def pack_plain(constant: Constant) -> PackedMatrix | None:
    """Wrap an uncompressed weight, or return None if the kernels cannot read it."""
    shape, dtype = constant.type.static_shape, constant.type.dtype
    if dtype not in _FLOATS or not _is_matrix(shape):
        return None
    format = PlainFormat(dtype.bits)
    return PackedMatrix(format, _stored(constant), shape[0], _columns(shape), np.zeros((1, 1)))


def pack_compressed(op_type: str, inputs: Inputs, shape: Shape, rounds: bool) -> PackedMatrix | None:
    """Wrap a `constexpr_*` weight of the dense `shape`, or return None. With `rounds`, values round to fp16."""
    if not _is_matrix(shape):
        return None
    if op_type == "constexpr_lut_to_dense":
        return _palette(inputs, shape)
    if op_type == "constexpr_blockwise_shift_scale":
        scale = inputs["scale"].array()
        offset = inputs["offset"].array() if "offset" in inputs else np.zeros_like(scale)
        if math.prod(blocks := scale.shape[:2]) != scale.size:  # it varies along the taps
            return None
        return _affine(inputs["data"], scale.reshape(blocks), offset.reshape(blocks), shape, rounds)
    if op_type == "constexpr_affine_dequantize" and inputs["axis"].array() % len(shape) == 0:
        scale, offset = (inputs[name].array().reshape(-1, 1) for name in ("scale", "zero_point"))
        return _affine(inputs["quantized_data"], scale, offset, shape, rounds)
    return None
