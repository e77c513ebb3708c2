"""Normalisation."""

import numpy as np

from coremill.engines.interpreter.ops.activations import per_channel
from coremill.engines.interpreter.ops.table import Scalar, ints, op
from coremill.formats.tensors import Array


def standardize(x: Array, axes: tuple[int, ...], epsilon: Scalar) -> Array:
    """Normalise to zero mean and unit variance over `axes`."""
    total = np.add.reduce(x, axes, keepdims=True)
    share = total.size / max(x.size, 1)
    centered = x - total * share
    centered /= np.sqrt(np.add.reduce(centered * centered, axes, keepdims=True) * share + epsilon)
    return centered


def _affine(x: Array, gamma: Array | None, beta: Array | None, axes: tuple[int, ...]) -> Array:
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    scaled = x if gamma is None else x * gamma.reshape(shape)
    return scaled if beta is None else scaled + beta.reshape(shape)


@op
def layer_norm(
    x: Array,
    axes: Array | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: Scalar = 1e-5,
) -> Array:
    """Normalise over `axes`, then scale and shift."""
    over = tuple(range(x.ndim)) if axes is None else tuple(axis % x.ndim for axis in ints(axes))
    return _affine(standardize(x, over, epsilon), gamma, beta, over)


@op
def instance_norm(
    x: Array, gamma: Array | None = None, beta: Array | None = None, epsilon: Scalar = 1e-5
) -> Array:
    """Normalise each channel over its spatial axes, then scale and shift."""
    return _affine(standardize(x, tuple(range(2, x.ndim)), epsilon), gamma, beta, (1,))


@op
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: Scalar = 1e-5,
) -> Array:
    """Normalise each channel by a given mean and variance, then scale and shift."""
    deviation = np.sqrt(np.add(per_channel(variance, x), epsilon))
    return _affine((x - per_channel(mean, x)) / deviation, gamma, beta, (1,))


@op
def l2_norm(x: Array, epsilon: Scalar = 1e-6) -> Array:
    """Divide by the L2 norm over the last three axes."""
    return np.asarray(x / np.sqrt(np.add(np.sum(x * x, (-3, -2, -1), keepdims=True), epsilon)))


@op
def local_response_norm(
    x: Array, size: Array, alpha: Scalar = 1e-4, beta: Scalar = 0.75, k: Scalar = 1.0
) -> Array:
    """Divide by a power of the sum of squares over `size` neighbouring channels."""
    width = int(size)
    squares = np.pad(x * x, [(0, 0), (width // 2, (width - 1) // 2), *[(0, 0)] * (x.ndim - 2)])
    sums = np.lib.stride_tricks.sliding_window_view(squares, width, 1).sum(-1)
    return np.asarray(x / (k + alpha / width * sums) ** beta)
