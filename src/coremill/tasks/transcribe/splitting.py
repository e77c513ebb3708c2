"""Cut a long recording at quiet points."""

from collections.abc import Iterable, Iterator

import numpy as np

from coremill.formats.tensors import Array
from coremill.tasks.transcribe.recordings import RATE

_PAUSE = RATE // 10
_SHORTEST = RATE // 2
_SEARCHED = 5 * RATE


def _quietest(samples: Array) -> int:
    """The middle of the quietest tenth of a second; of equals, the last."""
    totals = np.cumsum(np.square(samples, dtype=np.float64))
    energies = totals[_PAUSE:] - totals[:-_PAUSE]
    return len(energies) - int(energies[::-1].argmin()) + _PAUSE // 2


def split_at_pauses(blocks: Iterable[Array], longest: int) -> Iterator[Array]:
    """Pieces of at most `longest` samples, which is a second or more. They join to the whole."""
    waiting = np.empty(0, np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block]) if len(waiting) else block
        while len(waiting) >= longest + _SHORTEST:
            piece, waiting = cut_at_pause(waiting, longest)
            yield piece
    while len(waiting) > longest:  # cut early enough to leave more than a scrap
        piece, waiting = cut_at_pause(waiting, len(waiting) - _SHORTEST)
        yield piece
    yield waiting


def cut_at_pause(samples: Array, latest: int) -> tuple[Array, Array]:
    """In the last seconds before `latest`."""
    earliest = max(latest - _SEARCHED, latest // 2)
    cut = earliest + _quietest(samples[earliest:latest])
    return samples[:cut], samples[cut:]
