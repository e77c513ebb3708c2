"""Slide a window over a recording, by the timestamps that Whisper writes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from coremill.errors import ContextFullError, OptionError
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, cut_at_pause
from coremill.pipelines.whisper.recipe import WhisperRecipe
from coremill.pipelines.whisper.run.decoding import Encoded, WindowDecoder, WindowReply, encode_window
from coremill.pipelines.whisper.run.silence import Span, safer_end, sounds_in, tightened
from coremill.pipelines.whisper.run.word_times import alignment_keys, time_words
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens
from coremill.transcription.transcript import Segment, TranscribeOptions, language_code

_LEAST_CONTEXT = 16


@dataclass(frozen=True)
class _TimedIds:
    """A segment's ids, and its samples in the window."""

    ids: list[int]
    span: Span
    is_closed: bool


@dataclass(frozen=True)
class _Heard:
    """One window's finished parts, which account for its first `length` samples."""

    parts: list[_TimedIds]
    length: int
    reply: WindowReply
    language: str
    encoded: Encoded


def _parts(recipe: WhisperRecipe, ids: list[int], length: int) -> list[_TimedIds]:
    """Split a reply into segments at each pair of timestamps. An unclosed one runs to the window's end."""
    first_time, step = recipe.tokens.first_time, recipe.frames_per_vector * recipe.features.hop
    cuts = [index for index in range(1, len(ids)) if min(ids[index - 1 : index + 1]) >= first_time]

    def timed(part: list[int]) -> _TimedIds:
        is_closed = len(part) > 1 and part[-1] >= first_time
        end = (part[-1] - first_time) * step if is_closed else length
        return _TimedIds(part, (max(0, part[0] - first_time) * step, min(end, length)), is_closed)

    return [timed(ids[start:stop]) for start, stop in pairwise([0, *cuts, len(ids)]) if stop > start]


class _Unheard:
    """A buffer of the samples from `start` on, which holds little more than a window."""

    def __init__(self, blocks: Iterator[Array], window: int) -> None:
        self._blocks = blocks
        self._window = window
        self.samples = np.empty(0, np.float32)
        self.start = 0
        self.advance(0)

    def advance(self, count: int) -> None:
        self.samples = self.samples[count:]
        self.start = self.start + count
        while len(self.samples) <= self._window + RATE and (block := next(self._blocks, None)) is not None:
            self.samples = np.concatenate([self.samples, block])


