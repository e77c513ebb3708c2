"""Samples for the audio encoder and the codec, and voices for the speaker's projection."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from coremill.formats.manifest.recipes import SPEAKER, AttendedRecipe, AudioRecipe, CodecRecipe
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, open_recording, split_at_pauses
from coremill.pipelines.plapre.run.sound import digits
from coremill.pipelines.qwen3_asr.run import window_inputs
from coremill.pipelines.whisper.run.decoding import padded_inputs

SUFFIXES = (
    ".wav",
    ".flac",
    ".ogg",
    ".oga",
    ".opus",
    ".mp3",
    ".aif",
    ".aiff",
    ".m4a",
    ".aac",
    ".wma",
    ".webm",
    ".mp4",
    ".mov",
    ".caf",
)
_SYLLABLE = RATE // 5
_FORMANTS = (300, 900, 2300), (850, 2200, 3200)  # hertz: the lowest and highest of each
_VOICE_RMS = 1.21  # of the numbers in Plapre's own voices


def _syllable(random: np.random.Generator) -> Array:
    """A buzz or a hiss through three resonances, or else a pause."""
    time, kind = np.arange(_SYLLABLE) / RATE, random.choice(["buzz", "hiss", "pause"], p=[0.65, 0.2, 0.15])
    if kind == "pause":
        return np.zeros(_SYLLABLE)
    buzz = random.uniform(90, 240) * (time + random.uniform(-0.5, 0.5) * time**2) % 1 - 0.5
    source = buzz if kind == "buzz" else random.standard_normal(_SYLLABLE)
    centres = random.uniform(*_FORMANTS) * (1 if kind == "buzz" else 2.3)
    gains = (1 / (1 + ((np.fft.rfftfreq(_SYLLABLE, 1 / RATE)[:, None] - centres) / 90) ** 2)).sum(axis=1)
    sound = np.fft.irfft(np.fft.rfft(source) * gains) * np.hanning(_SYLLABLE)
    return np.asarray(sound * random.uniform(0.2, 0.9) / np.abs(sound).max())


def _babble(length: int, number: int) -> Array:
    """It has the rhythm and spectrum of speech, but no words. Each `number` is quieter and noisier."""
    random = np.random.default_rng(number)
    sound = np.concatenate([_syllable(random) for _ in range(-(-length // _SYLLABLE))])[:length]
    return np.asarray(sound / 2**number + 1e-4 * 4**number * random.standard_normal(length), np.float32)


def _clips(file: Path, length: int, count: int) -> Iterator[Array]:
    with open_recording(file) as recording:
        yield from islice(split_at_pauses(recording.blocks, max(length, RATE)), count)


def audio_calls(recipe: AudioRecipe, files: Sequence[Path], most: int) -> list[dict[str, Array]]:
    """Up to `most` windows, shared among the starts of `files`, or else four made-up ones."""
    length, chosen = recipe.window_frames * recipe.features.hop, files[:most]
    clips = [clip for file in chosen for clip in _clips(file, length, most // len(chosen))]
    return [next(window_inputs(recipe, clip)) for clip in clips or (_babble(length, n) for n in range(4))]


def window_calls(recipe: AttendedRecipe, files: Sequence[Path], most: int) -> list[dict[str, Array]]:
    """As `audio_calls`. Most made-up ones end early, as a short clip does."""
    length, chosen = recipe.window_samples, files[:most]
    clips = [clip[:length] for file in chosen for clip in _clips(file, length, most // len(chosen))]
    return [
        padded_inputs(recipe, clip) for clip in clips or (_babble(length // (n + 1), n) for n in range(4))
    ]


def speaker_calls(width: int) -> list[dict[str, Array]]:
    return [
        {SPEAKER: row}
        for row in np.random.default_rng(0).normal(0, _VOICE_RMS, (4, width)).astype(np.float32)
    ]


def codec_calls(recipe: CodecRecipe, width: int) -> list[dict[str, Array]]:
    """Random indices, as a quantiser of this kind uses nearly all of its codes, each run in another voice."""
    random, size = np.random.default_rng(0), recipe.windows[0]
    runs = random.integers(math.prod(recipe.levels), size=(4, size))
    return [
        {"digits": digits(recipe, codes), "valid": np.ones(size, np.float32), **voice}
        for codes, voice in zip(runs, speaker_calls(width), strict=True)
    ]
