"""Transcribe a recording of any length, a segment at a time."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from coremill.errors import ContextFullError, CoremillError, OptionError, warn, without_warnings
from coremill.formats.manifest import Manifest, roles
from coremill.formats.manifest.recipes import (
    AUDIO,
    ROUTER,
    AttendedRecipe,
    AudioRecipe,
    RouterRecipe,
    TranscriptPrompt,
)
from coremill.formats.opening import open_bundle
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, AudioSource, cut_at_pause, open_recording, split_at_pauses
from coremill.media.log_mel import log_mel
from coremill.pipelines.text.run.generation import TextStream
from coremill.pipelines.whisper.run.decoding import encode_window
from coremill.pipelines.whisper.run.windows import WindowListener
from coremill.runtime.runner import Runner, run_window, window_of
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.session import Session, check_fit
from coremill.runtime.step import Step, Tokens, fill_placeholders
from coremill.runtime.tokenizer import Tokenizer
from coremill.transcription.transcript import Segment, TranscribeOptions, Transcript, require_finite_audio
from coremill.utils import progress

_STUCK_CHARACTER = re.compile(r"(.)\1{20,}", re.DOTALL)
_STUCK_PATTERN = re.compile(r"(.{1,20}?)\1{19,}", re.DOTALL)

_REPLY_TOKENS_PER_SECOND = 8  # the room that a segment leaves; brisk English takes about half
_SHORTEST_HALVED = 10 * RATE
_HEADING_TOKENS = 4  # language, its name, the marker, and the end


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


def prompt_around(
    prompt: TranscriptPrompt, tokenizer: Tokenizer, context_text: str, language: str | None
) -> tuple[list[int], list[int]]:
    """The ids before the audio's placeholders, and those after them."""
    forced = f"{prompt.language_label}{language}{prompt.marker}" if language else ""
    before = tokenizer.encode_template(prompt.before_audio, context=context_text)
    return before, tokenizer.encode(prompt.after_audio + forced)


def read_reply(prompt: TranscriptPrompt, tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[str | None, str]:
    """The language, if the reply names one, and the transcript."""
    if (marker := tokenizer.find(prompt.marker)) in ids:  # decoding drops it where it is a special token
        place = ids.index(marker)
        heading, text = tokenizer.decode(ids[:place]), tokenizer.decode(ids[place + 1 :])
    else:
        heading, _, text = tokenizer.decode(ids).rpartition(prompt.marker)
    named = re.match(rf"\s*{re.escape(prompt.language_label)}(.+)", heading, re.IGNORECASE)
    language = named[1].strip() if named else prompt.no_language
    return None if language.lower() == prompt.no_language.lower() else language, without_loops(text).strip()


def without_loops(text: str) -> str:
    return _STUCK_PATTERN.sub(r"\1", _STUCK_CHARACTER.sub(r"\1", text))


class PromptListener:
    """For a model that has the sound in its prompt. It writes no times, so a segment runs from cut to cut."""

    def __init__(self, runner: Runner, options: TranscribeOptions) -> None:
        manifest = runner.manifest
        self._runner, self._recipe, self._options = runner, audio_recipe(manifest), options
        for name, purpose in (("translate", "translate"), ("word_times", "time its words")):
            if getattr(options, name):
                raise OptionError(f"This model cannot {purpose}. Whisper can: it takes `{name}`.", name)
        tokenizer, prompt, asked = runner.tokenizer, self._recipe.prompt, options.language
        names = prompt.languages
        self._language = None if asked is None else names[prompts.language_code(names, asked)]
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
        placeholders = [self._recipe.audio_id] * self._recipe.vectors_of_samples(len(samples))
        check_fit(len(ids := [*self._before, *placeholders, *self._after]), self._runner.manifest.context)
        return with_audio(self._runner, Tokens.of(ids), samples)

    def _segment(self, samples: Array, start: int) -> Segment:
        runner, options, prompt = self._runner, self._options, self.prompt(samples)
        sampler = Sampler(runner.tokenizer.has_token, Sampling(options.temperature, seed=0))
        reply = TextStream(Session(runner), prompt, sampler, options.max_tokens, self._end_ids).result()
        language, text = read_reply(
            self._recipe.prompt, runner.tokenizer, [id for id in reply.tokens if id not in self._end_ids]
        )
        times = start / RATE, (start + len(samples)) / RATE
        return Segment(*times, text, self._language or language, reply.tokens, reply.stop_reason)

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
        done = 0
        for samples in split_at_pauses(blocks, self._longest):
            reached(done)
            yield from self._whole_segments(samples, done)
            done += len(samples)


def _warn_of_cuts(name: str, cut: Sequence[Segment], count: int) -> None:
    cure = (
        "Convert again with a larger `context`" if cut[0].stop_reason == "context" else "Raise `max_tokens`"
    )
    warn(
        f"{name}: the text of {len(cut)} of {count} segments was cut short, first that "
        f"from {cut[0].start:.1f} to {cut[0].end:.1f} s. {cure}, or give shorter clips."
    )


def listener_for(runner: Runner, options: TranscribeOptions) -> PromptListener | WindowListener:
    if isinstance(recipe := runner.manifest.settings.audio, AttendedRecipe):
        return WindowListener(runner, recipe, options)
    return PromptListener(runner, options)


def transcribe(runner: Runner, audio: AudioSource, options: TranscribeOptions) -> Transcript:
    listener, length = listener_for(runner, options), 0
    with open_recording(audio, options.track) as recording:
        activity, total = f"Transcribing {recording.name}", math.ceil(recording.seconds) + 1

        def counted() -> Iterator[Array]:
            nonlocal length
            for block in recording.blocks:
                length += len(block)
                yield block

        def reached(sample: int) -> None:
            progress.report(activity, min(sample // RATE, total - 1), total)

        try:
            segments = tuple(listener.segments(counted(), reached))
        finally:
            progress.report(activity, total, total)
    if cut := [segment for segment in segments if segment.stop_reason != "eos"]:
        _warn_of_cuts(recording.name, cut, len(segments))
    spoken = Counter[str | None]({None: 0})
    for segment in filter(lambda each: each.language, segments):
        spoken[segment.language] += 1 + round((segment.end - segment.start) * RATE)
    return Transcript(
        prompts.joined(segment.text for segment in segments),
        spoken.most_common(1)[0][0],
        cut[0].stop_reason if cut else "eos",
        runner.engine.name,
        segments,
        length / RATE,
    )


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
