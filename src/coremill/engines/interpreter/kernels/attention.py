"""The two products and the softmax of attention, on all cores, each compiled for its shapes.

BLAS copies both operands into its own layout first, which costs more than a product with few queries.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from coremill.engines.interpreter.kernels.jit import FLOAT, HALF, INT, Cell, Code, Routine, Value, Vector
from coremill.engines.interpreter.kernels.pool import shared_pool
from coremill.formats.tensors import Array, Shape
from coremill.utils.threads import once

LANES = 8
MIX_WIDTH = 32
_FLOATS = Vector(FLOAT, LANES)
_KEY_BLOCK = 64  # keys that stay in the nearest cache while every query passes
_KEYS_AHEAD = 16
_TILE_ROWS, _TILE_WIDTH = 6, 16
_WIDE_TILE = 64  # its sums fill 24 of AVX-512's registers
_MANY_ROWS = 256  # from here on, as in an encoder, arithmetic is the limit and not memory
_EXP_SERIES = [1 / math.factorial(n) for n in range(7, -1, -1)]
_LOWEST_EXPONENT = -87.0  # exp gives less than a normal float32 below this


def lane_sums(totals: list[Value]) -> Value:
    """Return a vector whose lane n is the sum of vector n. The shuffles stay within halves until the last."""
    for even in ([0, 2, 8, 10, 4, 6, 12, 14], [0, 2, 8, 10, 4, 6, 12, 14], [0, 1, 2, 3, 8, 9, 10, 11]):
        odd = [lane + (4 if len(totals) == 2 else 1) for lane in even]
        totals = [
            a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(totals[::2], totals[1::2], strict=True)
        ]
    return totals[0]


def _floats_at(y: Value, index: Value, lanes: int, size: int) -> Value:
    """Emit a load from an array whose values have `size` bytes: 4, or 2 for fp16."""
    loaded = (y + index * size).load(Vector(FLOAT if size == 4 else HALF, lanes))
    return loaded if size == 4 else loaded.to("fpext", Vector(FLOAT, lanes))


def _scores(
    sizes: Shape, code: Code, _: Value, x: Value, out: Value, y: Value, first: Value, last: Value
) -> None:
    """Emit [batch, rows, width] times [batch, keys, width] transposed. A unit of work is one block of keys."""
    rows, width, keys, size = sizes
    blocks = -(-keys // _KEY_BLOCK)
    with code.loop(first, last) as unit:
        batch = unit // blocks
        start = (unit - batch * blocks) * _KEY_BLOCK
        stop = (start + _KEY_BLOCK).at_most(code.value(keys))
        with code.loop(batch * rows, (batch + 1) * rows) as row, code.loop(start, stop, LANES) as wanted:
            key = wanted.at_most(code.value(keys - LANES))  # the last few overlap those before
            totals = [Cell(code.value(0.0, _FLOATS)) for _ in range(LANES)]
            with code.loop(0, code.value(width), LANES) as column:
                query = (x + (row * width + column) * 4).load(_FLOATS)
                for n, total in enumerate(totals):
                    other = _floats_at(y, (batch * keys + key + n) * width + column, LANES, size)
                    total.set(total.get().plus_product(query, other))
            (out + (row * keys + key) * 4).store(lane_sums([total.get() for total in totals]))


def _tile_rows(rows: int) -> int:
    return next(count for count in (3, 2, 1) if rows % count == 0)


def _mix(
    sizes: Shape, code: Code, _: Value, x: Value, out: Value, y: Value, first: Value, last: Value
) -> None:
    """Emit [batch, rows, keys] times [batch, keys, width]. A unit of work is one tile of the result."""
    rows, keys, width, size = sizes
    tile = _tile_rows(rows)
    strips = width // MIX_WIDTH
    lanes = Vector(FLOAT, MIX_WIDTH)
    with code.loop(first, last) as unit:
        top, left = unit // strips * tile, (unit - unit // strips * strips) * MIX_WIDTH
        totals = [Cell(code.value(0.0, lanes)) for _ in range(tile)]
        with code.loop(0, code.value(keys)) as key:
            index = (top // rows * keys + key) * width + left
            for line in range(0, MIX_WIDTH * size, 64):
                code.prefetch(y + index * size + (_KEYS_AHEAD * width * size + line))
            values = _floats_at(y, index, MIX_WIDTH, size)
            for n, total in enumerate(totals):
                weight = (x + ((top + n) * keys + key) * 4).load(FLOAT).splat(MIX_WIDTH)
                total.set(total.get().plus_product(weight, values))
        for n, total in enumerate(totals):
            (out + ((top + n) * width + left) * 4).store(total.get())


def _tiles(
    sizes: Shape, code: Code, _: Value, x: Value, out: Value, y: Value, first: Value, last: Value
) -> None:
    """Emit `_mix` for many rows. A unit of work is a band of rows. The last band and strip overlap those before."""
    rows, inner, width = sizes
    strip = _WIDE_TILE if code.target.is_wide and width >= _WIDE_TILE else _TILE_WIDTH
    bands, lanes = -(-rows // _TILE_ROWS), Vector(FLOAT, strip)
    with code.loop(first, last) as unit, code.loop(0, code.value(width), strip) as wanted:
        batch = unit // bands
        top = batch * rows + ((unit - batch * bands) * _TILE_ROWS).at_most(code.value(rows - _TILE_ROWS))
        left = wanted.at_most(code.value(width - strip))
        totals = [Cell(code.value(0.0, lanes)) for _ in range(_TILE_ROWS)]
        with code.loop(0, code.value(inner)) as index:
            values = (y + ((batch * inner + index) * width + left) * 4).load(lanes)
            for n, total in enumerate(totals):
                weight = (x + (top * inner + index) * 4 + n * inner * 4).load(FLOAT).splat(strip)
                total.set(total.get().plus_product(weight, values))
        for n, total in enumerate(totals):
            (out + ((top + n) * width + left) * 4).store(total.get())


def exp_of_negative(x: Value) -> Value:
    """Emit exp(x) for x <= 0, as 2**n * exp(rest), where the series of the rest is exact to float32."""
    code, integers = x.code, Vector(INT, x.type.count)
    n = code.call(f"llvm.rint.v{x.type.count}f32", x.type, x * math.log2(math.e))
    rest = x - n * 0.693359375 - n * (math.log(2) - 0.693359375)  # the first product is exact
    series = code.value(_EXP_SERIES[0], x.type)
    for coefficient in _EXP_SERIES[1:]:
        series = code.value(coefficient, x.type).plus_product(series, rest)
    power = ((n + (2.0**23 + 127)).to("bitcast", integers) << 23).to("bitcast", x.type)
    return (x < _LOWEST_EXPONENT).choose(code.value(0.0, x.type), series * power)


def _softmax(
    size: int, code: Code, _: Value, x: Value, out: Value, __: Value, first: Value, last: Value
) -> None:
    """Emit softmax over rows of `size`. The last vector of a row may overlap the one before."""
    end, zero = code.value(size), code.value(0.0, _FLOATS)
    with code.loop(first, last) as row:
        source, target = x + row * size * 4, out + row * size * 4
        peaks, total = Cell(source.load(_FLOATS)), Cell(zero)
        with code.loop(0, end, LANES) as column:
            peaks.set(peaks.get().at_least((source + column.at_most(end - LANES) * 4).load(_FLOATS)))
        peak = peaks.get().fold(Value.at_least).splat(LANES)

        def weights(column: Value | int) -> Value:
            return exp_of_negative((source + column * 4).load(_FLOATS) - peak)

        with code.loop(0, code.value(size - size % LANES), LANES) as column:
            (target + column * 4).store(whole := weights(column))
            total.set(total.get() + whole)
        tail = weights(size - LANES)
        unseen = tail.shuffle([lane if lane >= LANES - size % LANES else LANES for lane in range(LANES)])
        scale = (code.value(1.0, FLOAT) / (total.get() + unseen).sum()).splat(LANES)
        with code.loop(0, end - LANES, LANES) as column:
            (target + column * 4).store((target + column * 4).load(_FLOATS) * scale)
        (target + (size - LANES) * 4).store(tail * scale)


@once
def _routine(write: Callable[..., None], sizes: Shape | int) -> Routine:
    return Routine(partial(write, sizes), "iiiiii")


def _job(routine: Routine, units: int) -> Array:
    pool = shared_pool()
    return pool.job(routine, 0, units, max(1, units // (4 * pool.size)))


def _dense(values: Array, shape: Shape, dtype: type[np.floating[Any]] = np.float32) -> Array:
    if values.shape != shape:
        raise ValueError(f"an input has shape {list(values.shape)}, but {list(shape)} is declared")
    return np.ascontiguousarray(values, dtype)


@dataclass(frozen=True)
class Product:
    """A compiled `matmul` for exactly these shapes. The routine takes the left, the result, and then the right."""

    routine: Routine
    units: int
    left: Shape
    right: Shape  # as the routine reads it
    result: Shape
    turns_right: bool = False  # its last two axes must be swapped first
    reads_half: bool = False  # whether the right is in fp16

    @staticmethod
    def of(left: Shape, right: Shape, transposed: bool, has_half: bool = False) -> "Product | None":
        """Return the product for these shapes, or None if no kernel suits them.

        `has_half` says that the right is at hand in fp16. For few rows, widening it costs more than the product.
        """
        if len(left) < 2 or len(left) != len(right) or left[:-2] != right[:-2] or 0 in left:
            return None
        batch = math.prod(left[:-2])
        rows, inner = left[-2:]
        shared, columns = right[-2:][::-1] if transposed else right[-2:]
        sizes, result = (rows, inner, columns), (*left[:-1], columns)
        if shared == inner and rows >= _MANY_ROWS and columns >= _TILE_WIDTH:
            units, right = batch * -(-rows // _TILE_ROWS), (*left[:-2], inner, columns)
            return Product(_routine(_tiles, sizes), units, left, right, result, transposed)
        if shared != inner or columns < LANES or (inner % LANES if transposed else columns % MIX_WIDTH):
            return None
        units = -(-columns // _KEY_BLOCK) if transposed else rows // _tile_rows(rows) * (columns // MIX_WIDTH)
        routine = _routine(_scores if transposed else _mix, (*sizes, 2 if has_half else 4))
        return Product(routine, batch * units, left, right, result, reads_half=has_half)

    def bind(self) -> Callable[[Array, Array], Array]:
        """Return a function that multiplies two arrays on all cores."""
        run, job = shared_pool().run, _job(self.routine, self.units)

        def matmul(x: Array, y: Array) -> Array:
            y = _dense(
                y.mT if self.turns_right else y, self.right, np.float16 if self.reads_half else np.float32
            )
            out = np.empty(self.result, np.float32)
            run(job, _dense(x, self.left), out, y.ctypes.data)
            return out

        return matmul


def softmax_routine(size: int) -> Routine:
    """Return the softmax routine. A unit of work is a row of `size` values, which is at least `LANES`."""
    return _routine(_softmax, size)


def last_axis_softmax(shape: Shape) -> Callable[[Array], Array]:
    """Return a function for the softmax over the last axis of `shape`."""
    job, run = _job(softmax_routine(shape[-1]), math.prod(shape[:-1])), shared_pool().run

    def softmax(x: Array) -> Array:
        out = np.empty(shape, np.float32)
        run(job, _dense(x, shape), out, 0)
        return out

    return softmax
