"""Pack stretches of speech into windows, and put what a model heard in one back in the recording's time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import numpy as np

from coremill.formats.tensors import Array
from coremill.media.audio import RATE
from coremill.transcription.stretches import Stretch
from coremill.transcription.transcript import Segment, Word

Span = tuple[int, int]  # of samples
Timed = TypeVar("Timed", Segment, Word)

LONG_PAUSE = 2 * RATE  # no segment runs across one
_SLIP = RATE  # how far a model's times may stray into the next stretch
_FEWEST_TOKENS = 1.5  # a second. Slow English has twice as many
_JUDGED_SECONDS = 2
_WIDEST_RANGE = 3  # of the levels in a window: about 10 dB


def overlap(first: Span, second: Span) -> int:
    """Return how many samples two spans share. For spans that lie apart, it is minus their distance."""
    return min(first[1], second[1]) - max(first[0], second[0])


def is_sparse(tokens: int, seconds: float) -> bool:
    """Return whether a text is too short for so much speech, which means that the model skipped some."""
    return seconds >= _JUDGED_SECONDS and tokens < _FEWEST_TOKENS * seconds


def packs(stretches: Iterable[Stretch], longest: int, over_long_pauses: bool) -> Iterator[list[Stretch]]:
    """Yield runs of stretches that hold at most `longest` samples together."""
    pack: list[Stretch] = []
    for stretch in stretches:
        is_full = sum(len(each.samples) for each in (*pack, stretch)) > longest
        if pack and (is_full or (not over_long_pauses and stretch.onset - pack[-1].offset > LONG_PAUSE)):
            yield pack
            pack = []
        pack.append(stretch)
    if pack:
        yield pack


def _levelled(stretches: Sequence[Stretch]) -> list[Array]:
    """Return the samples, with soft stretches raised towards the loudest, or a model may take them for background."""
    speech = (each.samples[each.onset - each.start : each.offset - each.start] for each in stretches)
    levels = [math.sqrt(np.square(each, dtype=np.float64).sum() / max(1, len(each))) for each in speech]
    least = max(levels) / _WIDEST_RANGE
    gains = (least / level if 0 < level < least else 1 for level in levels)
    return [each.samples * np.float32(gain) for each, gain in zip(stretches, gains, strict=True)]


class PackedWindow:
    """Stretches, end to end. `spans` are where each one's speech lies in `samples`."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self.stretches = stretches
        self.samples = np.concatenate(_levelled(stretches))
        firsts = accumulate((len(each.samples) for each in stretches), initial=0)
        self.spans = [
            (first + each.onset - each.start, first + each.offset - each.start)
            for first, each in zip(firsts, stretches, strict=False)
        ]

    def owners(self, span: Span, among: range | None = None) -> range:
        """Return the stretches that a span is about: those that it covers, or else the nearest."""
        among = among or range(len(self.spans))
        spans = self.spans
        own = [
            at for at in among if overlap(span, spans[at]) >= min(_SLIP, (spans[at][1] - spans[at][0]) / 2)
        ]
        own = own or [max(among, key=lambda at: overlap(span, spans[at]))]
        return range(own[0], own[-1] + 1)

    def _moved(self, timed: Timed, among: range | None = None) -> tuple[Timed, range]:
        def in_recording(place: int, at: int) -> float:
            first, last = self.spans[at]
            return (self.stretches[at].onset + min(max(place, first), last) - first) / RATE

        start, end = round(timed.start * RATE), round(timed.end * RATE)
        own = self.owners((start, end), among)
        return replace(timed, start=in_recording(start, own[0]), end=in_recording(end, own[-1])), own

    def placed(self, segment: Segment) -> Segment:
        """Move a segment from the window's time to the recording's, and leave out the pauses at its ends."""
        moved, own = self._moved(segment)
        return moved.with_words(segment.words and [self._moved(word, own)[0] for word in segment.words])
