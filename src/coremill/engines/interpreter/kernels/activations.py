"""Activations. In numpy the exact GELU takes twenty passes over an encoder's widest tensor, and a sine one core."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from coremill.engines.interpreter.kernels.attention import LANES, exp_of_negative
from coremill.engines.interpreter.kernels.jit import FLOAT, INT, Code, Routine, Value, Vector
from coremill.engines.interpreter.kernels.pool import shared_pool
from coremill.engines.interpreter.ops.elementwise import ERF_SLOPE, ERF_TAIL
from coremill.formats.tensors import Array
from coremill.utils.threads import once

_FLOATS = Vector(FLOAT, LANES)
_PIECE_VECTORS = 1 << 12
_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1)]
_LARGEST_ANGLE = 1e5  # past this, float32 cannot count the half turns


def gelu_of(x: Value) -> Value:
    """Emit exact GELU."""
    code = x.code
    one, distance = code.value(1.0, x.type), _magnitude(x) * math.sqrt(0.5)
    t, series = one / (distance * ERF_SLOPE + 1.0), code.value(0.0, x.type)
    for coefficient in reversed(ERF_TAIL):
        series = code.value(coefficient / 2, x.type).plus_product(series, t)
    tail = series * t * exp_of_negative(distance * distance * -1.0)
    return x * (x < 0.0).choose(tail, one - tail)


def tanh_of(x: Value) -> Value:
    """Emit tanh. Near zero the quotient loses digits, so a series stands in."""
    size, square = _magnitude(x), x * x
    power = exp_of_negative(size * -2.0)
    quotient = (x.code.value(1.0, x.type) - power) / (power + 1.0)
    series = x * (((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square + 1.0)
    return (size < 0.125).choose(series, (x < 0.0).choose(quotient * -1.0, quotient))


def silu_of(x: Value) -> Value:
    """Emit SiLU."""
    power = exp_of_negative(_magnitude(x) * -1.0)
    return (x < 0.0).choose(x * power, x) / (power + 1.0)


def _sine_of(x: Value) -> Value:
    """Emit sin(x), as a series of the rest after n times pi, which is exact to float32. An odd n changes the sign."""
    code = x.code
    integers = Vector(INT, x.type.count)
    rest = x
    pi = math.pi
    n = code.call(f"llvm.rint.v{x.type.count}f32", x.type, x * (1 / pi))
    for part in (rounded := float(np.float32(pi)), pi - rounded):
        rest = rest.plus_product(n, code.value(-part, x.type))
    square, series = rest * rest, code.value(0.0, x.type)
    for coefficient in _SINE_SERIES:
        series = code.value(coefficient, x.type).plus_product(series, square)
    sine = rest.plus_product(rest * square, series)
    return (sine.to("bitcast", integers) ^ n.to("fptosi", integers) << 31).to("bitcast", x.type)


def _magnitude(x: Value) -> Value:
    return x.code.call(f"llvm.fabs.v{x.type.count}f32", x.type, x)


def _apply(
    formula: Callable[[Value], Value],
    code: Code,
    _: Value,
    x: Value,
    out: Value,
    size: Value,
    first: Value,
    last: Value,
) -> None:
    """Emit an elementwise loop. A unit of work is one vector, and the last may overlap the one before."""
    with code.loop(first, last) as unit:
        offset = (unit * LANES).at_most(size - LANES) * 4
        (out + offset).store(formula((x + offset).load(_FLOATS)))


@once
def _routine(formula: Callable[[Value], Value]) -> Routine:
    return Routine(partial(_apply, formula), "iiiiii")


def activation(formula: Callable[[Value], Value], size: int) -> Callable[[Array], Array]:
    """Return a function that applies `formula` to `size` values, which is at least `LANES`."""
    pool = shared_pool()
    job = pool.job(_routine(formula), 0, -(-size // LANES), _PIECE_VECTORS)

    def apply(x: Array) -> Array:
        if x.size != size:
            raise ValueError(f"{x.size} values are not the {size} that are declared")
        out = np.empty(x.shape, np.float32)
        pool.run(job, np.ascontiguousarray(x, np.float32), out, size)
        return out

    return apply


def sine(size: int) -> Callable[[Array], Array]:
    """Return a function for the sine of `size` values. Huge angles fall back to numpy."""
    kernel = activation(_sine_of, size)
    return lambda x: kernel(x) if max(x.max(), -x.min()) < _LARGEST_ANGLE else np.sin(x)
