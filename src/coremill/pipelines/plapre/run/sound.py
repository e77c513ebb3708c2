"""Turn codec indices into samples, with the bundle's own codec, pitch predictor and vocoder."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from coremill.errors import CoremillError, WrongTaskError
from coremill.formats.manifest.recipes import SPEAKER
from coremill.formats.tensors import Array
from coremill.pipelines.plapre.recipe import (
    CODEC,
    PITCH,
    VOCODER,
    CodecRecipe,
    OverlappingRecipe,
)
from coremill.runtime.runner import Runner, run_window, window_of
from coremill.utils import progress
from coremill.utils.keywords import check_int


def digits(recipe: CodecRecipe, codes: Sequence[int] | Array) -> Array:
    """Return the FSQ digits of indices, as [codes, levels]. The host does it, as fp16 is exact only to 2048."""
    levels, count = np.array(recipe.levels), math.prod(recipe.levels)
    try:
        indices = np.asarray(codes)
    except ValueError:  # rows of different lengths
        indices = np.asarray(None)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise CoremillError("The codes must be a flat list of whole numbers, with at least one in it.")
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.size:
        raise CoremillError(f"There is no code {outside[0]}: this codec has those from 0 to {count - 1}.")
    places = indices.astype(np.int64)[:, None] // np.cumprod([1, *levels[:-1]]) % levels
    return np.asarray(places / (levels // 2) - 1, np.float32)


def _overlapping(recipe: OverlappingRecipe, length: int) -> Iterator[tuple[int, int, slice]]:
    """Yield each window's start and size, and the rows of it that are exact and new."""
    done = 0
    while done < length:
        start = max(done - recipe.reach, 0)
        size = recipe.window_for(length - start)
        end = length if start + size >= length else start + size - recipe.reach
        yield start, size, slice(done - start, end - start)
        done = end


class SoundMaker:
    """Runs the codec and the vocoder in windows, with the result of one pass over the whole utterance."""

    def __init__(self, runner: Runner, seed: int | None = None) -> None:
        settings = runner.manifest.recipe
        self._rate = settings.prompt.sample_rate
        if not (settings.codec and settings.pitch and settings.vocoder):
            raise WrongTaskError(
                "This bundle has no codec and vocoder, so it makes no sound. Convert it again with `sound=True`."
            )
        self._runner = runner
        self._seed = check_int("seed", seed, 0)
        self._codec = settings.codec
        self._pitch = settings.pitch
        self._vocoder = settings.vocoder

    def _by_windows(
        self, name: str, recipe: OverlappingRecipe, result: str, rows: Mapping[str, Array], **fixed: Array
    ) -> Array:
        """Run a component over `rows` in overlapping windows. Returns [rows, the values that each gives]."""
        length = len(next(iter(rows.values())))
        rows = {**rows, "valid": np.ones(length)}
        parts = []
        for start, size, exact in _overlapping(recipe, length):
            given = {key: window_of(each, start, size) for key, each in rows.items()}
            parts.append(run_window(self._runner, name, size, given | fixed, result).reshape(size, -1)[exact])
        return np.concatenate(parts)

    def mel(self, codes: Sequence[int] | Array, voice: Array) -> Array:
        """Decode indices and a voice into a mel spectrogram, [frames, bands]."""
        rows = {"digits": digits(self._codec, codes)}
        frames = self._by_windows(CODEC, self._codec, "mel", rows, **{SPEAKER: voice})
        return frames.reshape(len(frames) * self._codec.frames_per_code, -1)

    def pitch(self, mel: Array) -> Array:
        """Return each frame's pitch in hertz."""
        return self._by_windows(PITCH, self._pitch, "hertz", {"mel": mel})[:, 0]

    def source(self, pitch: Array) -> Array:
        """Return the harmonic source that the vocoder filters. Its phase runs through the utterance, in float64."""
        recipe, hop = self._pitch, self._vocoder.hop
        cycles = np.cumsum(pitch, dtype=np.float64) * hop / self._rate
        places = (np.arange(len(pitch) * hop) + 0.5) / hop - 0.5
        phase = (np.interp(places, np.arange(len(pitch)), cycles) % 1 * 2 * np.pi).astype(np.float32)
        tone = sum(weight * np.sin(h * phase) for h, weight in enumerate(recipe.harmonics, 1))
        # The harmonics' own noises add up to one.
        noise = np.random.default_rng(self._seed).standard_normal(len(phase)) * math.hypot(*recipe.harmonics)
        voiced = recipe.amplitude * tone + recipe.voiced_noise * noise
        is_voiced = np.repeat(pitch > recipe.voiced_above, hop)
        return np.asarray(np.tanh(np.where(is_voiced, voiced, recipe.unvoiced_noise * noise) + recipe.bias))

    def samples(self, mel: Array, source: Array) -> Array:
        """Run the vocoder on a mel spectrogram and its source signal."""
        recipe, hop, parts = self._vocoder, self._vocoder.hop, []
        mirrored, valid = np.pad(source, recipe.reflection, "reflect"), np.ones(len(mel))
        for start in progress.track("Making sound", range(0, len(mel), max(recipe.windows))):
            size = recipe.window_for(len(mel) - start)
            first, frames = start - recipe.context, size + 2 * recipe.context
            given = {
                "mel": window_of(mel, first, frames),
                "valid": window_of(valid, first, frames),
                "source": window_of(mirrored, first * hop + recipe.reflection, frames * hop),
            }
            parts.append(run_window(self._runner, VOCODER, size, given, "sound")[: len(mel) - start])
        return np.concatenate(parts).reshape(-1)

    def _finite(self, values: Array, part: str) -> Array:
        if not np.isfinite(values).all():
            raise CoremillError(
                f"The {part} gave NaN or infinity on the {self._runner.engine.name} engine. "
                'Use `engine="portable"`, or convert with `precision="fp32"`.'
            )
        return values

    def decode(self, codes: Sequence[int] | Array, voice: Array) -> Array:
        """Turn indices and a voice into samples, through every stage."""
        mel = self._finite(self.mel(codes, voice), CODEC)
        return self._finite(self.samples(mel, self.source(self.pitch(mel))), VOCODER)
