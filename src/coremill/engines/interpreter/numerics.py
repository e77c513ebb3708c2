"""How the interpreter's engines differ. All of them hold every float as float32."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from coremill.engines.interpreter.ops.table import OpFunction
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array

SMALLEST_NORMAL_HALF = 2.0**-14


def working_dtype(dtype: DataType) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype.is_float else dtype.numpy


def round_to_half(values: Array, smallest: float = 0.0) -> Array:
    """The nearest fp16 values, as float32. Magnitudes under `smallest` become zero."""
    rounded = np.asarray(values, np.float16).astype(np.float32)
    if smallest:
        rounded[np.abs(rounded) < smallest] = 0
    return rounded


@dataclass(frozen=True)
class Numerics:
    rounds: bool = False  # each fp16 result
    smallest: float = 0.0  # fp16 results of a smaller magnitude are lost
    faults: Mapping[str, OpFunction] = field(default_factory=dict)  # replace ops whose result is fp16
