"""Transcribe with Qwen3-ASR, whose prompt holds the sound, and choose between Mega-ASR's two models."""

from dataclasses import replace
from functools import lru_cache

from coremill.bundle import Bundle
from coremill.errors import CoremillError, OptionError
from coremill.formats.tensors import Array
from coremill.media.audio import AudioSource, read_samples
from coremill.pipelines.qwen3_asr.recipe import AlignerRecipe, RouterRecipe
from coremill.pipelines.qwen3_asr.run.aligner import Aligner
from coremill.pipelines.qwen3_asr.run.decoding import PieceDecoder
from coremill.pipelines.qwen3_asr.run.encoding import with_audio_vectors
from coremill.pipelines.qwen3_asr.run.router import recording_probability
from coremill.pipelines.qwen3_asr.run.segmenter import Qwen3AsrSegmenter
from coremill.pipelines.text.run import TextModel
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens
from coremill.transcription import ChosenModel, Transcriber
from coremill.transcription.transcript import TranscribeOptions


class Qwen3AsrModel(Transcriber, TextModel):
    """A Qwen3-ASR bundle."""

    def audio_prompt(self, samples: Array, language: str | None) -> Tokens:
        """Return the decoder's input for one segment of sound."""
        decoder = PieceDecoder(self._runner, TranscribeOptions(language))
        return decoder.prompt(samples, decoder.language)

    def _segmenter(self, options: TranscribeOptions) -> Qwen3AsrSegmenter:
        return Qwen3AsrSegmenter(self._runner, options)

    def _with_audio(self, tokens: Tokens, audio: AudioSource) -> Tokens:
        return with_audio_vectors(self._runner, tokens, read_samples(audio))


class MegaAsrModel(Transcriber):
    """A Mega-ASR bundle, whose router picks one of two models for each recording. Only the last stays open."""

    def __init__(self, runner: Runner, prefix_caches: int = 1) -> None:
        super().__init__(runner, prefix_caches)
        self._recipe: RouterRecipe = runner.manifest.recipe
        self._open = lru_cache(maxsize=1)(runner.open_route)
        if len(runner.manifest.routes) != 2:
            raise CoremillError(
                f"The manifest of {self.folder} must name two routes. Convert the model again."
            )

    def _choose(self, options: TranscribeOptions, audio: AudioSource | None) -> ChosenModel:
        routes, route, probability = self._runner.manifest.routes, options.route, None
        if route is None and audio is None:  # the router needs a whole recording
            route = routes[1]
        elif route is None:
            assert audio is not None
            probability = recording_probability(self._runner, audio, options.track)
            route = routes[probability >= self._recipe.threshold]
        elif route not in routes:
            raise OptionError(f"`route` is {route!r}. Choose from: {', '.join(routes)}.", "route")
        runner = self._open(route)
        return ChosenModel(
            runner, Qwen3AsrSegmenter(runner, replace(options, route=None)), route, probability
        )


def make_bundle(runner: Runner, prefix_caches: int) -> Bundle:
    """Return the bundle for one model, for a router with its models, or for the forced aligner."""
    kinds: dict[type, type[Bundle]] = {RouterRecipe: MegaAsrModel, AlignerRecipe: Aligner}
    return kinds.get(type(runner.manifest.recipe), Qwen3AsrModel)(runner, prefix_caches)
