"""A layer norm without weights, over one axis of a dense array."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from coremill.engines.interpreter.kernels.jit import FLOAT, Cell, Code, Routine, Value, Vector
from coremill.engines.interpreter.kernels.pool import shared_pool
from coremill.formats.tensors import Array, Shape
from coremill.utils.threads import once

_LANES = 16
_FLOATS = Vector(FLOAT, _LANES)


@dataclass(frozen=True)
class Norm:
    """A compiled layer norm. A unit of work is a vector of tokens of [channels, tokens], or else a row of channels."""

    channels: int
    tokens: int
    epsilon: float
    units: int

    @staticmethod
    def of(shape: Shape, axis: int, epsilon: float) -> "Norm | None":
        """Return the norm for this shape and axis, or None if the kernel does not suit them."""
        rows, channels, tokens = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis:][1:])
        if tokens == 1 and channels % _LANES == 0:
            return Norm(channels, 1, epsilon, rows)
        if rows == 1 and tokens % _LANES == 0:
            return Norm(channels, tokens, epsilon, tokens // _LANES)
        return None

    @property
    def routine(self) -> Routine:
        """The machine code."""
        return _routine(self.channels, self.tokens, self.epsilon)

    def bind(self) -> Callable[[Array], Array]:
        """Return a function that normalises an array on all cores."""
        pool, size = shared_pool(), self.units * self.channels * min(self.tokens, _LANES)
        job = pool.job(self.routine, 0, self.units, max(1, self.units // pool.size))

        def standardize(x: Array) -> Array:
            if x.size != size:
                raise ValueError(f"{x.size} values are not the {size} that are declared")
            out = np.empty(x.shape, np.float32)
            pool.run(job, np.ascontiguousarray(x, np.float32), out, 0)
            return out

        return standardize


def _standardize(
    channels: int,
    tokens: int,
    epsilon: float,
    code: Code,
    _: Value,
    x: Value,
    out: Value,
    __: Value,
    first: Value,
    last: Value,
) -> None:
    end, step = channels * tokens * 4, max(tokens, _LANES) * 4
    with code.loop(first, last) as unit:
        start = unit * (channels if tokens == 1 else _LANES) * 4

        def mean(term: Callable[[Value], Value]) -> Value:
            total = Cell(code.value(0.0, _FLOATS))
            with code.loop(0, end, step) as place:
                total.set(total.get() + term((x + start + place).load(_FLOATS)))
            return (total.get().sum().splat(_LANES) if tokens == 1 else total.get()) / float(channels)

        center = mean(lambda values: values)
        variance = mean(lambda values: (values - center) * (values - center))
        scale = code.value(1.0, _FLOATS) / code.call(f"llvm.sqrt.v{_LANES}f32", _FLOATS, variance + epsilon)
        with code.loop(0, end, step) as place:
            (out + start + place).store(((x + start + place).load(_FLOATS) - center) * scale)


@once
def _routine(channels: int, tokens: int, epsilon: float) -> Routine:
    return Routine(partial(_standardize, channels, tokens, epsilon), "iiiiii")
