"""Share a budget among weights."""

import heapq
from collections.abc import Callable, Mapping

from coremill.builder.options import WIDTHS

# The squared error of the best quantiser of a unit bell curve, by width (Max, 1960).
DISTORTION = {1: 0.3634, 2: 0.1175, 3: 0.03455, 4: 0.009501, 6: 0.000644, 8: 0.0000412}


def allocate(
    sensitivities: Mapping[str, float], cost: Callable[[str, int], float], width: int, spare: float
) -> dict[str, int]:
    """Widths that cost at most `spare` more than `width` for every weight would.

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
