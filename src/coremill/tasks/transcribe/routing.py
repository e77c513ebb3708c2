"""Choose for each recording among the models that a bundle holds."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from coremill.errors import CoremillError, OptionError, without_warnings
from coremill.formats.manifest.recipes import ROUTER, RouterRecipe
from coremill.formats.opening import open_bundle
from coremill.formats.tensors import Array
from coremill.media.audio import AudioSource, open_recording
from coremill.media.log_mel import log_mel
from coremill.runtime.runner import Runner, run_window, window_of
from coremill.tasks.transcribe.transcriber import transcribe
from coremill.transcription.transcript import TranscribeOptions, Transcript


def _pieces(blocks: Iterator[Array], length: int) -> Iterator[Array]:
    waiting = np.empty(0, np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) > length:
            yield waiting[:length]
            waiting = waiting[length:]
    yield waiting


def probability_of(runner: Runner, recipe: RouterRecipe, samples: Array) -> float:
    """Of the second route, for up to one piece."""
    features = log_mel(samples, recipe.mel_bands, recipe.features).T
    size = recipe.window_for(len(features))
    inputs = {"features": window_of(features, 0, size).T, "valid": np.arange(size) < len(features)}
    return float(run_window(runner, ROUTER, size, inputs, "probabilities")[1])


class Router:
    """Only the model that was chosen last stays open."""

    def __init__(self, runner: Runner, recipe: RouterRecipe) -> None:
        self._runner, self._recipe = runner, recipe
        self.open = lru_cache(maxsize=1)(self._open)

    def _open(self, route: str) -> Runner:
        with self._runner.reading():
            return Runner(*open_bundle(self._runner.folder / route), self._runner.engine)

    def probability(self, audio: AudioSource, track: int | None = None) -> float:
        """Of the second route: the mean of the pieces', weighted by their lengths."""
        runner, recipe = self._runner, self._recipe
        with (
            without_warnings(),
            open_recording(audio, track) as recording,
        ):  # transcribing reads it again, and warns
            pieces = _pieces(recording.blocks, recipe.piece_samples)
            found, lengths = zip(*((probability_of(runner, recipe, p), len(p)) for p in pieces), strict=True)
        if not np.isfinite(found).all():
            raise CoremillError(f"The router's result for {recording.name} is not finite. Choose a `route`.")
        return float(np.average(found, weights=lengths))

    def transcribe(self, audio: AudioSource, options: TranscribeOptions, route: str | None) -> Transcript:
        routes, probability = self._recipe.routes, None
        if route is None:
            probability = self.probability(audio, options.track)
            route = routes[probability >= self._recipe.threshold]
        elif route not in routes:
            raise OptionError(f"`route` is {route!r}. Choose from: {', '.join(routes)}.", "route")
        return replace(
            transcribe(self.open(route), audio, options), route=route, route_probability=probability
        )
