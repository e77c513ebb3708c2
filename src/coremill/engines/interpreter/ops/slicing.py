"""Slices, and the states that are written through them."""

import numpy as np

from coremill.engines.interpreter.ops.table import ints, moving_op
from coremill.formats.tensors import Array

Index = tuple[slice | int, ...]


def slice_index(
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> Index:
    """Convert MIL's slice parameters to a numpy index."""
    rank = begin.size
    steps = [1] * rank if stride is None else stride.tolist()
    masks = (
        [False] * rank if mask is None else mask.tolist() for mask in (begin_mask, end_mask, squeeze_mask)
    )
    return tuple(
        (0 if from_start else first)
        if squeezed
        else slice(None if from_start else first, None if to_end else last, step)
        for first, last, step, from_start, to_end, squeezed in zip(
            begin.tolist(), end.tolist(), steps, *masks, strict=True
        )
    )


def assign(target: Array, index: Index, update: Array) -> Array:
    """Write `update` into a slice. Unlike numpy, never broadcast: a slice that runs past the end is an error."""
    place = target[*index, ...]
    if place.shape != update.shape and (place.size, update.size) != (1, 1):
        raise ValueError(f"the update has shape {list(update.shape)}, but the slice has {list(place.shape)}")
    place[...] = update
    return target


@moving_op
def slice_by_index(
    x: Array,
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> Array:
    """Slice by bounds and strides."""
    return x[*slice_index(begin, end, stride, begin_mask, end_mask, squeeze_mask), ...]


@moving_op
def slice_update(
    x: Array,
    update: Array,
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> Array:
    """Return a copy of `x` with a slice replaced."""
    return assign(x.copy(), slice_index(begin, end, stride, begin_mask, end_mask, squeeze_mask), update)


@moving_op
def slice_by_size(x: Array, begin: Array, size: Array) -> Array:
    """Slice by starts and sizes. A size of -1 runs to the end."""
    starts = [
        first + length if first < 0 else first for first, length in zip(ints(begin), x.shape, strict=True)
    ]
    return x[tuple(slice(at, None if n < 0 else at + n) for at, n in zip(starts, ints(size), strict=True))]


@moving_op
def crop(x: Array, crop_height: Array, crop_width: Array) -> Array:
    """Crop the last two axes."""
    (top, bottom), (left, right) = ints(crop_height), ints(crop_width)
    return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


@moving_op
def read_state(input: Array) -> Array:
    """Return the state's own array."""
    return input


@moving_op
def write_state(input: Array, data: Array) -> list[Array]:
    """Copy `data` into the state."""
    if data is not input:
        np.copyto(input, data.reshape(input.shape))
    return []
