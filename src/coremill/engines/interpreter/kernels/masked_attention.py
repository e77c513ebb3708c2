"""softmax(q kᵀ + mask) v as one job, which passes over the keys that the mask hides at either end.

With static shapes, those are most of a KV cache for most of a reply.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from coremill.engines.interpreter.kernels.attention import LANES, exp_of_negative, lane_sums
from coremill.engines.interpreter.kernels.jit import FLOAT, Cell, Code, Routine, Value, Vector
from coremill.utils.threads import once

QUERY_TILE = 16
MOST_KEYS = 1 << 14  # a tile's scores are on the stack
# A mask this far under its row's highest leaves a weight of 0, unless the scores are as far apart.
_HIDDEN_BY = 25_000.0
_ROW, _TILE = Vector(FLOAT, LANES), Vector(FLOAT, QUERY_TILE)


class _Matrices(NamedTuple):
    """The address of keys or values of [batch, keys, width], and their strides in bytes."""

    address: Value
    batch: Value
    key: Value
    column: Value


class _Operands:
    """A job's descriptor: the rows of a batch, the key count, the mask's rows and address, and then K and V."""

    def __init__(self, descriptor: Value) -> None:
        self.rows, self.count, self.mask_rows, self.mask, *rest = descriptor.words(12)
        self.keys = _Matrices(*rest[:4])
        self.values = _Matrices(*rest[4:])

    def mask_row(self, row: Value) -> Value:
        return row - row // self.mask_rows * self.mask_rows


def _all(flags: Value) -> Value:
    return flags.code.call(f"llvm.vector.reduce.and.v{flags.type.count}i1", flags.type.element, flags)


def _highest(code: Code, start: Value, stop: Value, step: int, load: Callable[[Value], Value]) -> Value:
    highest = Cell(load(start))
    with code.loop(start, stop, step) as key:
        highest.set(highest.get().at_least(load(key)))
    return highest.get()


def _live_keys(
    code: Code, count: Value, step: int, is_hidden: Callable[[Value], Value]
) -> tuple[Value, Value]:
    """Return the range of unmasked keys, in multiples of `step`. One key is never hidden, so both searches stop."""
    start, stop = Cell(code.value(0)), Cell(count)
    with code.while_(lambda: _all(is_hidden(start.get()))):
        start.set(start.get() + step)
    with code.while_(lambda: _all(is_hidden(stop.get() - step))):
        stop.set(stop.get() - step)
    return start.get(), stop.get()


def _by_rows(
    width: int,
    value_width: int,
    code: Code,
    descriptor: Value,
    q: Value,
    out: Value,
    _: Value,
    first: Value,
    last: Value,
) -> None:
    """Emit attention for one query at a time. Lanes hold columns, so the rows of K, V and the mask are dense."""
    given, zero = _Operands(descriptor), code.value(0.0, _ROW)
    scores = code.scratch(given.count * 4)
    with code.loop(first, last) as row:
        batch, mask = row // given.rows, given.mask + given.mask_row(row) * given.count * 4
        keys, values = (each.address + batch * each.batch for each in (given.keys, given.values))

        def mask_at(key: Value) -> Value:
            return (mask + key * 4).load(_ROW)

        floor = _highest(code, code.value(0), given.count, LANES, mask_at).fold(Value.at_least) - _HIDDEN_BY
        start, stop = _live_keys(code, given.count, LANES, lambda key: mask_at(key) < floor.splat(LANES))
        with code.loop(start, stop, LANES) as key:
            totals = [Cell(zero) for _ in range(LANES)]
            with code.loop(0, code.value(width * 4), LANES * 4) as column:
                query = (q + row * width * 4 + column).load(_ROW)
                for n, total in enumerate(totals):
                    other = (keys + (key + n) * given.keys.key + column).load(_ROW)
                    total.set(total.get().plus_product(query, other))
            (scores + key * 4).store(lane_sums([total.get() for total in totals]) + mask_at(key))
        peaks = _highest(code, start, stop, LANES, lambda key: (scores + key * 4).load(_ROW))
        peak, total = peaks.fold(Value.at_least).splat(LANES), Cell(zero)
        with code.loop(start, stop, LANES) as key:
            weights = exp_of_negative((scores + key * 4).load(_ROW) - peak)
            (scores + key * 4).store(weights)
            total.set(total.get() + weights)
        strip = next(size for size in (64, 32, LANES) if value_width % size == 0)
        lanes, scale = Vector(FLOAT, strip), (code.value(1.0, FLOAT) / total.get().sum()).splat(strip)
        with code.loop(0, code.value(value_width * 4), strip * 4) as column:
            mixed = Cell(code.value(0.0, lanes))
            with code.loop(start, stop) as key:
                weight = (scores + key * 4).load(FLOAT).splat(strip)
                mixed.set(
                    mixed.get().plus_product(weight, (values + key * given.values.key + column).load(lanes))
                )
            (out + row * value_width * 4 + column).store(mixed.get() * scale)


def _broadcasts(code: Code) -> int:
    """Return how many sums to keep for a tile of queries: 8 registers, enough to hide the latency of each."""
    return 8 if code.target.is_wide else 4


def _products(
    code: Code, start: Value, stop: Value, tiles: Value, number_at: Callable[[Value, int], Value]
) -> list[Value]:
    """Return for each n the sum, over an index, of that index's tile times the number at `number_at(index, n)`."""
    totals = [Cell(code.value(0.0, _TILE)) for _ in range(_broadcasts(code))]
    with code.loop(start, stop) as index:
        tile = (tiles + index * (QUERY_TILE * 4)).load(_TILE)
        for n, total in enumerate(totals):
            total.set(total.get().plus_product(number_at(index, n).load(FLOAT).splat(QUERY_TILE), tile))
    return [total.get() for total in totals]


