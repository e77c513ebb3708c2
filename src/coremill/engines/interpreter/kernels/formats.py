"""How each kind of stored weight becomes float32, one span of a row at a time, in registers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from coremill.engines.interpreter.kernels.jit import (
    BYTE,
    FLOAT,
    HALF,
    INT,
    SHORT,
    Code,
    Value,
    Vector,
    joined,
)
from coremill.formats.tensors import Array

SPAN = 32  # values
FLOATS = Vector(FLOAT, SPAN)
_BYTES = Vector(BYTE, SPAN)
_PAIRS = Vector(SHORT, SPAN // 2)
PIECE = 16  # entries of a table that one byte shuffle can look up

_RUN = 128  # entries that a signed byte can count

# From the address of a span's stored bytes, and its first column, to its values.
SpanReader = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A stored form of weights, which emits the code that decodes it."""

    bits: int  # for each stored value
    span: ClassVar[int] = SPAN
    streams: ClassVar[int] = 1  # distant rows to read at once; where memory is the limit, several are faster

    @abstractmethod
    def reader(self, code: Code, table: Value) -> SpanReader:
        """Return the decoder of one row's spans, whose palette or scales are at `table`."""

    # A dot product needs neither the values in order nor their common factor, and each costs as much as the product.

    @property
    def dot_order(self) -> list[int] | None:
        """Which of a span's values each lane of `dot_reader` holds, unless they are in order."""
        return None

    def dot_reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder for dot products, whose values may be in `dot_order` and lack a common factor."""
        return self.reader(code, table)

    def finish_dot(self, total: Value, table: Value) -> Value:
        """Apply to a dot product any factor that `dot_reader` left out."""
        return total


def _floats(stored: Value) -> Value:
    """Convert the bytes of a span of fp16 or fp32 values to float32."""
    if stored.type.count == 4 * SPAN:
        return stored.to("bitcast", FLOATS)
    return stored.to("bitcast", Vector(HALF, SPAN)).to("fpext", FLOATS)


def codes_at(address: Value, bits: int) -> Value:
    """Load a span's codes, one to a byte. Two neighbouring codes always lie within two bytes."""
    stored = address.load(Vector(BYTE, SPAN * bits // 8))
    if bits == 8:
        return stored
    starts, zero = range(0, SPAN * bits, 2 * bits), stored.type.count
    lanes = [lane for at in starts for lane in (at // 8, at // 8 + 1 if at % 8 + 2 * bits > 8 else zero)]
    pairs = stored.shuffle(lanes).to("bitcast", _PAIRS)
    pairs >>= address.code.value([at % 8 for at in starts], _PAIRS)
    mask = (1 << bits) - 1
    if bits == 4:
        return (pairs | pairs << 4).to("bitcast", _BYTES) & mask
    return (pairs & mask | pairs << 8 - bits & mask << 8).to("bitcast", _BYTES)


def _look_up(code: Code, piece: Value, indices: Value) -> Value:
    if not code.target.is_arm:
        return code.call("llvm.x86.avx2.pshuf.b", _BYTES, piece.shuffle([*range(PIECE)] * 2), indices)
    low, high = (
        code.call("llvm.aarch64.neon.tbl1.v16i8", piece.type, piece, indices.shuffle(range(at, at + PIECE)))
        for at in (0, PIECE)
    )
    return low.shuffle(range(SPAN), high)


def _interleave(first: Value, second: Value, width: int) -> Value:
    count = first.type.count
    lanes = [side + at + n for at in range(0, count, width) for side in (0, count) for n in range(width)]
    return first.shuffle(lanes, second)


def _unpack(first: Value, second: Value, width: int) -> list[Value]:
    """Interleave within each half of the register: the halves' first 8 bytes, and their last."""

    def lanes(start: int) -> list[int]:
        places = (half + at for half in (0, PIECE) for at in range(start, start + PIECE // 2, width))
        return [side + at + n for at in places for side in (0, SPAN) for n in range(width)]

    return [first.shuffle(lanes(start), second) for start in (0, PIECE // 2)]


@dataclass(frozen=True)
class PlainFormat(WeightFormat):
    """Uncompressed fp16 or fp32 weights."""

    streams = 4

    def reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that widens the values."""
        return lambda address, column: _floats(address.load(Vector(BYTE, SPAN * self.bits // 8)))


def palette_planes(entries: Array) -> Array:
    """Lay out palettes of [tables, entries] for `PaletteFormat`.

    Each byte of the entries is a plane of its own, so that byte shuffles can look it up. Each piece is stored as its
    XOR with the piece before it, in runs of 128 entries.
    """
    tables, count = entries.shape
    width = entries.itemsize
    planes = np.zeros((tables, width, max(count, PIECE)), np.uint8)
    planes[:, :, :count] = np.ascontiguousarray(entries)[..., None].view(np.uint8).swapaxes(1, 2)
    runs = planes.reshape(tables, width, -1, min(planes.shape[2], _RUN))
    runs[..., PIECE:] ^= runs[..., :-PIECE].copy()
    return planes


@dataclass(frozen=True)
class PaletteFormat(WeightFormat):
    """Palettized weights, with tables as `palette_planes` makes them."""

    entry_bytes: int

    def _pieces(self, table: Value) -> list[list[Value]]:
        """Load a table, as a list by piece and then by byte."""
        entries = max(PIECE, 1 << self.bits)
        return [
            [(table + (byte * entries + at)).load(Vector(BYTE, PIECE)) for byte in range(self.entry_bytes)]
            for at in range(0, entries, PIECE)
        ]

    def reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that looks codes up with byte shuffles."""
        pieces = self._pieces(table)

        def read(address: Value, column: Value) -> Value:
            # A negative index finds 0, so a code finds its own piece and those before it, whose XOR is its entry.
            codes, parts = codes_at(address, self.bits), [code.value(0, _BYTES)] * self.entry_bytes
            for number, planes in enumerate(pieces):
                if number * PIECE % _RUN == 0:
                    indices = codes ^ -_RUN if number else codes
                else:
                    piece = code.value(PIECE, _BYTES)
                    indices = code.call(f"llvm.ssub.sat.v{SPAN}i8", _BYTES, indices, piece)
                usable = indices & ~0x70 if code.target.is_arm else indices  # AVX2 ignores those bits itself
                parts = [
                    part ^ _look_up(code, plane, usable) for part, plane in zip(parts, planes, strict=True)
                ]
            while len(parts) > 1:
                width = parts[0].type.count // SPAN
                parts = [_interleave(a, b, width) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            return _floats(parts[0])

        return read


@dataclass(frozen=True)
class NibblePalette(PaletteFormat):
    """4-bit palettes with fp16 entries. A span is as many codes as one AVX2 register holds."""

    span = 2 * SPAN

    @staticmethod
    def tables(entries: Array) -> Array:
        """Return `PaletteFormat`'s planes, and then the three bytes of each float32 entry that are not always 0."""
        wide = entries.astype("<f4")[..., None].view(np.uint8)
        return np.concatenate([palette_planes(entries), wide[:, :, 1:].swapaxes(1, 2)], 1)

    def reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that joins two of `PaletteFormat`'s spans."""
        read = super().reader(code, table)
        return lambda address, column: joined([read(address + at // 2, column + at) for at in (0, SPAN)])

    @property
    def dot_order(self) -> list[int]:
        """The values of the low nibbles, and then those of the high ones."""
        places = [half + first + n for first in range(0, PIECE, 4) for half in (0, PIECE) for n in range(4)]
        return [2 * place + nibble for nibble in (0, 1) for place in places]

    def dot_reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that avoids the slow steps: moving bytes between a register's halves, and fp16.

        The low nibbles fill one register and the high ones another, and no byte then leaves its half.
        """
        planes = [(table + (2 + byte) * PIECE).load(Vector(BYTE, PIECE)) for byte in range(3)]

        def entries(codes: Value) -> Value:
            second, third, fourth = (
                _look_up(code, plane, codes.to("bitcast", _BYTES) & PIECE - 1) for plane in planes
            )
            lows, highs = _unpack(code.value(0, _BYTES), second, 1), _unpack(third, fourth, 1)
            pairs = zip(lows, highs, strict=True)
            return _floats(joined([part for low, high in pairs for part in _unpack(low, high, 2)]))

        return lambda address, _: joined([entries(address.load(_PAIRS) >> shift) for shift in (0, 4)])


@dataclass(frozen=True)
class AffineFormat(WeightFormat):
    """Integer weights. The table holds a float32 scale and offset for each `block` columns."""

    streams = 4

    signed: bool
    block: int | None  # None is the whole row
    rounds: bool  # each weight to fp16
    has_offsets: bool

    def _steps(self, address: Value) -> Value:
        steps = codes_at(address, self.bits).to("zext", Vector(INT, SPAN))
        if self.signed:
            steps = (steps << 32 - self.bits).signed_shift(32 - self.bits)
        return steps.to("sitofp", FLOATS)

    @property
    def _has_one_factor(self) -> bool:
        return not (self.block or self.rounds or self.has_offsets)

    def dot_reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that leaves out the scale, if the row has only one."""
        return (lambda address, _: self._steps(address)) if self._has_one_factor else self.reader(code, table)

    def finish_dot(self, total: Value, table: Value) -> Value:
        """Apply the scale that `dot_reader` left out."""
        return total * table.load(FLOAT) if self._has_one_factor else total

    def reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that computes (code - offset) * scale."""

        def scale_and_offset(entry: Value) -> tuple[Value, Value]:
            return entry.load(FLOAT).splat(SPAN), (entry + 4).load(FLOAT).splat(SPAN)

        of_row = scale_and_offset(table)

        def read(address: Value, column: Value) -> Value:
            scale, offset = scale_and_offset(table + column // self.block * 8) if self.block else of_row
            values = (self._steps(address) - offset if self.has_offsets else self._steps(address)) * scale
            return values.to("fptrunc", Vector(HALF, SPAN)).to("fpext", FLOATS) if self.rounds else values

        return read
