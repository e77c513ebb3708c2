"""A voice's vector, from a recording."""

import os

import numpy as np
import soxr

from coremill.errors import CoremillError, WrongTaskError, warn
from coremill.formats.manifest.recipes import VOICE, VoiceRecipe
from coremill.formats.tensors import Array
from coremill.formats.voices import speaker_vector
from coremill.media.audio import RATE, AudioSource, checked_samples, open_recording
from coremill.runtime.runner import Runner, run_window, window_of
from coremill.tasks.speak.voices import speaker_recipe

_SHORTEST_SECONDS = 1


def _start_of(recording: AudioSource, rate: int, wanted: int) -> Array:
    """At `rate`. A file is read only until it has given more than `wanted` samples."""
    if not isinstance(recording, str | bytes | os.PathLike):
        if np.ndim(recording) != 1 or np.asarray(recording).dtype.kind != "f":
            raise CoremillError(f"A recording is a file, or a flat array of floats at {rate} Hz.")
        return checked_samples(recording)
    blocks: list[Array] = []
    with open_recording(recording) as stream:
        for block in stream.blocks:
            blocks.append(block)
            if sum(map(len, blocks)) > (wanted / rate + 1) * RATE:
                break
    return np.asarray(soxr.resample(np.concatenate(blocks), RATE, rate))


def _encode(runner: Runner, recipe: VoiceRecipe, samples: Array, rate: int) -> Array:
    (frames, margin), hop = recipe.framing(len(samples), rate), recipe.hop * rate // recipe.inner_rate
    size = recipe.window_for(frames)
    padded = window_of(samples, -margin - recipe.lead, size * hop + recipe.row)
    rows = np.lib.stride_tricks.sliding_window_view(padded, recipe.row)[::hop]
    return run_window(runner, VOICE, size, {"samples": rows, "valid": np.arange(size) < frames}, "vector")


def voice_of(runner: Runner, recording: AudioSource) -> Array:
    speaker, recipe = speaker_recipe(runner.manifest), runner.manifest.settings.voice
    name = os.fspath(recording) if isinstance(recording, str | os.PathLike) else "The audio"
    if recipe is None:
        raise WrongTaskError(
            f"{name} is a recording, and this bundle has no speaker encoder. Convert it again with "
            "`speaker_encoder`, or give the voice's vector."
        )
    rate = speaker.prompt.sample_rate
    most = max(recipe.windows) * recipe.hop * rate // recipe.inner_rate
    samples = _start_of(recording, rate, most)
    if not samples[:most].any():
        raise CoremillError(
            f"{name} is silent{' at its start' * (len(samples) > most)}, so it gives no voice."
        )
    if len(samples) > most:
        warn(
            f"{name} is longer than the speaker encoder takes, so its first {most / rate:.1f} s give the voice."
        )
    elif len(samples) < _SHORTEST_SECONDS * rate:
        warn(
            f"{name} lasts {len(samples) / rate:.2f} s, which shows little of a voice. Give several seconds."
        )
    vector = _encode(runner, recipe, samples[:most], rate)
    return speaker_vector(vector, speaker.width, f"The voice from {name}")
