"""Faults that others have reported on the Neural Engine. A model of the hardware, not a measurement."""

import numpy as np

from coremill.engines.interpreter.numerics import SMALLEST_NORMAL_HALF, Numerics, round_to_half
from coremill.engines.interpreter.ops import activations, reductions
from coremill.formats.tensors import Array

_SOFTPLUS_LIMIT = 10.4  # exp(x) passes 2**15 here
_SILU_ERROR = 1e-3


def softplus(x: Array) -> Array:
    """N5: large inputs give zero."""
    return np.where(x > _SOFTPLUS_LIMIT, 0, activations.softplus(x))


def reduce_log_sum_exp(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """N6: the maximum is not taken out first, and a sum that overflows gives zero."""
    total = round_to_half(np.asarray(reductions.reduce_sum(np.exp(x), axes, keep_dims)))
    return np.where(np.isinf(total), 0, np.log(total))


def silu(x: Array) -> Array:
    """N7: an absolute error near zero. Only its size is reported, so its shape here is a guess."""
    return np.asarray(activations.silu(x) - _SILU_ERROR * np.exp(-x * x))


NEURAL_ENGINE = Numerics(
    rounds=True,
    smallest=SMALLEST_NORMAL_HALF,  # N8
    faults={fault.__name__: fault for fault in (softplus, reduce_log_sum_exp, silu)},
)
