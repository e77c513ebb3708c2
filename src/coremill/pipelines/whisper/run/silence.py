"""Find the silences in a window. Whisper writes words over them, and may skip what lies between two."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from coremill.formats.tensors import Array
from coremill.pipelines.whisper.recipe import Silence

Span = tuple[int, int]  # of samples


def sounds_in(samples: Array, limits: Silence) -> list[Span]:
    """Return the spans that are not silent.

    A frame is silent if it is as quiet as any here, and also far below the loudest.

    So a soft voice beside a loud one is sound, and so is steady noise with nothing above it.
    """
    starts = np.arange(0, max(1, len(samples) - limits.frame // 2), limits.frame)
    lengths = np.diff(starts, append=len(samples))
    powers = np.add.reduceat(np.square(samples, dtype=np.float64), starts) / lengths
    threshold = min(powers.min() * limits.above_quietest, powers.max() * limits.below_loudest)
    sounding = starts[powers > max(limits.floor, threshold)]
    runs = np.split(sounding, np.flatnonzero(np.diff(sounding) > limits.shortest) + 1)
    return [
        (max(0, int(run[0]) - limits.margin), min(len(samples), int(run[-1]) + limits.frame + limits.margin))
        for run in runs
        if len(run)
    ]


def _overlap(first: Span, second: Span) -> int:
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))


def _sounds_of(segment: Span, sounds: Sequence[Span], slip: int) -> list[Span]:
    """Return the sounds that a segment covers, without those that it only strays into."""
    return [sound for sound in sounds if _overlap(segment, sound) >= min(slip, sound[1] - sound[0])]


def tightened(segment: Span, sounds: Sequence[Span], slip: int) -> Span:
    """Return a segment's span without the silence at its ends."""
    touched = [sound for sound in sounds if _overlap(segment, sound)]
    if not touched:
        return segment
    own = _sounds_of(segment, touched, slip) or [max(touched, key=lambda sound: _overlap(segment, sound))]
    return max(segment[0], own[0][0]), min(segment[1], own[-1][1])


def safer_end(segments: Sequence[Span], sounds: Sequence[Span], accounted: int, slip: int) -> int | None:
    """Return an earlier end for the window if a sound before `accounted` may have been skipped, or else None.

    The signs are a sound that no segment is about, and a segment that runs across a silence.
    """
    long = [sound for sound in sounds if _overlap(sound, (0, accounted)) > slip]
    owned = [_sounds_of(segment, long, slip) for segment in segments]
    skipped = [index for index, sound in enumerate(long) if not any(sound in own for own in owned)]
    bridged = [long.index(own[1]) for own in owned if len(own) > 1]
    if len(long) < 2 or not (skipped or bridged):
        return None
    gaps = [(before[1] + after[0]) // 2 for before, after in pairwise(long)]
    return gaps[max(0, min(skipped + bridged) - 1)]
