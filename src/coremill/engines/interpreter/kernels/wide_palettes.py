"""Palettes with AVX-512, whose shuffles look up a whole register, where those of AVX2 and ARM look up 16 bytes."""

from dataclasses import dataclass

import numpy as np

from coremill.engines.interpreter.kernels.formats import SPAN, SpanReader, WeightFormat, codes_at
from coremill.engines.interpreter.kernels.jit import BYTE, FLOAT, HALF, INT, WORD, Code, Value, Vector, joined
from coremill.formats.tensors import Array

WIDE_SPAN, _LANES = 64, 16
_FLOATS = Vector(FLOAT, _LANES)
_INDICES = Vector(INT, _LANES)
_BYTES = Vector(BYTE, WIDE_SPAN)
_QUARTERS = range(0, WIDE_SPAN, _LANES)


def _codes(address: Value, bits: int) -> Value:
    return joined([codes_at(address + at * bits // 8, bits) for at in (0, SPAN)])


def _look_up(entries: Value, indices: list[Value]) -> Value:
    """Look up indices in one register of entries. Only the low 4 bits of an index count."""
    return joined(
        [entries.code.call("llvm.x86.avx512.permvar.sf.512", _FLOATS, entries, at) for at in indices]
    )


@dataclass(frozen=True)
class SmallPalette(WeightFormat):
    """Palettes of up to 4 bits. A table is one register of float32."""

    span, streams = WIDE_SPAN, 4

    @staticmethod
    def tables(entries: Array) -> Array:
        """Repeat each palette to fill a register."""
        return np.tile(entries.astype(np.float32), _LANES // entries.shape[1])

    def reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that looks codes up with one permute for each register."""
        entries = table.load(_FLOATS)

        def read(address: Value, column: Value) -> Value:
            codes = _codes(address, self.bits)
            return _look_up(
                entries, [codes.shuffle(range(at, at + _LANES)).to("zext", _INDICES) for at in _QUARTERS]
            )

        return read

    @property
    def dot_order(self) -> list[int] | None:
        """For 4 bits, the order in which `dot_reader`'s shifts leave the codes."""
        if self.bits != 4:
            return None
        return [at + lane % 2 * 8 + lane // 2 for at in _QUARTERS for lane in range(_LANES)]

    def dot_reader(self, code: Code, table: Value) -> SpanReader:
        """Return a faster decoder for 4 bits: a load repeats 16 codes across a register, and each lane shifts its
        own.
        """
        if self.dot_order is None:
            return self.reader(code, table)
        entries, shifts = table.load(_FLOATS), code.value([lane // 2 * 4 for lane in range(_LANES)], _INDICES)

        def read(address: Value, column: Value) -> Value:
            repeated = ((address + at // 2).load(WORD).splat(_LANES // 2) for at in _QUARTERS)
            return _look_up(entries, [codes.to("bitcast", _INDICES) >> shifts for codes in repeated])

        return read


@dataclass(frozen=True)
class LargePalette(WeightFormat):
    """Palettes of 6 or 8 bits with fp16 entries, which need VBMI. A table has their low bytes, then their high ones."""

    span, streams = WIDE_SPAN, 2

    @staticmethod
    def tables(entries: Array) -> Array:
        """Split each palette into its planes of low and high bytes."""
        return np.ascontiguousarray(entries)[..., None].view(np.uint8).swapaxes(1, 2)

    def _reader(self, code: Code, table: Value, order: list[int]) -> SpanReader:
        count = 1 << self.bits
        planes = [
            [(table + first + at).load(_BYTES) for at in range(0, count, WIDE_SPAN)] for first in (0, count)
        ]

        def find(plane: list[Value], codes: Value) -> Value:
            if len(plane) == 1:
                return code.call("llvm.x86.avx512.permvar.qi.512", _BYTES, plane[0], codes)
            lower, upper = (
                code.call("llvm.x86.avx512.vpermi2var.qi.512", _BYTES, plane[n], codes, plane[n + 1])
                for n in (0, 2)
            )
            return (codes < 0).choose(upper, lower)

        def read(address: Value, column: Value) -> Value:
            codes = _codes(address, self.bits)
            low, high = (find(plane, codes) for plane in planes)
            halves = low.shuffle([side + lane for lane in order for side in (0, WIDE_SPAN)], high)
            return halves.to("bitcast", Vector(HALF, WIDE_SPAN)).to("fpext", Vector(FLOAT, WIDE_SPAN))

        return read

    def reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that gives the values in order."""
        return self._reader(code, table, list(range(WIDE_SPAN)))

    @property
    def dot_order(self) -> list[int]:
        """The order in which no byte leaves its quarter of the register."""
        return [at + first + lane for first in (0, 8) for at in _QUARTERS for lane in range(8)]

    def dot_reader(self, code: Code, table: Value) -> SpanReader:
        """Return a decoder that gives the values in `dot_order`."""
        return self._reader(code, table, self.dot_order)
