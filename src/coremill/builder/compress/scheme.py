"""Which weights are compressed, and how far."""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from coremill.builder.options import PLAIN, WIDTHS, ConvertOptions
from coremill.errors import warn
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor

# The squared error of the best quantiser of a unit Gaussian, by bit width (Max, 1960).
DISTORTION = {1: 0.3634, 2: 0.1175, 3: 0.03455, 4: 0.009501, 6: 0.000644, 8: 0.0000412}

SAFE_WIDTH = 6  # the narrowest palettes that lose little without calibration
_SMALLEST_GOOD_GROUP = 4  # Q2: smaller groups are two to four times slower


def allocate(
    sensitivities: Mapping[str, float], cost: Callable[[str, int], float], width: int, spare: float
) -> dict[str, int]:
    """Choose bit widths that cost at most `spare` more than `width` for every weight would.

    `sensitivities` is what equal relative errors in each weight do to the output. All start one width lower, and
    the step that removes the most error for its cost comes first.
    """
    widths = dict.fromkeys(sensitivities, WIDTHS[max(0, WIDTHS.index(width) - 1)])
    spare += sum(cost(name, width) - cost(name, start) for name, start in widths.items())

    def next_step(name: str) -> list[tuple[float, str, int, float]]:
        now = widths[name]
        for wider in WIDTHS[WIDTHS.index(now) + 1 :][:1]:
            price = cost(name, wider) - cost(name, now)
            return [(sensitivities[name] * (DISTORTION[wider] - DISTORTION[now]) / price, name, wider, price)]
        return []

    steps = sorted(step for name in widths for step in next_step(name))
    while steps:
        _, name, wider, price = heapq.heappop(steps)
        if price <= spare:
            widths[name], spare = wider, spare - price
            for step in next_step(name):
                heapq.heappush(steps, step)
    return widths


def warn_if_narrow(width: int | None, cure: str) -> None:
    """Warn if the layers get uncalibrated palettes of 4 bits or fewer."""
    if width and width < SAFE_WIDTH:
        warn(f"At 4 bits or fewer, a model loses much of its quality without calibration. {cure}")


@dataclass(frozen=True)
class Scheme:
    """The compression that the options ask for, by the part of the model."""

    options: ConvertOptions
    spare_bytes: int | None = None  # for widening the layers' most sensitive weights

    @property
    def mixes_widths(self) -> bool:
        """Whether the layers' weights may get different bit widths."""
        has_spare = self.spare_bytes is not None and self.options.lut is not None
        return self.options.bits not in (None, PLAIN) or has_spare

    @property
    def calibration_files(self) -> tuple[Path, ...] | None:
        """The files to calibrate on: none for the built-in samples, and None for no calibration."""
        stated = self.options.calibrate
        if stated is False or not self.uses_palettes:
            return None
        is_narrow = (self.palette_width(Part.BODY) or PLAIN) < SAFE_WIDTH
        return () if stated is None and is_narrow else stated

    def choose_widths(self, sensitivities: Mapping[LazyTensor, float], dtype: DataType) -> dict[str, int]:
        """Return the bit width of each of the layers' weights, by tensor name."""
        tensors = {tensor.name: tensor for tensor in sensitivities}
        width = self.palette_width(Part.BODY)
        by_name = {tensor.name: value for tensor, value in sensitivities.items()}
        assert width

        def stored_bytes(name: str, bits: int) -> float:
            rows = tensors[name].shape[0]
            entries = rows // (self.group_for(rows, Part.BODY) or 1) << bits
            sizes = (tensors[name].size * bits, entries * dtype.bits)
            return sum(-(-size // 512) * 64 for size in sizes)  # each blob is aligned to 64 bytes

        if self.spare_bytes is not None:
            return allocate(by_name, stored_bytes, width, self.spare_bytes)
        spare = ((self.options.bits or width) - width) * sum(tensor.size for tensor in sensitivities)
        return allocate(by_name, lambda name, bits: tensors[name].size * bits, width, spare)

    @property
    def uses_palettes(self) -> bool:
        """Whether any projection is palettized, which is what calibration can improve."""
        return any(self.palette_width(part) for part in (Part.BODY, Part.HEAD))

    def palette_width(self, part: Part) -> int | None:
        """Return a part's bit width, or None. For `bits`, it is the widest within that average; some weights get
        more.
        """
        body = self.options.lut
        if self.options.bits is not None and self.options.bits != PLAIN:
            body = max(width for width in WIDTHS if width <= self.options.bits)
        head = self.options.head_lut or (8 if body else None)  # every error in the head lands on a logit
        widths = {Part.BODY: body, Part.HEAD: head, Part.EMBEDDING: self.options.embedding_bits}
        width = (widths | {Part.FINE: body and 8}).get(part)
        return None if width == PLAIN else width

    def uses_int8(self, part: Part) -> bool:
        """Return whether a part is stored as int8."""
        return bool(self.options.int8) and (
            part in (Part.BODY, Part.FINE) or (part is Part.HEAD and self.options.head_lut is None)
        )

    def wanted_group(self, part: Part) -> int:
        """Return the output rows that should share a palette in a part's weights."""
        own = {Part.HEAD: self.options.head_group, Part.EMBEDDING: self.options.embedding_group}
        return own.get(part) or self.options.group

    def group_for(self, rows: int, part: Part) -> int | None:
        """Return the largest group size up to the wanted one that divides `rows`, or None if that is too small."""
        most = self.wanted_group(part)
        candidates = range(min(most, rows), min(most, _SMALLEST_GOOD_GROUP) - 1, -1)
        return next((group for group in candidates if rows % group == 0), None)
