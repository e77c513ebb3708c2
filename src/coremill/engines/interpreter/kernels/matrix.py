"""Multiply by a matrix that stays in its stored form."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from coremill.engines.interpreter.kernels.formats import (
    SPAN,
    PaletteFormat,
    PlainFormat,
    SpanReader,
    WeightFormat,
)
from coremill.engines.interpreter.kernels.jit import FLOAT, Cell, Code, Routine, Value, Vector, host
from coremill.engines.interpreter.kernels.pool import shared_pool
from coremill.engines.interpreter.kernels.vectors import aligned_empty
from coremill.formats.tensors import Array
from coremill.utils.threads import once

LEAST_TILE_TOKENS = 16
FEW_TOKENS = 8  # up to here, each token has dot products of its own
_PREFETCH_BYTES = 1024  # ahead; the processor's own prefetcher stops at each page
_SUMS = 64  # floats that the dot products of all streams keep in registers
_UNROLLED = 2  # columns
_PIECE_VALUES = 1 << 18
_PIECE_ROWS = 12  # whole tiles of any shape
_BLOCK_VALUES, _LEAST_BLOCK_TOKENS = 1 << 16, 64  # every row passes over a block, which stays in the L2 cache


class Tile(NamedTuple):
    """The sums that a product keeps in registers: 12 of AVX2's 16, and 24 of the 32 of AVX-512 and of ARM."""

    rows: int
    tokens: int

    @staticmethod
    def of(tokens: int) -> "Tile":
        """Return the widest tile that pads `tokens` no further than the narrowest does."""
        if not host().is_wide:
            return Tile(6, 16)
        width = LEAST_TILE_TOKENS * math.gcd(-(-tokens // LEAST_TILE_TOKENS), 4)
        return Tile(6 if width == 64 else 12, width)


class _Stored:
    """A `PackedMatrix` as its routines see it."""

    def __init__(self, code: Code, format: WeightFormat, descriptor: Value) -> None:
        self._code = code
        self.format = format
        self._data, self.columns, self._tables, self._table_bytes, self._rows_per_table = descriptor.words(5)

    def table(self, row: Value) -> Value:
        return self._tables + row // self._rows_per_table * self._table_bytes

    def start(self, row: Value) -> Value:
        return self._data + row * (self.columns * self.format.bits >> 3)

    @contextmanager
    def spans(self, rows: list[Value], readers: list[SpanReader]) -> Iterator[tuple[Value, list[Value]]]:
        """Loop along rows together: each span's first column, and its values in each row."""
        code = self._code
        format = self.format
        starts = list(map(self.start, rows))
        with code.loop(0, self.columns // format.span) as span:
            addresses = [start + span * (format.span * format.bits // 8) for start in starts]
            for address in addresses:
                code.prefetch(address + _PREFETCH_BYTES)
            column = span * format.span
            yield column, [read(at, column) for read, at in zip(readers, addresses, strict=True)]

    def expand(self, row: Value, target: Value, spans_apart: int = 1) -> None:
        with self.spans([row], [self.format.reader(self._code, self.table(row))]) as (column, (values,)):
            (target + column * (4 * spans_apart)).store(values)


def _times_vectors(
    count: int, code: Code, matrix: _Stored, x: Value, out: Value, height: Value, first: Value, last: Value
) -> None:
    """Emit dot products. `x` is [count, columns], and `out` is [count, height].

    Each sum is taken in the same order whatever the count, so a token's result does not depend on the others.
    """
    format = matrix.format
    floats, sums = Vector(FLOAT, format.span), Vector(FLOAT, min(SPAN, _SUMS // format.streams))
    room = math.prod(Tile.of(64)) // sums.count
    passes = -(-count // room)
    streams = min(format.streams, room // -(-count // passes))
    if format.dot_order:
        given, x = x, code.scratch(matrix.columns * (count * 4))
        with code.loop(0, matrix.columns * (count * 4), format.span * 4) as offset:
            (x + offset).store((given + offset).load(floats).shuffle(format.dot_order))
    apart = (last - first + (streams - 1)) // streams
    with code.loop(first, first + apart) as top:
        rows = [(top + apart * n).at_most(last - 1) for n in range(streams)]
        tables = list(map(matrix.table, rows))
        for tokens in (range(start, count, passes) for start in range(passes)):
            totals = {token: [Cell(code.value(0.0, sums)) for _ in rows] for token in tokens}
            with matrix.spans(rows, [format.dot_reader(code, table) for table in tables]) as (column, spans):
                for at in range(0, format.span, sums.count):
                    parts = [values.shuffle(range(at, at + sums.count)) for values in spans]
                    for token in tokens:
                        vector = (x + (matrix.columns * token + column + at) * 4).load(sums)
                        for total, part in zip(totals[token], parts, strict=True):
                            total.set(total.get().plus_product(part, vector))
            for token in tokens:
                for row, table, total in zip(rows, tables, totals[token], strict=True):
                    (out + (height * token + row) * 4).store(format.finish_dot(total.get().sum(), table))


def _row_tile(
    tile: Tile,
    code: Code,
    matrix: _Stored,
    weights: Value,
    rows: tuple[Value, Value],
    panels: tuple[Value, Value],
    tokens_at: Callable[[Value, Value], Value],
    out_at: Callable[[Value, Value], Value],
) -> None:
    """Emit the product of the first tile of a range of rows with a range of panels of tokens.

    `tokens_at(panel, column)` and `out_at(row, panel)` are addresses. `weights` is room for the rows in float32.
    """
    top, last = rows
    lanes = Vector(FLOAT, tile.tokens)
    span = matrix.format.span

    def row_at(n: Value | int) -> Value:
        return (top + n).at_most(last - 1)  # a short tile repeats its last row

    with code.loop(0, tile.rows) as index:  # as [spans, rows, columns of a span]
        matrix.expand(row_at(index), weights + index * (span * 4), tile.rows)
    following = matrix.start(top + tile.rows)
    with code.loop(*panels) as panel:
        totals = [Cell(code.value(0.0, lanes)) for _ in range(tile.rows)]
        with code.loop(0, matrix.columns, _UNROLLED) as column:
            code.prefetch(following + (column * (tile.rows * matrix.format.bits) >> 3), cache_level=2)
            place = weights + ((column & -span) * tile.rows + (column & span - 1)) * 4
            for step in range(_UNROLLED):
                tokens = tokens_at(panel, column + step).load(lanes)
                for n, total in enumerate(totals):
                    weight = (place + (n * span + step) * 4).load(FLOAT).splat(tile.tokens)
                    total.set(total.get().plus_product(weight, tokens))
        for n, total in enumerate(totals):
            out_at(row_at(n), panel).store(total.get())


def _times_panels(
    tile: Tile, code: Code, matrix: _Stored, x: Value, out: Value, panels: Value, first: Value, last: Value
) -> None:
    """Emit a matrix product. `x` is [panels, columns, tile tokens], and `out` is [rows, panels, tile tokens]."""
    weights, size = code.scratch(matrix.columns * (tile.rows * 4)), tile.tokens * 4
    with code.loop(first, last, tile.rows) as top:
        _row_tile(
            tile,
            code,
            matrix,
            weights,
            (top, last),
            (code.value(0), panels),
            lambda panel, column: x + (panel * matrix.columns + column) * size,
            lambda row, panel: out + (row * panels + panel) * size,
        )


def _times_runs(
    tile: Tile,
    code: Code,
    matrix: _Stored,
    starts: Value,
    out: Value,
    sizes: Value,
    first: Value,
    last: Value,
) -> None:
    """Emit a product with runs of tokens that may overlap, as a convolution's taps do.

    `starts` has the address of each column's run. A unit of work is a tile of rows over a block of panels, as a
    vocoder has few rows and very many tokens.
    """
    rows, panels, block = sizes.words(3)
    size = tile.tokens * 4
    weights, tiles = code.scratch(matrix.columns * (tile.rows * 4)), (rows + (tile.rows - 1)) // tile.rows
    with code.loop(first, last) as unit:
        top, left = (unit - unit // tiles * tiles) * tile.rows, unit // tiles * block
        _row_tile(
            tile,
            code,
            matrix,
            weights,
            (top, rows),
            (left, (left + block).at_most(panels)),
            lambda panel, column: (starts + column * 8).load() + panel * size,
            lambda row, panel: out + (row * panels + panel) * size,
        )


def _take(code: Code, matrix: _Stored, rows: Value, out: Value, _: Value, first: Value, last: Value) -> None:
    with code.loop(first, last) as index:
        matrix.expand((rows + index * 8).load(), out + index * matrix.columns * 4)


def _write(
    body: Callable[..., None], format: WeightFormat, code: Code, descriptor: Value, *rest: Value
) -> None:
    body(code, _Stored(code, format, descriptor), *rest)


@once
def _routine(body: Callable[..., None], format: WeightFormat, *tile: Tile | int) -> Routine:
    return Routine(partial(_write, partial(body, *tile), format), "iiiiii")


class PackedMatrix:
    """A weight matrix in its stored form, which kernels decode as they multiply.

    `tables` has one row for each group of the matrix's rows. Columns are a multiple of the format's span.
    """

    def __init__(self, format: WeightFormat, stored: Array, rows: int, columns: int, tables: Array) -> None:
        assert columns % format.span == 0 and stored.nbytes * 8 == rows * columns * format.bits
        assert rows % len(tables) == 0
        self.rows = rows
        self.columns = columns
        self._format = format
        self._pool = shared_pool()
        self._stored = np.ascontiguousarray(stored)
        self._tables = aligned_empty(tables.shape, tables.dtype)
        self._tables[...] = tables
        fields = [self._stored.ctypes.data, columns, self._tables.ctypes.data, tables[0].nbytes]
        self._descriptor = np.array([*fields, rows // len(tables)], np.int64)
        self._products: dict[object, Array] = {}

    def _job(self, body: Callable[..., None], rows: int, *tile: Tile | int) -> Array:
        piece = min(_PIECE_VALUES // self.columns, rows // (2 * self._pool.size))
        following = self._stored.ctypes.data + self._stored.nbytes  # files hold weights in order of use
        routine = _routine(body, self._format, *tile)
        piece = max(1, -(-piece // _PIECE_ROWS)) * _PIECE_ROWS
        return self._pool.job(routine, self._descriptor.ctypes.data, rows, piece, following)

    def _product(self, body: Callable[..., None], *tile: Tile | int) -> Array:
        if (key := (body, *tile)) not in self._products:
            self._products[key] = self._job(body, self.rows, *tile)
        return self._products[key]

    @property
    def is_slow_to_decode(self) -> bool:
        """Whether it has 8-bit palettes, whose look-up takes three times as long as reading fp16."""
        return self._format == PaletteFormat(8, 2)

    def in_fp16(self) -> "PackedMatrix":
        """Return a decompressed fp16 copy."""
        halves, step = np.empty((self.rows, self.columns), np.float16), max(1, _PIECE_VALUES // self.columns)
        for first in range(0, self.rows, step):
            halves[first : first + step] = self.take(np.arange(first, min(first + step, self.rows)))
        return PackedMatrix(PlainFormat(16), halves, self.rows, self.columns, np.zeros((1, 1)))

    def job_for(self, tokens: int) -> Array:
        """Return the pool's job for a product with a few tokens' vectors, or with panels of `Tile.of(tokens)`."""
        if tokens <= FEW_TOKENS:
            return self._product(_times_vectors, tokens)
        return self._product(_times_panels, Tile.of(tokens))

    def times_vectors(self, x: Array) -> Array:
        """Multiply by a few vectors, [tokens, columns], giving [tokens, rows]."""
        if x.shape[1:] != (self.columns,) or not 0 < len(x) <= FEW_TOKENS:
            raise ValueError(f"{list(x.shape)} does not fit a matrix of {self.columns} columns")
        out = np.empty((len(x), self.rows), np.float32)
        self._pool.run(self.job_for(len(x)), np.ascontiguousarray(x, np.float32), out, self.rows)
        return out

    def times(self, x: Array) -> Array:
        """Multiply by [columns, tokens], giving [rows, tokens]."""
        block = max(1, _BLOCK_VALUES // self.columns // _LEAST_BLOCK_TOKENS) * _LEAST_BLOCK_TOKENS
        if x.shape[1] <= block:
            return self._times_block(x)
        out = np.empty((self.rows, x.shape[1]), np.float32)
        for start in range(0, x.shape[1], block):
            out[:, start : start + block] = self._times_block(x[:, start : start + block])
        return out

    def _times_block(self, x: Array) -> Array:
        tokens = x.shape[1]
        if tokens <= FEW_TOKENS:
            return self.times_vectors(x.T).T
        width = Tile.of(tokens).tokens
        if tokens % width:
            x = np.pad(x, [(0, 0), (0, -tokens % width)])
        count = x.shape[1] // width
        panels = aligned_empty((count, self.columns, width))
        panels[...] = x.reshape(self.columns, count, width).swapaxes(0, 1)
        out = aligned_empty((self.rows, x.shape[1]))
        self._pool.run(self.job_for(tokens), panels, out, count)
        return out[:, :tokens]

    def convolve(self, x: Array, dilation: int, before: int, after: int) -> Array:
        """Convolve [channels, time] to [rows, time], at a stride of 1. The columns are channels times taps."""
        channels, length = x.shape
        taps = self.columns // channels
        span = (taps - 1) * dilation
        if channels * taps != self.columns or min(before, after) < 0 or before + length + after <= span:
            raise ValueError(f"an input of {list(x.shape)} does not fit this kernel")
        steps = before + length + after - span
        tile = Tile.of(-(-steps // _LEAST_BLOCK_TOKENS) * _LEAST_BLOCK_TOKENS)
        count = -(-steps // tile.tokens)
        width = ((count * tile.tokens + span) // 16 + 1 | 1) * 16  # odd lines, to spread rows over cache sets
        padded = aligned_empty((channels, width))
        padded[:, :before] = 0
        padded[:, before : before + length] = x
        padded[:, before + length :] = 0
        starts = padded.ctypes.data + 4 * (np.arange(channels)[:, None] * width + np.arange(taps) * dilation)
        out = aligned_empty((self.rows, count * tile.tokens))
        blocks = -(-count * tile.tokens // max(_BLOCK_VALUES // channels, _LEAST_BLOCK_TOKENS))
        block = -(-count // blocks)
        sizes = np.array([self.rows, count, block], np.int64)
        units = -(-self.rows // tile.rows) * -(-count // block)
        routine = _routine(_times_runs, self._format, tile)
        job = self._pool.job(routine, self._descriptor.ctypes.data, units, 1)
        self._pool.run(job, starts, out, sizes.ctypes.data)
        return out[:, :steps]

    def take(self, indices: Array) -> Array:
        """Return the rows at `indices`, as float32."""
        if indices.size and not -self.rows <= indices.min() <= indices.max() < self.rows:
            raise IndexError(f"an index is out of range for {self.rows} rows")
        rows = indices.astype(np.int64).reshape(-1) % self.rows
        out = np.empty((*indices.shape, self.columns), np.float32)
        self._pool.run(self._job(_take, rows.size), rows, out, 0)
        return out
