"""Find the silences in a window. Whisper writes words over them, and may skip what lies between two."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from coremill.formats.tensors import Array
from coremill.media.audio import RATE

Span = tuple[int, int]  # of samples

_FRAME = RATE // 10
_MARGIN = 2 * _FRAME  # kept around sound
_LEAST_SILENCE = 8 * _FRAME
_SLIP = 15 * _FRAME  # how far the model's times may stray
_DIGITAL = 3e-5**2  # the power of one step in 16 bits
_ABOVE_QUIETEST, _BELOW_LOUDEST = 4, 1e-3  # 6 dB and 30 dB


def sounds_in(samples: Array) -> list[Span]:
    """A frame is silent if it is as quiet as any here, and also far below the loudest.

    So a soft voice beside a loud one is sound, and so is steady noise with nothing above it.
    """
    starts = np.arange(0, max(1, len(samples) - _FRAME // 2), _FRAME)
    powers = np.add.reduceat(np.square(samples, dtype=np.float64), starts) / np.diff(
        starts, append=len(samples)
    )
    sounding = starts[
        powers > max(_DIGITAL, min(powers.min() * _ABOVE_QUIETEST, powers.max() * _BELOW_LOUDEST))
    ]
    runs = np.split(sounding, np.flatnonzero(np.diff(sounding) > _LEAST_SILENCE) + 1)
    return [
        (max(0, int(run[0]) - _MARGIN), min(len(samples), int(run[-1]) + _FRAME + _MARGIN))
        for run in runs
        if len(run)
    ]


def _overlap(first: Span, second: Span) -> int:
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))


def _sounds_of(segment: Span, sounds: Sequence[Span]) -> list[Span]:
    """Not those that it only strays into."""
    return [sound for sound in sounds if _overlap(segment, sound) >= min(_SLIP, sound[1] - sound[0])]


def tightened(segment: Span, sounds: Sequence[Span]) -> Span:
    """Without the silence at its ends."""
    if not (touched := [sound for sound in sounds if _overlap(segment, sound)]):
        return segment
    own = _sounds_of(segment, touched) or [max(touched, key=lambda sound: _overlap(segment, sound))]
    return max(segment[0], own[0][0]), min(segment[1], own[-1][1])


def safer_end(segments: Sequence[Span], sounds: Sequence[Span], accounted: int) -> int | None:
    """Where to end the window instead, if a sound before `accounted` may have been skipped.

    The signs are a sound that no segment is about, and a segment that runs across a silence.
    """
    long = [sound for sound in sounds if _overlap(sound, (0, accounted)) > _SLIP]
    owned = [_sounds_of(segment, long) for segment in segments]
    skipped = [index for index, sound in enumerate(long) if not any(sound in own for own in owned)]
    bridged = [long.index(own[1]) for own in owned if len(own) > 1]
    if len(long) < 2 or not (skipped or bridged):
        return None
    gaps = [(before[1] + after[0]) // 2 for before, after in pairwise(long)]
    return gaps[max(0, min(skipped + bridged) - 1)]
