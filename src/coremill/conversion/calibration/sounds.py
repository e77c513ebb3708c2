"""The sound on which an audio encoder is calibrated."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from coremill.conversion.calibration.samples import MOST_CALLS
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, open_recording, split_at_pauses

_SYLLABLE = RATE // 5
_FORMANTS = (300, 900, 2300), (850, 2200, 3200)  # hertz: the lowest and highest of each


def _syllable(random: np.random.Generator) -> Array:
    """Synthesize one syllable: a buzz or a hiss through three formants, or else a pause."""
    time = np.arange(_SYLLABLE) / RATE
    kind = random.choice(["buzz", "hiss", "pause"], p=[0.65, 0.2, 0.15])
    if kind == "pause":
        return np.zeros(_SYLLABLE)
    buzz = random.uniform(90, 240) * (time + random.uniform(-0.5, 0.5) * time**2) % 1 - 0.5
    source = buzz if kind == "buzz" else random.standard_normal(_SYLLABLE)
    centres = random.uniform(*_FORMANTS) * (1 if kind == "buzz" else 2.3)
    gains = (1 / (1 + ((np.fft.rfftfreq(_SYLLABLE, 1 / RATE)[:, None] - centres) / 90) ** 2)).sum(axis=1)
    sound = np.fft.irfft(np.fft.rfft(source) * gains) * np.hanning(_SYLLABLE)
    return np.asarray(sound * random.uniform(0.2, 0.9) / np.abs(sound).max())


def _babble(length: int, number: int) -> Array:
    """Synthesize sound with the rhythm and spectrum of speech. A higher `number` is quieter and noisier."""
    random = np.random.default_rng(number)
    sound = np.concatenate([_syllable(random) for _ in range(-(-length // _SYLLABLE))])[:length]
    return np.asarray(sound / 2**number + 1e-4 * 4**number * random.standard_normal(length), np.float32)


def sound_clips(files: Sequence[Path], length: int, made_up: Sequence[int]) -> list[Array]:
    """Return clips of about `length` samples from the starts of `files`, or else babble of the lengths `made_up`."""
    clips: list[Array] = []
    for file in files[:MOST_CALLS]:
        with open_recording(file) as recording:
            pieces = split_at_pauses(recording.blocks, max(length, RATE))
            clips += islice(pieces, MOST_CALLS // len(files[:MOST_CALLS]))
    return clips or [_babble(each, number) for number, each in enumerate(made_up)]
