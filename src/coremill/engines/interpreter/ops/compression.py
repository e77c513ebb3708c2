"""Compressed weights (`constexpr_*`) and quantised activations."""

import math

import numpy as np

from coremill.engines.interpreter.ops.table import ints, op
from coremill.formats.tensors import Array, Shape
from coremill.formats.tensors.packing import unpack_bits


def _along(values: Array, axis: Array | None, rank: int) -> Array:
    if axis is None or values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if at == int(axis) % rank else 1 for at in range(rank)])


def _over_blocks(values: Array, shape: Shape) -> Array:
    """Repeat one value for each block so that it broadcasts to `shape`."""
    for axis, (blocks, size) in enumerate(zip(values.shape, shape, strict=True)):
        if blocks not in (1, size):
            values = values.repeat(size // blocks, axis)
    return values


def _spread(mask: Array, values: Array) -> Array:
    dense = np.zeros(mask.shape, values.dtype)
    dense[mask != 0] = values
    return dense


@op
def quantize(
    input: Array, scale: Array, output_dtype: str, zero_point: Array | None = None, axis: Array | None = None
) -> Array:
    """Return round(input / scale) + zero_point, clipped to the output type."""
    steps = np.round(input / _along(scale, axis, input.ndim))
    limits = np.iinfo(output_dtype)
    shifted = steps if zero_point is None else steps + _along(zero_point, axis, input.ndim)
    return np.clip(shifted, limits.min, limits.max)


@op
def dequantize(
    input: Array, scale: Array, zero_point: Array | None = None, axis: Array | None = None
) -> Array:
    """Return (input - zero_point) * scale."""
    steps = input.astype(np.float32)
    if zero_point is not None:
        steps -= _along(zero_point, axis, input.ndim)
    return steps * _along(scale, axis, input.ndim)


@op
def constexpr_affine_dequantize(quantized_data: Array, zero_point: Array, scale: Array, axis: Array) -> Array:
    """Dequantise a weight with one scale, or one for each index of `axis`."""
    return dequantize(quantized_data, scale, zero_point, axis)


@op
def constexpr_blockwise_shift_scale(data: Array, scale: Array, offset: Array | None = None) -> Array:
    """Dequantise a weight with a scale and an offset for each block."""
    steps = data.astype(np.float32)
    if offset is not None:
        steps -= _over_blocks(offset, data.shape)
    return steps * _over_blocks(scale, data.shape)


@op
def constexpr_cast(source_val: Array, output_dtype: str) -> Array:
    """Return the weight, which the caller casts."""
    return source_val


@op
def constexpr_lut_to_dense(
    indices: Array, lut: Array, shape: Array | None = None, vector_axis: Array | None = None
) -> Array:
    """Look up a palettized weight. `lut` is [*groups, entry, vector]; before iOS 18, `indices` are packed bytes."""
    if shape is not None:
        codes = unpack_bits(indices.reshape(-1), lut.size.bit_length() - 1, math.prod(ints(shape)))
        return lut[codes].reshape(ints(shape))
    *groups, entries, width = lut.shape
    first_entries = np.arange(math.prod(groups), dtype=np.int32).reshape(groups) * entries
    vectors = lut.reshape(-1, width).take(indices + _over_blocks(first_entries, indices.shape), 0)
    axis = 0 if vector_axis is None else int(vector_axis) % indices.ndim
    return np.moveaxis(vectors, -1, axis + 1).reshape(*indices.shape[:axis], -1, *indices.shape[axis + 1 :])


@op
def constexpr_sparse_to_dense(nonzero_data: Array, mask: Array, shape: Array | None = None) -> Array:
    """Spread the nonzero values over their mask. Before iOS 18, `mask` is packed bytes and `shape` is given."""
    if shape is not None:
        mask = unpack_bits(mask.reshape(-1), 1, math.prod(ints(shape))).reshape(ints(shape))
    return _spread(mask, nonzero_data)


@op
def constexpr_lut_to_sparse(
    indices_mask: Array, indices_nonzero_data: Array, lut: Array, vector_axis: Array | None = None
) -> list[Array]:
    """Look up a sparse palettized weight, and return its mask and nonzero values."""
    dense = constexpr_lut_to_dense(_spread(indices_mask, indices_nonzero_data), lut, None, vector_axis)
    mask = indices_mask if vector_axis is None else indices_mask.repeat(lut.shape[-1], int(vector_axis))
    return [mask, dense[mask != 0]]


@op
def constexpr_sparse_blockwise_shift_scale(
    data_mask: Array, nonzero_data: Array, scale: Array, offset: Array | None = None
) -> list[Array]:
    """Dequantise a sparse weight by blocks, and return its mask and nonzero values."""
    dense = constexpr_blockwise_shift_scale(_spread(data_mask, nonzero_data), scale, offset)
    return [data_mask, dense[data_mask != 0]]
