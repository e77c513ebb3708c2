"""Transcribe with Qwen3-ASR, whose prompt holds the sound, and choose between Mega-ASR's two models."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from coremill.errors import ContextFullError, CoremillError, OptionError, without_warnings
from coremill.formats.manifest import roles
from coremill.formats.manifest.recipes import AUDIO
from coremill.formats.tensors import Array
from coremill.media.audio import (
    RATE,
    AudioSource,
    cut_at_pause,
    open_recording,
    read_samples,
    split_at_pauses,
)
from coremill.media.log_mel import log_mel
from coremill.pipelines.qwen3_asr.recipe import ROUTER, Qwen3AsrRecipe, RouterRecipe, TranscriptPrompt
from coremill.pipelines.text.run import TextModel
from coremill.pipelines.text.run.generation import TextStream
from coremill.runtime.runner import Runner, run_window, window_of
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.session import Session, check_fit
from coremill.runtime.step import Step, Tokens, fill_placeholders, require_finite_embeddings
from coremill.runtime.tokenizer import Tokenizer
from coremill.transcription import Transcriber
from coremill.transcription.transcript import (
    Segment,
    TranscribeOptions,
    Transcript,
    compression_ratio,
    language_code,
)

_STUCK_CHARACTER = re.compile(r"(.)\1{20,}", re.DOTALL)
_STUCK_PATTERN = re.compile(r"(.{1,20}?)\1{19,}", re.DOTALL)

_REPLY_TOKENS_PER_SECOND = 8  # the room that a segment leaves; brisk English takes about half
_SHORTEST_HALVED = 10 * RATE
_HEADING_TOKENS = 4  # language, its name, the marker, and the end


def window_inputs(recipe: Qwen3AsrRecipe, samples: Array) -> Iterator[dict[str, Array]]:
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


def prompt_around(
    prompt: TranscriptPrompt, tokenizer: Tokenizer, context_text: str, language: str | None
) -> tuple[list[int], list[int]]:
    """Return the token ids before the audio's placeholders, and those after them."""
    forced = f"{prompt.language_label}{language}{prompt.marker}" if language else ""
    before = tokenizer.encode_template(prompt.before_audio, context=context_text)
    return before, tokenizer.encode(prompt.after_audio + forced)


