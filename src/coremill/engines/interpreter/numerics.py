"""How the interpreter's engines differ. All of them hold every float as float32."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from coremill.engines.interpreter.ops import activations, reductions
from coremill.engines.interpreter.ops.table import OpFunction
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array

SMALLEST_NORMAL_HALF = 2.0**-14

_SOFTPLUS_LIMIT = 10.4  # exp(x) passes 2**15 here
_SILU_ERROR = 1e-3


def working_dtype(dtype: DataType) -> np.dtype[Any]:
    """Return the numpy type in which the interpreter holds a MIL type."""
    return np.dtype(np.float32) if dtype.is_float else dtype.numpy


def round_to_half(values: Array, smallest: float = 0.0) -> Array:
    """Round to fp16, and return float32. Magnitudes under `smallest` become zero."""
    rounded = np.asarray(values, np.float16).astype(np.float32)
    if smallest:
        rounded[np.abs(rounded) < smallest] = 0
    return rounded


@dataclass(frozen=True)
class Numerics:
    """How an engine rounds, and which of a device's faults it imitates."""

    rounds: bool = False  # each fp16 result
    smallest: float = 0.0  # fp16 results of a smaller magnitude are lost
    faults: Mapping[str, OpFunction] = field(default_factory=dict)  # replace ops whose result is fp16


def softplus(x: Array) -> Array:
    """Imitate the Neural Engine's softplus, which gives zero for large inputs (N5)."""
    return np.where(x > _SOFTPLUS_LIMIT, 0, activations.softplus(x))


def reduce_log_sum_exp(x: Array, axes: Array | None = None, keep_dims: bool = False) -> Array:
    """Imitate the Neural Engine's form, which does not subtract the maximum and gives zero on overflow (N6)."""
    total = round_to_half(np.asarray(reductions.reduce_sum(np.exp(x), axes, keep_dims)))
    return np.where(np.isinf(total), 0, np.log(total))


def silu(x: Array) -> Array:
    """Imitate the Neural Engine's SiLU error near zero (N7). Only its size is reported, so its shape is a guess."""
    return np.asarray(activations.silu(x) - _SILU_ERROR * np.exp(-x * x))


NEURAL_ENGINE = Numerics(
    rounds=True,
    smallest=SMALLEST_NORMAL_HALF,  # N8
    faults={fault.__name__: fault for fault in (softplus, reduce_log_sum_exp, silu)},
)
