"""Read one window of sound into segments, with a recording's options."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from coremill.errors import ContextFullError, OptionError
from coremill.formats.tensors import Array
from coremill.media.audio import RATE
from coremill.pipelines.whisper.recipe import WhisperRecipe
from coremill.pipelines.whisper.run.decoding import (
    Encoded,
    WindowDecoder,
    WindowPrompt,
    WindowReply,
    encode_window,
)
from coremill.pipelines.whisper.run.word_times import alignment_keys, time_words
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens
from coremill.transcription.packing import Span
from coremill.transcription.transcript import Segment, TranscribeOptions, Word, language_code

_LEAST_CONTEXT = 16


@dataclass(frozen=True)
class TimedIds:
    """A segment's ids, and its samples in the window. One that is not closed runs to the window's end."""

    ids: list[int]
    span: Span
    is_closed: bool


@dataclass(frozen=True)
class Heard:
    """A reply's parts, which account for the window's first `length` samples."""

    prompt: WindowPrompt
    reply: WindowReply
    parts: list[TimedIds]
    length: int


def _parts(recipe: WhisperRecipe, ids: list[int], length: int) -> list[TimedIds]:
    """Split a reply into segments at each pair of timestamps."""
    first_time, step = recipe.tokens.first_time, recipe.vector_samples
    cuts = [index for index in range(1, len(ids)) if min(ids[index - 1 : index + 1]) >= first_time]

    def timed(part: list[int]) -> TimedIds:
        is_closed = len(part) > 1 and part[-1] >= first_time
        end = (part[-1] - first_time) * step if is_closed else length
        return TimedIds(part, (max(0, part[0] - first_time) * step, min(end, length)), is_closed)

    return [timed(ids[start:stop]) for start, stop in pairwise([0, *cuts, len(ids)]) if stop > start]


class WindowReader:
    """Reads the windows of one recording, in order.

    Attributes:
        language: The code of the language that is known beforehand, or None.
        can_time_words: Whether the model has alignment heads.
    """

    def __init__(self, runner: Runner, options: TranscribeOptions) -> None:
        recipe: WhisperRecipe = runner.manifest.recipe
        if options.translate is None:
            options = replace(options, translate=recipe.translates)
        self.runner = runner
        self.recipe = recipe
        self.options = options
        self.decoder = WindowDecoder(runner, recipe, options)
        names = {code: language.name for code, language in recipe.languages.items()}
        own = next(iter(names)) if len(names) == 1 else recipe.language
        self.language = own if options.language is None else language_code(names, options.language)
        self.can_time_words = bool(alignment_keys(runner.manifest))
        if options.translate and recipe.tokens.translate is None:
            raise OptionError("This model knows only English, so it cannot translate.", "translate")
        if options.word_times and not self.can_time_words:
            raise OptionError(
                "This model gives no word times, as its generation_config.json named no alignment_heads.",
                "word_times",
            )
        context = runner.manifest.context
        if context < _LEAST_CONTEXT:
            raise ContextFullError(
                f"A context of {context} has no room for text. Convert with a larger `context`."
            )
        self._prompt_room = context // 2 - 1
        self._context_ids = self._encode_context((options.context_text or "").strip())
        self._earlier: list[int] = []

    def _encode_context(self, text: str) -> list[int]:
        self.runner.tokenizer.refuse_huge(text)
        ids = self.runner.tokenizer.encode_without_tags(f" {text}") if text else []
        if len(ids) > self._prompt_room:
            raise ContextFullError(
                f"`context_text` has {len(ids)} tokens, and this model takes {self._prompt_room}. Shorten it."
            )
        return ids

    def encode(self, samples: Array) -> Encoded:
        """Run the encoder on up to one window of samples."""
        return encode_window(self.runner, self.recipe, samples)

    def plain_prompt(self, samples: Array) -> Tokens:
        """Return the decoder's input for one window, without timestamps. The language defaults to English."""
        ids = self.recipe.opening(self.language or "en", False, False)
        return replace(Tokens.of(ids), given=self.encode(samples))

    def prompt(self, encoded: Encoded, language: str | None, carries: bool = True) -> WindowPrompt:
        """Return the prompt for the next window. With no `language`, it takes the likeliest."""
        room = self._prompt_room - len(self._context_ids) if carries and self.options.carry_text else 0
        earlier = self._context_ids + self._earlier[max(0, len(self._earlier) - room) :]
        language = language or self.decoder.guess_language(encoded).language
        assert language
        return WindowPrompt(encoded, earlier, language, self.options.timestamps)

    def hear(self, prompt: WindowPrompt, length: int) -> Heard | None:
        """Decode a window that has `length` samples of sound. Returns None if the model hears no speech."""
        reply = self.decoder.decode(prompt)
        if reply is None:
            return None
        whole = [TimedIds(reply.ids, (0, length), False)]
        return Heard(
            prompt, reply, _parts(self.recipe, reply.ids, length) if prompt.has_times else whole, length
        )

    def text_ids(self, ids: Sequence[int]) -> list[int]:
        """Return the ids that are text."""
        return [id for id in ids if id < self.recipe.tokens.end]

    def words(self, heard: Heard) -> list[tuple[Word, ...]]:
        """Time the words of each part, from the window's start."""
        prompt = heard.prompt
        ids = self.recipe.opening(prompt.language, bool(self.options.translate), False)
        spoken = [(part.span[0] / RATE, self.text_ids(part.ids)) for part in heard.parts]
        opening = replace(Tokens.of(ids), given=prompt.encoded)
        return time_words(self.runner, self.recipe, opening, spoken, heard.length / RATE)

    def segments(self, heard: Heard, kept: slice = slice(None)) -> list[Segment]:
        """Return the segments of the parts that are `kept`, in the window's time. Their text may prompt the next."""
        reply, parts = heard.reply, heard.parts[kept]
        words = self.words(heard)[kept] if parts and self.options.word_times else [None] * len(parts)
        found = (
            Segment(
                part.span[0] / RATE,
                part.span[1] / RATE,
                self.decoder.text_of(part.ids).strip(),
                self.recipe.languages[heard.prompt.language].name,
                part.ids,
                "eos" if part.is_closed else reply.stop_reason,
                None,
                reply.temperature,
                reply.mean_logprob,
                reply.compression_ratio,
                reply.no_speech_probability,
            ).with_words(own)
            for part, own in zip(parts, words, strict=True)
        )
        segments = [segment for segment in found if segment.text or segment.stop_reason != "eos"]
        written = [*self._earlier, *(id for segment in segments for id in segment.tokens)]
        is_trusted = reply.temperature <= self.recipe.fallback.prompt_temperature
        self._earlier = written[-self._prompt_room :] if is_trusted else []
        return segments
