"""Run Mega-ASR's router, which tells clean sound from degraded."""

from collections.abc import Iterator

import numpy as np

from coremill.errors import CoremillError, without_warnings
from coremill.formats.tensors import Array
from coremill.media.audio import AudioSource, open_recording
from coremill.media.log_mel import log_mel
from coremill.pipelines.qwen3_asr.recipe import ROUTER, RouterRecipe
from coremill.runtime.runner import Runner, run_window, window_of


def _pieces(blocks: Iterator[Array], length: int) -> Iterator[Array]:
    waiting = np.empty(0, np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) > length:
            yield waiting[:length]
            waiting = waiting[length:]
    yield waiting


def probability_of(runner: Runner, recipe: RouterRecipe, samples: Array) -> float:
    """Return the router's probability of the second route, for up to `piece_samples` samples."""
    features = log_mel(samples, recipe.mel_bands, recipe.features).T
    size = recipe.window_for(len(features))
    inputs = {"features": window_of(features, 0, size).T, "valid": np.arange(size) < len(features)}
    return float(run_window(runner, ROUTER, size, inputs, "probabilities")[1])


def recording_probability(runner: Runner, audio: AudioSource, track: int | None) -> float:
    """Return the probability of the second route: the mean over the pieces, weighted by their lengths."""
    recipe: RouterRecipe = runner.manifest.recipe
    with without_warnings(), open_recording(audio, track) as recording:  # transcribing gives the warnings
        pieces = _pieces(recording.blocks, recipe.piece_samples)
        scored = [(probability_of(runner, recipe, piece), len(piece)) for piece in pieces]
    found, lengths = zip(*scored, strict=True)
    if not np.isfinite(found).all():
        raise CoremillError(f"The router's result for {recording.name} is not finite. Choose a `route`.")
    return float(np.average(found, weights=lengths))
