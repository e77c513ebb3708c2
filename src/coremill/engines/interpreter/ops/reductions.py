"""Ops that reduce, accumulate or sort along axes."""

import numpy as np

from coremill.engines.interpreter.ops.table import ints, op
from coremill.formats.tensors import Array


def _axes(axes: Array | None) -> tuple[int, ...] | None:
    return None if axes is None else ints(axes)


@op
def reduce_sum(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the sum over `axes`."""
    return np.sum(x, _axes(axes), keepdims=keep_dims)


@op
def reduce_mean(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the mean over `axes`."""
    return np.asarray(np.mean(x, _axes(axes), keepdims=keep_dims))


@op
def reduce_prod(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the product over `axes`."""
    return np.asarray(np.prod(x, _axes(axes), keepdims=keep_dims))


@op
def reduce_max(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the maximum over `axes`."""
    return np.asarray(np.max(x, _axes(axes), keepdims=keep_dims))


@op
def reduce_min(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the minimum over `axes`."""
    return np.asarray(np.min(x, _axes(axes), keepdims=keep_dims))


@op
def reduce_l1_norm(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the sum of magnitudes over `axes`."""
    return reduce_sum(np.abs(x), axes, keep_dims)


@op
def reduce_sum_square(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the sum of squares over `axes`."""
    return reduce_sum(x * x, axes, keep_dims)


@op
def reduce_l2_norm(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the L2 norm over `axes`."""
    return np.sqrt(reduce_sum_square(x, axes, keep_dims))


@op
def reduce_log_sum(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return the log of the sum over `axes`."""
    return np.log(reduce_sum(x, axes, keep_dims))


@op
def reduce_log_sum_exp(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Return log(sum(exp(x))) over `axes`, without overflow."""
    peak = np.nan_to_num(reduce_max(x, axes, True), posinf=0, neginf=0)
    shifted = reduce_log_sum(np.exp(x - peak), axes, keep_dims)
    return np.asarray(shifted + peak.reshape(shifted.shape))


@op
def reduce_argmax(x: Array, axis: Array | int = -1, keep_dims: bool = False, output_dtype: str = "") -> Array:
    """Return the index of the maximum along `axis`."""
    return np.asarray(np.argmax(x, int(axis), keepdims=keep_dims))


@op
def reduce_argmin(x: Array, axis: Array | int = -1, keep_dims: bool = False, output_dtype: str = "") -> Array:
    """Return the index of the minimum along `axis`."""
    return np.asarray(np.argmin(x, int(axis), keepdims=keep_dims))


@op
def cumsum(x: Array, axis: Array | int = 0, exclusive: bool = False, reverse: bool = False) -> Array:
    """Return the running sum along `axis`."""
    direction = slice(None, None, -1 if reverse else 1)
    sums = np.cumsum(np.moveaxis(x, int(axis), 0)[direction], 0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[direction], 0, int(axis))


@op
def argsort(x: Array, axis: Array | int = -1, ascending: bool = False) -> Array:
    """Return the indices that sort along `axis`. Equal values keep their order."""
    descending = np.negative if x.dtype.kind == "f" else np.invert
    return np.argsort(x if ascending else descending(x), int(axis), kind="stable")


@op
def topk(
    x: Array,
    k: Array | int = 1,
    axis: Array | int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "",
) -> list[Array]:
    """Return the `k` largest or smallest values along `axis`, and their indices."""
    indices = argsort(x, axis, ascending).take(np.arange(int(k)), int(axis))
    values = np.take_along_axis(x, indices, int(axis))
    return [values, indices] if return_indices else [values]