def read_reply(prompt: TranscriptPrompt, tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[str | None, str]:
    """Return the language, if the reply names one, and the transcript."""
    marker = tokenizer.find(prompt.marker)
    if marker in ids:  # decoding drops it where it is a special token
        place = ids.index(marker)
        heading, text = tokenizer.decode(ids[:place]), tokenizer.decode(ids[place + 1 :])
    else:
        heading, _, text = tokenizer.decode(ids).rpartition(prompt.marker)
    named = re.match(rf"\s*{re.escape(prompt.language_label)}(.+)", heading, re.IGNORECASE)
    language = named[1].strip() if named else prompt.no_language
    return None if language.lower() == prompt.no_language.lower() else language, without_loops(text).strip()


def without_loops(text: str) -> str:
    """Collapse a character or a short pattern that the model got stuck repeating."""
    return _STUCK_PATTERN.sub(r"\1", _STUCK_CHARACTER.sub(r"\1", text))


def _with_audio_vectors(runner: Runner, tokens: Tokens, samples: Array) -> Tokens:
    vectors = audio_vectors(runner, samples)
    require_finite_embeddings(vectors, "audio", AUDIO)
    return fill_placeholders(tokens, runner.manifest.recipe.audio_id, vectors, "audio")


class Qwen3AsrSegmenter:
    """Transcribes one recording with Qwen3-ASR. It writes no timestamps, so a segment runs from cut to cut."""

    def __init__(self, runner: Runner, options: TranscribeOptions) -> None:
        manifest = runner.manifest
        self._runner = runner
        self._recipe: Qwen3AsrRecipe = manifest.recipe
        self._options = options
        for name, purpose in (("translate", "translate"), ("word_times", "time its words")):
            if getattr(options, name):
                raise OptionError(f"This model cannot {purpose}. Whisper can: it takes `{name}`.", name)
        tokenizer = runner.tokenizer
        prompt = self._recipe.prompt
        asked = options.language
        names = prompt.languages
        self._language = None if asked is None else names[language_code(names, asked)]
        self._before, self._after = prompt_around(
            prompt, tokenizer, options.context_text or "", self._language
        )
        ends = (tokenizer.find(token) for token in prompt.end_tokens)
        self._end_ids = {*manifest.text.end_ids, *(id for id in ends if id is not None)}

        fixed = len(self._before) + len(self._after) + _HEADING_TOKENS
        per_second = self._recipe.vectors_of_samples(RATE) + _REPLY_TOKENS_PER_SECOND
        self._longest = RATE * min((manifest.context - fixed) // per_second, prompt.max_seconds)
        if self._longest < RATE:
            raise ContextFullError(
                f"The prompt and one second of audio need {fixed + per_second} tokens, but this bundle's context is "
                f"{manifest.context}. Shorten `context_text`, or convert again with a larger `context`."
            )

    def prompt(self, samples: Array) -> Tokens:
        """Return the decoder's input for one segment, with the audio's embeddings in place."""
        placeholders = [self._recipe.audio_id] * self._recipe.vectors_of_samples(len(samples))
        ids = [*self._before, *placeholders, *self._after]
        check_fit(len(ids), self._runner.manifest.context)
        return _with_audio_vectors(self._runner, Tokens.of(ids), samples)

    def _segment(self, samples: Array, start: int) -> Segment:
        runner = self._runner
        options = self._options
        prompt = self.prompt(samples)
        sampler = Sampler(runner.tokenizer.has_token, Sampling(options.temperature, seed=0))
        stream = TextStream(Session(runner), prompt, sampler, options.max_tokens, self._end_ids, logprobs=0)
        reply = stream.result()
        ids = [id for id in reply.tokens if id not in self._end_ids]
        language, text = read_reply(self._recipe.prompt, runner.tokenizer, ids)
        return Segment(
            start / RATE,
            (start + len(samples)) / RATE,
            text,
            self._language or language,
            reply.tokens,
            reply.stop_reason,
            temperature=options.temperature,
            mean_logprob=float(np.mean([each.logprob for each in reply.logprobs or ()])),
            compression_ratio=compression_ratio(text),
            no_speech_probability=float(not text),  # it has no token for that, and writes no text instead
        )

    def _whole_segments(self, samples: Array, start: int) -> Iterator[Segment]:
        """Transcribe a piece, in halves if its text has no room in the context, as that of fast speech may not."""
        segment = self._segment(samples, start)
        if segment.stop_reason != "context" or len(samples) < _SHORTEST_HALVED:
            yield segment
            return
        first, second = cut_at_pause(samples, len(samples) * 2 // 3)
        yield from self._whole_segments(first, start)
        yield from self._whole_segments(second, start + len(first))

    def segments(self, blocks: Iterator[Array], reached: Callable[[int], None]) -> Iterator[Segment]:
        """Transcribe blocks of 16 kHz samples, cut at pauses. `reached` is told where each piece starts."""
        done = 0
        for samples in split_at_pauses(blocks, self._longest):
            reached(done)
            yield from self._whole_segments(samples, done)
            done += len(samples)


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


class Qwen3AsrModel(Transcriber, TextModel):
    """A Qwen3-ASR bundle."""

    def audio_prompt(self, samples: Array, language: str | None) -> Tokens:
        """Return the decoder's input for one segment of sound."""
        return self._segmenter(TranscribeOptions(language)).prompt(samples)

    def _segmenter(self, options: TranscribeOptions) -> Qwen3AsrSegmenter:
        return Qwen3AsrSegmenter(self._runner, options)

    def _with_audio(self, tokens: Tokens, audio: AudioSource) -> Tokens:
        return _with_audio_vectors(self._runner, tokens, read_samples(audio))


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

    def _probability(self, audio: AudioSource, track: int | None) -> float:
        """Return the probability of the second route: the mean over the pieces, weighted by their lengths."""
        with without_warnings(), open_recording(audio, track) as recording:  # transcribing gives the warnings
            pieces = _pieces(recording.blocks, self._recipe.piece_samples)
            scored = [(probability_of(self._runner, self._recipe, piece), len(piece)) for piece in pieces]
        found, lengths = zip(*scored, strict=True)
        if not np.isfinite(found).all():
            raise CoremillError(f"The router's result for {recording.name} is not finite. Choose a `route`.")
        return float(np.average(found, weights=lengths))

    def _transcribe(self, audio: AudioSource, options: TranscribeOptions) -> Transcript:
        routes = self._runner.manifest.routes
        route = options.route
        probability = None
        if route is None:
            probability = self._probability(audio, options.track)
            route = routes[probability >= self._recipe.threshold]
        elif route not in routes:
            raise OptionError(f"`route` is {route!r}. Choose from: {', '.join(routes)}.", "route")
        transcript = Qwen3AsrModel(self._open(route))._transcribe(audio, replace(options, route=None))
        return replace(transcript, route=route, route_probability=probability)


def make_bundle(runner: Runner, prefix_caches: int) -> Transcriber:
    """Return the bundle for one model, or for a router with its models."""
    is_routed = isinstance(runner.manifest.recipe, RouterRecipe)
    return (MegaAsrModel if is_routed else Qwen3AsrModel)(runner, prefix_caches)
