"""Turn sound into the input embeddings that stand for it in a prompt."""

from collections.abc import Iterator

import numpy as np

from coremill.formats.manifest import roles
from coremill.formats.manifest.recipes import AUDIO
from coremill.formats.tensors import Array
from coremill.media.log_mel import log_mel
from coremill.pipelines.qwen3_asr.recipe import AudioRecipe
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens, fill_placeholders, require_finite_embeddings


def window_inputs(recipe: AudioRecipe, samples: Array) -> Iterator[dict[str, Array]]:
    """Yield the encoder's inputs for each window. The mask hides the steps that come from padding."""
    features, width = log_mel(samples, recipe.mel_bands, recipe.features), recipe.window_frames
    steps = np.arange(recipe.vectors_of_frames(width))
    for start in range(0, features.shape[1], width):
        window = features[:, start : start + width]
        padded = np.pad(window, ((0, 0), (0, width - window.shape[1])))
        is_real = steps < recipe.vectors_of_frames(window.shape[1])
        mask = np.where(is_real, 0, roles.MASK_VALUE).astype(np.float32)
        yield {"features": np.stack(np.split(padded, recipe.window_chunks, axis=1)), "mask": mask}


def audio_vectors(runner: Runner, samples: Array) -> Array:
    """Encode samples into input embeddings, as float32 [vectors, the decoder's width]."""
    recipe = runner.manifest.recipe
    steps = map(Step.of_inputs, window_inputs(recipe, samples))
    windows = [runner.run(AUDIO, step).result("vectors")[0] for step in steps]
    return np.concatenate(windows, dtype=np.float32)[: recipe.vectors_of_samples(len(samples))]


def with_audio_vectors(runner: Runner, tokens: Tokens, samples: Array) -> Tokens:
    """Return `tokens` with the sound's embeddings in the place of their placeholders."""
    vectors = audio_vectors(runner, samples)
    require_finite_embeddings(vectors, "audio", AUDIO)
    return fill_placeholders(tokens, runner.manifest.recipe.audio_id, vectors, "audio")
