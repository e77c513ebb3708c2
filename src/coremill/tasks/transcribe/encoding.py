"""A bundle's audio package: from samples to vectors in a prompt, or to what a decoder attends over."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from coremill.formats.manifest import Manifest, roles
from coremill.formats.manifest.recipes import AUDIO, AttendedRecipe, AudioRecipe
from coremill.formats.tensors import Array
from coremill.media.log_mel import log_mel
from coremill.pipelines.whisper.run.decoding import encode_window
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens, fill_placeholders
from coremill.transcription.transcript import require_finite_audio


def audio_recipe(manifest: Manifest) -> AudioRecipe:
    if not isinstance(manifest.settings.audio, AudioRecipe):
        raise manifest.cannot("hear audio")
    return manifest.settings.audio


def window_inputs(recipe: AudioRecipe, samples: Array) -> Iterator[dict[str, Array]]:
    """The encoder's inputs for each window. The mask hides the steps that come from padding."""
    features, width = log_mel(samples, recipe.mel_bands, recipe.features), recipe.window_frames
    steps = np.arange(recipe.vectors_of_frames(width))
    for start in range(0, features.shape[1], width):
        window = features[:, start : start + width]
        padded = np.pad(window, ((0, 0), (0, width - window.shape[1])))
        yield {
            "features": np.stack(np.split(padded, recipe.window_chunks, axis=1)),
            "mask": np.where(steps < recipe.vectors_of_frames(window.shape[1]), 0, roles.MASK_VALUE).astype(
                np.float32
            ),
        }


def audio_vectors(runner: Runner, samples: Array) -> Array:
    """float32 [vectors, the decoder's width]"""
    recipe = audio_recipe(runner.manifest)
    windows = [
        runner.run(AUDIO, Step.of_inputs(given)).result("vectors")[0]
        for given in window_inputs(recipe, samples)
    ]
    return np.concatenate(windows, dtype=np.float32)[: recipe.vectors_of_samples(len(samples))]


def with_audio(runner: Runner, tokens: Tokens, samples: Array) -> Tokens:
    if isinstance(recipe := runner.manifest.settings.audio, AttendedRecipe):
        return replace(tokens, given=encode_window(runner, recipe, samples))
    require_finite_audio(vectors := audio_vectors(runner, samples))
    return fill_placeholders(tokens, audio_recipe(runner.manifest).audio_id, vectors, "audio")
