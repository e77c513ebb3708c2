"""Loops over one array that numpy is slow at: to and from fp16."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from coremill.engines.interpreter.kernels.jit import FLOAT, HALF, Code, Routine, Value, Vector
from coremill.formats.tensors import Array, Shape
from coremill.utils.threads import once

LANES = 16
LINE_BYTES = 64


def _for_each(code: Code, count: Value, visit: Callable[[Value, int], None]) -> None:
    """Emit `visit(index, lanes)` for whole vectors first, and then for what is left one by one."""
    whole = count & -LANES
    for start, stop, lanes in ((code.value(0), whole, LANES), (whole, count, 1)):
        with code.loop(start, stop, lanes) as index:
            visit(index, lanes)


def rounded(x: Value, smallest: float) -> Value:
    """Emit `numerics.round_to_half`."""
    near = x.to("fptrunc", Vector(HALF, x.type.count)).to("fpext", x.type)
    if not smallest:
        return near
    return ((near < smallest) & (near > -smallest)).choose(x.code.value(0.0, x.type), near)


def _round(smallest: float, code: Code, array: Value, count: Value) -> None:
    data = array.array_data()

    def visit(index: Value, lanes: int) -> None:
        address = data + index * 4
        address.store(rounded(address.load(Vector(FLOAT, lanes)), smallest))

    _for_each(code, count, visit)


def _widen(code: Code, halves: Value, floats: Value, count: Value) -> None:
    source, target = halves.array_data(), floats.array_data()

    def visit(index: Value, lanes: int) -> None:
        (target + index * 4).store(
            (source + index * 2).load(Vector(HALF, lanes)).to("fpext", Vector(FLOAT, lanes))
        )

    _for_each(code, count, visit)


@once
def _routine(write: Callable[..., None], kinds: str, *settings: float) -> Routine:
    return Routine(partial(write, *settings), kinds)


def half_rounder(smallest: float) -> Callable[[Array], Array]:
    """Return an in-place `numerics.round_to_half`, for a float32 array that nothing else holds."""
    call = _routine(_round, "ai", smallest).call

    def round_in_place(values: Array) -> Array:
        if not (values.ndim and values.flags.forc):
            values = np.array(values, order="C")
        call(values, values.size)
        return values

    return round_in_place


def widen(halves: Array) -> Array:
    """Convert fp16 to float32."""
    floats = np.empty(halves.shape, np.float32)
    _routine(_widen, "aai").call(np.ascontiguousarray(halves, np.float16), floats, floats.size)
    return floats


def aligned_empty(shape: Shape, dtype: DTypeLike = np.float32) -> Array:
    """Allocate an array that starts on a cache line. Otherwise each of AVX-512's loads touches two."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % LINE_BYTES)