def _by_tiles(
    width: int,
    value_width: int,
    code: Code,
    descriptor: Value,
    q: Value,
    out: Value,
    _: Value,
    first: Value,
    last: Value,
) -> None:
    """Emit attention for a tile of queries at a time. Lanes hold queries, so the mask is [tiles, keys, tile rows]."""
    given = _Operands(descriptor)
    size = QUERY_TILE * 4
    origin = code.value(0)
    step = _broadcasts(code)
    scores = code.scratch(given.count * size)
    turned = code.scratch(code.value(max(width, value_width) * size))
    with code.loop(first, last) as unit:
        top = unit * QUERY_TILE
        batch, mask = top // given.rows, given.mask + given.mask_row(top) * given.count * 4
        keys, values = (
            each._replace(address=each.address + batch * each.batch) for each in (given.keys, given.values)
        )

        def mask_at(key: Value) -> Value:
            return (mask + key * size).load(_TILE)

        with code.loop(0, code.value(width)) as column:
            for n in range(QUERY_TILE):
                (turned + column * size + n * 4).store(
                    (q + (top * width + column) * 4 + n * width * 4).load(FLOAT)
                )
        floor = _highest(code, origin, given.count, 1, mask_at) - _HIDDEN_BY
        start, stop = _live_keys(code, given.count, 1, lambda key: mask_at(key) < floor)
        start, stop = start & -step, stop + (step - 1) & -step
        with code.loop(start, stop, step) as key:
            rows = [keys.address + (key + n) * keys.key for n in range(step)]
            sums = _products(
                code, origin, code.value(width), turned, lambda at, n: rows[n] + at * keys.column
            )
            for n, total in enumerate(sums):
                (scores + (key + n) * size).store(total + mask_at(key + n))
        peak = _highest(code, start, stop, 1, lambda key: (scores + key * size).load(_TILE))
        weight_sum = Cell(code.value(0.0, _TILE))
        with code.loop(start, stop) as key:
            weights = exp_of_negative((scores + key * size).load(_TILE) - peak)
            (scores + key * size).store(weights)
            weight_sum.set(weight_sum.get() + weights)
        scale = code.value(1.0, _TILE) / weight_sum.get()
        with code.loop(0, code.value(value_width), step) as column:
            columns = [values.address + (column + n) * values.column for n in range(step)]
            sums = _products(code, start, stop, scores, lambda at, n: columns[n] + at * values.key)
            for n, total in enumerate(sums):
                (turned + (column + n) * size).store(total * scale)
        with code.loop(0, code.value(value_width)) as column:
            for n in range(QUERY_TILE):
                place = out + (top * value_width + column) * 4 + n * value_width * 4
                place.store((turned + column * size + n * 4).load(FLOAT))


@once
def routine(is_tiled: bool, width: int, value_width: int) -> Routine:
    """Return the attention routine. Both widths and the count of keys are multiples of `LANES`."""
    return Routine(partial(_by_tiles if is_tiled else _by_rows, width, value_width), "iiiiii")
