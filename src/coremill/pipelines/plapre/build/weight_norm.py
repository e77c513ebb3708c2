"""Read convolutions that were saved with torch's weight norm, in either of its spellings, or with it folded in."""

from functools import cache

import numpy as np

from coremill.builder.checkpoint import Weights
from coremill.formats.tensors import Array, LazyTensor

_SPELLINGS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)


def _names(weights: Weights) -> tuple[str, str] | None:
    return next((names for names in _SPELLINGS if any(map(weights.has, names))), None)


def stored_shape(weights: Weights) -> tuple[int, ...]:
    """Return the shape of a convolution's weight, however it was saved."""
    names = _names(weights)
    return weights.peek(names[1] if names else "weight").shape


def read_normed(weights: Weights, *shape: int, axis: int = 0) -> LazyTensor:
    """Read a weight with its weight norm folded in. Each index of `axis` has a gain, which becomes its norm."""
    names = _names(weights)
    if not names:
        return weights.take("weight", *shape)
    direction = weights.take(names[1], *shape)
    gains = weights.take(names[0], *(size if n == axis else 1 for n, size in enumerate(shape)))
    others = tuple(n for n in range(len(shape)) if n != axis)

    @cache
    def factors() -> Array:
        squares = [np.square(block.astype(float)).sum(others, keepdims=True) for block in direction.blocks()]
        with np.errstate(all="ignore"):  # a weight that is not finite is refused as it is written
            return np.asarray(gains.floats() / np.sqrt(sum(squares) if axis else np.concatenate(squares)))

    def read_rows(start: int, stop: int) -> Array:
        rows = direction.read_rows(start, stop).astype(np.float32)
        return np.asarray(rows * (factors() if axis else factors()[start:stop]), np.float32)

    return LazyTensor(f"{weights.prefix}weight", shape, read_rows)
