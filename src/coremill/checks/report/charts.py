"""The geometry of the page's charts. Every value axis is logarithmic."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 62, 506, 12, 166
_MOST_TICKS = 6

Points = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Line:
    """One series of a chart, in SVG coordinates."""

    name: str
    points: list[tuple[float, float]]
    overflows: list[float]  # where a value is not finite, and is drawn at the top


@dataclass(frozen=True)
class Chart:
    """A chart's lines, limits and ticks, in SVG coordinates."""

    lines: list[Line]
    limits: list[tuple[float, str]]
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]


def chart(
    series: Mapping[str, Points], limits: Mapping[str, float], label: Callable[[float], str]
) -> Chart | None:
    """Lay out a chart. Returns None if there is nothing to draw."""
    points = [point for each in series.values() for point in each]
    if not points:
        return None
    drawn = [*(value for _, value in points), *limits.values()]
    values = [value for value in drawn if 0 < value < math.inf] or [1]
    highest = math.floor(math.log10(max(values))) + 1
    lowest = max(math.floor(math.log10(min(values))), highest - 10)
    last = max(max(index for index, _ in points), 1)

    def x(index: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * index / last, 1)

    def y(value: float) -> float:
        power = min(max(math.log10(value), lowest), highest) if value > 0 else lowest
        return round(BOTTOM - (BOTTOM - TOP) * (power - lowest) / (highest - lowest), 1)

    lines = [
        Line(name, [(x(i), y(value)) for i, value in each], [x(i) for i, value in each if value == math.inf])
        for name, each in series.items()
    ]
    stride = next(n * 10**e for e in range(9) for n in (1, 2, 5) if n * 10**e * _MOST_TICKS >= last)
    powers = range(lowest, highest + 1, math.ceil((highest - lowest) / _MOST_TICKS))
    return Chart(
        lines,
        [(y(value), name) for name, value in limits.items()],
        [(x(index), index) for index in range(0, last + 1, stride)],
        [(y(10.0**power), label(10.0**power)) for power in powers],
    )