class WhisperSegmenter:
    """Transcribes one recording with Whisper, window by window."""

    def __init__(self, runner: Runner, recipe: WhisperRecipe, options: TranscribeOptions) -> None:
        if options.translate is None:
            options = replace(options, translate=recipe.translates)
        self._runner = runner
        self._recipe = recipe
        self._options = options
        self._decoder = WindowDecoder(runner, recipe, options)
        context = runner.manifest.context
        names = {code: language.name for code, language in recipe.languages.items()}
        self._language = (
            recipe.language if options.language is None else language_code(names, options.language)
        )
        if options.translate and recipe.tokens.translate is None:
            raise OptionError("This model knows only English, so it cannot translate.", "translate")
        if options.word_times and not alignment_keys(runner.manifest):
            raise OptionError(
                "This model gives no word times, as its generation_config.json named no alignment_heads.",
                "word_times",
            )
        if context < _LEAST_CONTEXT:
            raise ContextFullError(
                f"A context of {context} has no room for text. Convert with a larger `context`."
            )
        self._prompt_room = context // 2 - 1
        self._context_ids = self._encode_context((options.context_text or "").strip())

    def prompt(self, samples: Array) -> Tokens:
        """Return the decoder's input for one window, without timestamps. The language defaults to English."""
        ids = self._recipe.opening(self._language or "en", False, False)
        return replace(Tokens.of(ids), given=encode_window(self._runner, self._recipe, samples))

    def _encode_context(self, text: str) -> list[int]:
        self._runner.tokenizer.refuse_huge(text)
        ids = self._runner.tokenizer.encode_without_tags(f" {text}") if text else []
        if len(ids) > self._prompt_room:
            raise ContextFullError(
                f"`context_text` has {len(ids)} tokens, and this model takes {self._prompt_room}. Shorten it."
            )
        return ids

    def _prompt(self, earlier: list[int]) -> list[int]:
        room = self._prompt_room - len(self._context_ids) if self._options.carry_text else 0
        return self._context_ids + earlier[max(0, len(earlier) - room) :]

    def _silence_to_skip(self, window: Array) -> int:
        """Return how many samples to skip: a silent window, or an opening silence past the latest first timestamp."""
        sounds = sounds_in(window, self._recipe.silence)
        if not sounds:
            return len(window)
        latest = self._recipe.latest_first_time * self._recipe.vector_seconds * RATE
        return sounds[0][0] if self._options.timestamps and sounds[0][0] > latest else 0

    def _window(self, samples: Array) -> Array:
        """Return the next window. Without timestamps to resume from, it ends at a pause."""
        longest = self._recipe.window_samples
        if self._options.timestamps or len(samples) <= longest:
            return samples[:longest]
        return cut_at_pause(samples, min(longest, len(samples) - RATE // 2))[0]

    def _hear(self, window: Array, prompt: list[int], language: str | None) -> _Heard | int:
        """Transcribe a window. If it has no speech, return its length instead."""
        encoded, length = encode_window(self._runner, self._recipe, window), len(window)
        spoken = language or self._decoder.detect_language(encoded)
        reply = self._decoder.decode(encoded, prompt, spoken)
        if reply is None:
            return length
        if not self._options.timestamps:
            return _Heard([_TimedIds(reply.ids, (0, length), False)], length, reply, spoken, encoded)
        parts, sounds = _parts(self._recipe, reply.ids, length), sounds_in(window, self._recipe.silence)
        slip = self._recipe.silence.slip
        if len(parts) > 1 and not parts[-1].is_closed:  # it is heard again, in the next window
            parts, length = parts[:-1], parts[-2].span[1]
        elif parts and parts[-1].is_closed and reply.stop_reason != "eos":
            length = parts[-1].span[1]
        if end := safer_end([each.span for each in parts], sounds, length, slip):
            return self._hear(window[:end], prompt, language)
        kept = [
            replace(each, span=tightened(each.span, sounds, slip)) for each in parts if each.span[0] < length
        ]
        return _Heard(kept, length, reply, spoken, encoded)

    def _segments_of(self, heard: _Heard, offset: int) -> list[Segment]:
        reply = heard.reply
        found = (
            Segment(
                (offset + part.span[0]) / RATE,
                (offset + part.span[1]) / RATE,
                self._decoder.text_of(part.ids).strip(),
                self._recipe.languages[heard.language].name,
                part.ids,
                "eos" if part.is_closed else reply.stop_reason,
                None,
                reply.temperature,
                reply.mean_logprob,
                reply.compression_ratio,
                reply.no_speech_probability,
            )
            for part in heard.parts
        )
        return [segment for segment in found if segment.text or segment.stop_reason != "eos"]

    def _with_words(self, segments: Sequence[Segment], heard: _Heard, offset: int) -> Iterator[Segment]:
        recipe, span = self._recipe, (offset / RATE, (offset + heard.length) / RATE)
        ids = recipe.opening(heard.language, bool(self._options.translate), False)
        spoken = [(each.start, [id for id in each.tokens if id < recipe.tokens.end]) for each in segments]
        timed = time_words(self._runner, recipe, replace(Tokens.of(ids), given=heard.encoded), spoken, span)
        for segment, words in zip(segments, timed, strict=True):
            start, end = (words[0].start, words[-1].end) if words else (segment.start, segment.end)
            yield replace(segment, start=start, end=end, words=words)

    def segments(self, blocks: Iterator[Array], reached: Callable[[int], None]) -> Iterator[Segment]:
        """Transcribe blocks of 16 kHz samples. `reached` is told the sample at which each window starts."""
        unheard = _Unheard(blocks, self._recipe.window_samples)
        language = self._language
        earlier: list[int] = []
        while len(unheard.samples):
            start = unheard.start
            reached(start)
            window = self._window(unheard.samples)
            heard = self._silence_to_skip(window) or self._hear(window, self._prompt(earlier), language)
            if isinstance(heard, int):
                unheard.advance(heard)
                continue
            found, language = self._segments_of(heard, start), heard.language
            yield from self._with_words(found, heard, start) if found and self._options.word_times else found
            earlier = [*earlier, *(id for segment in found for id in segment.tokens)][-self._prompt_room :]
            if heard.reply.temperature > self._recipe.fallback.prompt_temperature:
                earlier = []
            unheard.advance(heard.length)
