"""Powers of two that keep activations within fp16's range without changing the function.

A tensor is stored as its true value times the scales that its keys name. Linear ops pass that on, norms
cancel it, and every other op gets the true value, so a graph is right for any choice of scales. A sum
takes its first term's scale, so `branch + x` lets each residual add have a scale of its own.
"""

import math

from coremill.formats.mil import Argument

ScaleKeys = tuple[str, ...]


class Scales:
    """The power-of-two scale of each scale key. A key with no exponent has a scale of 1."""

    def __init__(self) -> None:
        self.exponents: dict[str, int] = {}
        self.peaks: dict[str, float] = {}  # the largest true value that was seen to enter each scale key

    def of(self, scale_keys: ScaleKeys) -> float:
        """Return the product of these keys' scales."""
        return math.ldexp(1, sum(self.exponents.get(scale_key, 0) for scale_key in scale_keys))

    def note_made(self, value: Argument, scale_keys: ScaleKeys) -> None:
        """Note that an op made `value` at the scale of `scale_keys`. Only `RecordedScales` keeps this."""

    def note_moved(self, value: Argument, scale_keys: ScaleKeys) -> None:
        """Note that `value` is also needed at the scale of `scale_keys`."""


class RecordedScales(Scales):
    """Scales that are all 1, and record under which keys each value has to fit, for range fitting."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[Argument, ScaleKeys] = {}
        self.moved: list[tuple[Argument, ScaleKeys]] = []

    def note_made(self, value: Argument, scale_keys: ScaleKeys) -> None:
        """Record the first keys under which `value` is made."""
        self.made.setdefault(value, scale_keys)

    def note_moved(self, value: Argument, scale_keys: ScaleKeys) -> None:
        """Record other keys under which `value` must fit."""
        self.moved.append((value, scale_keys))
