"""Gather and scatter. A negative index counts from the end, and one out of range is an error."""

import numpy as np

from coremill.engines.interpreter.ops.table import choose, moving_op, op
from coremill.formats.tensors import Array

_COMBINE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}


@moving_op
def gather(
    x: Array,
    indices: Array,
    axis: Array | int = 0,
    batch_dims: Array | int = 0,
    validate_indices: bool = False,
) -> Array:
    """Take `indices` along `axis`, separately for each of the leading `batch_dims`."""
    at = int(axis) % x.ndim
    if batch_dims == 0:
        return x.take(indices, at)
    return np.stack([gather(*pair, at - 1, int(batch_dims) - 1) for pair in zip(x, indices, strict=True)])


@moving_op
def gather_along_axis(
    x: Array, indices: Array, axis: Array | int = 0, validate_indices: bool = False
) -> Array:
    """Take one element along `axis` for each of `indices`."""
    return np.take_along_axis(x, indices, int(axis))


@moving_op
def gather_nd(x: Array, indices: Array, batch_dims: Array | int = 0, validate_indices: bool = False) -> Array:
    """Take the slices whose coordinates are on the last axis of `indices`."""
    batches = np.indices(indices.shape[:-1], sparse=True)[: int(batch_dims)]
    return np.asarray(x[*batches, *np.moveaxis(indices, -1, 0)])


def _scattered(data: Array, index: tuple[Array | slice, ...], updates: Array, mode: str) -> Array:
    result = data.copy()
    if mode == "update":
        result[index] = updates
    else:
        choose(_COMBINE, mode).at(result, index, updates)
    return result


@op
def scatter(
    data: Array,
    indices: Array,
    updates: Array,
    axis: Array | int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Array:
    """Combine `updates` into the slices of `data` at `indices` along `axis`."""
    return _scattered(data, (*[slice(None)] * (int(axis) % data.ndim), indices), updates, mode)


@op
def scatter_along_axis(
    data: Array,
    indices: Array,
    updates: Array,
    axis: Array | int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Array:
    """Combine each of `updates` into one element along `axis`."""
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[int(axis)] = indices
    return _scattered(data, tuple(index), updates, mode)


@op
def scatter_nd(
    data: Array, indices: Array, updates: Array, mode: str = "add", validate_indices: bool = False
) -> Array:
    """Combine `updates` into the slices whose coordinates are on the last axis of `indices`."""
    return _scattered(data, tuple(np.moveaxis(indices, -1, 0)), updates, mode)
