"""A bundle's audio package: from samples to vectors in a prompt, or to what a decoder attends over."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest, roles
from coremill.formats.manifest.recipes import AUDIO, AttendedRecipe, AudioRecipe
from coremill.formats.tensors import Array
from coremill.media.log_mel import log_mel
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens, fill_placeholders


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


def _require_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise CoremillError(
            "The audio's vectors are not finite, most likely from an fp16 overflow in the audio package. "
            '`verify(audio=...)` names the op; converting with `precision="fp32"` avoids it.'
        )


def padded_inputs(recipe: AttendedRecipe, samples: Array) -> dict[str, Array]:
    """For up to one window. An encoder takes the `features`, or makes them from the `samples`."""
    if len(samples) > recipe.window_samples:
        rate = recipe.features.sample_rate
        raise CoremillError(
            f"The audio is {len(samples) / rate:.1f} s long, and one window holds {recipe.window_samples / rate:g}."
        )
    padded = np.pad(samples, (0, recipe.window_samples - len(samples)))
    return {"samples": padded, "features": log_mel(padded, recipe.mel_bands, recipe.features)}


def encode_window(runner: Runner, recipe: AttendedRecipe, samples: Array) -> dict[str, Array]:
    results = runner.run_encoder(AUDIO, padded_inputs(recipe, samples))
    _require_finite(next(iter(results.values())))  # all are made from one tensor
    return results


def with_audio(runner: Runner, tokens: Tokens, samples: Array) -> Tokens:
    if isinstance(recipe := runner.manifest.settings.audio, AttendedRecipe):
        return replace(tokens, given=encode_window(runner, recipe, samples))
    _require_finite(vectors := audio_vectors(runner, samples))
    return fill_placeholders(tokens, audio_recipe(runner.manifest).audio_id, vectors, "audio")
