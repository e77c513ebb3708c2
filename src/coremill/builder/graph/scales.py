"""Powers of two that keep activations within fp16's range without changing the function.

A tensor is stored as its true value times the scales that its keys name. Linear ops pass that on, norms
cancel it, and every other op gets the true value, so a graph is right for any choice of scales. A sum
takes its first term's scale, so `branch + x` lets each residual add have a scale of its own.
"""

import math
from collections.abc import Mapping

from coremill.formats.mil import Argument

ScaleKeys = tuple[str, ...]


class Scales:
    def __init__(
        self, exponents: Mapping[str, int] | None = None, peaks: Mapping[str, float] | None = None
    ) -> None:
        self.exponents = dict(exponents or {})
        self.peaks = dict(peaks or {})  # the largest true value that was seen to enter each scale key

    def of(self, scale_keys: ScaleKeys) -> float:
        return math.ldexp(1, sum(self.exponents.get(scale_key, 0) for scale_key in scale_keys))

    def note_made(self, value: Argument, scale_keys: ScaleKeys) -> None:
        """An op made `value` at the scale of `scale_keys`."""

    def note_moved(self, value: Argument, scale_keys: ScaleKeys) -> None:
        """`value` is also needed at the scale of `scale_keys`."""


class RecordedScales(Scales):
    """All 1. Remembers under which scale keys each value has to fit, for choosing scales from measurements."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[Argument, ScaleKeys] = {}
        self.moved: list[tuple[Argument, ScaleKeys]] = []

    def note_made(self, value: Argument, scale_keys: ScaleKeys) -> None:
        self.made.setdefault(value, scale_keys)

    def note_moved(self, value: Argument, scale_keys: ScaleKeys) -> None:
        self.moved.append((value, scale_keys))
