"""Estimate how long a calibration will take, from its arithmetic and this machine's speed."""

import time
from collections.abc import Iterable

import numpy as np

from coremill.formats.tensors import LazyTensor
from coremill.utils.threads import core_count

_SIDE = 768
_MOST_USEFUL_CORES = 4  # the statistics are summed in two halves, so more cores gain little
# In multiply-adds at BLAS's speed. They fit SmolLM2-135M, and come out a little low at 1.7B.
_FOR_AN_ACTIVATION = 700
_FOR_A_WEIGHT = 6000
_WITH_GRADIENTS = 2


def _multiply_adds_a_second() -> float:
    """Time a small product. Call it while BLAS is limited to one thread."""
    square = np.ones((_SIDE, _SIDE), np.float32)

    def seconds() -> float:
        started = time.perf_counter()
        np.matmul(square, square)
        return time.perf_counter() - started

    return _SIDE**3 / max(min(seconds() for _ in range(3)), 1e-6)


def expected_seconds(matrices: Iterable[LazyTensor], tokens: int, exact_tokens: int, tunes: bool) -> float:
    """Return the time to calibrate `matrices` on `tokens`, of which the exact model runs on `exact_tokens`."""
    work = 0.0
    for matrix in matrices:
        rows, columns = matrix.shape[0], matrix.size // matrix.shape[0]
        running = (tokens + exact_tokens) * (matrix.size + _FOR_AN_ACTIVATION * (rows + columns) / 2)
        statistics = tokens * columns**2 / 2 + exact_tokens * matrix.size
        work += running + statistics + matrix.size * (_FOR_A_WEIGHT + 3 * columns)
    speed = _multiply_adds_a_second() * min(core_count(), _MOST_USEFUL_CORES)
    return work * (_WITH_GRADIENTS if tunes else 1) / speed
