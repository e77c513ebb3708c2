"""Decode one piece of sound: the prompt, and the reading of the reply."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from coremill.errors import ContextFullError
from coremill.formats.tensors import Array
from coremill.media.audio import RATE
from coremill.pipelines.qwen3_asr.recipe import Qwen3AsrRecipe, TranscriptPrompt
from coremill.pipelines.qwen3_asr.run.encoding import with_audio_vectors
from coremill.pipelines.text.run.generation import TextStream
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.session import Session, StopReason, check_fit
from coremill.runtime.step import Tokens
from coremill.runtime.tokenizer import Tokenizer
from coremill.transcription.languages import Guess
from coremill.transcription.transcript import Segment, TranscribeOptions, compression_ratio, language_code

_STUCK_CHARACTER = re.compile(r"(.)\1{20,}", re.DOTALL)
_STUCK_PATTERN = re.compile(r"(.{1,20}?)\1{19,}", re.DOTALL)

_REPLY_TOKENS_PER_SECOND = 8  # the room that a segment leaves; brisk English takes about half
_HEADING_TOKENS = 4  # language, its name, the marker, and the end
_MOST_HEADING_TOKENS = 8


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


@dataclass(frozen=True)
class PieceReply:
    """What the model wrote for a piece, from the first of any tokens that it was given to start with."""

    tokens: list[int]
    ids: list[int]  # those without the end token
    logprobs: list[float]  # of those that it chose
    stop_reason: StopReason
    language: str | None
    text: str


class PieceDecoder:
    """Decodes pieces of one recording, with its options.

    Attributes:
        language: The name of the language that was asked for, or None.
        longest: The most samples that a piece may have.
    """

    def __init__(self, runner: Runner, options: TranscribeOptions) -> None:
        manifest = runner.manifest
        self.runner = runner
        self._recipe: Qwen3AsrRecipe = manifest.recipe
        self._options = options
        prompt, asked = self._recipe.prompt, options.language
        self.language = None if asked is None else prompt.languages[language_code(prompt.languages, asked)]
        self._end_ids = {*manifest.text.end_ids, *self._found(prompt.end_tokens)}
        fixed = sum(map(len, self._around(self.language))) + _HEADING_TOKENS
        per_second = self._recipe.vectors_of_samples(RATE) + _REPLY_TOKENS_PER_SECOND
        self.longest = RATE * min((manifest.context - fixed) // per_second, prompt.max_seconds)
        if self.longest < RATE:
            raise ContextFullError(
                f"The prompt and one second of audio need {fixed + per_second} tokens, but this bundle's context is "
                f"{manifest.context}. Shorten `context_text`, or convert again with a larger `context`."
            )

    def _found(self, tokens: Sequence[str]) -> set[int]:
        return {id for id in map(self.runner.tokenizer.find, tokens) if id is not None}

    def _around(self, language: str | None) -> tuple[list[int], list[int]]:
        context_text = self._options.context_text or ""
        return prompt_around(self._recipe.prompt, self.runner.tokenizer, context_text, language)

    def _ids(self, samples: Array, language: str | None) -> list[int]:
        before, after = self._around(language)
        return [*before, *[self._recipe.audio_id] * self._recipe.vectors_of_samples(len(samples)), *after]

    def prompt(self, samples: Array, language: str | None, opening: Sequence[int] = ()) -> Tokens:
        """Return the decoder's input, with the audio's embeddings in place. The reply starts with `opening`."""
        ids = self._ids(samples, language)
        context = self.runner.manifest.context
        check_fit(len(ids), context)
        tokens = with_audio_vectors(self.runner, Tokens.of(ids), samples)
        return Tokens.joined([tokens, Tokens.of(opening)]) if opening else tokens

    def reply(
        self,
        samples: Array,
        language: str | None,
        opening: Sequence[int] = (),
        most: int | None = None,
        stops: Collection[int] = (),
    ) -> PieceReply:
        """Decode a piece. `most` lowers the limit on its new tokens, and `stops` are further ids that end it."""
        runner, options = self.runner, self._options
        opening = opening[: max(0, runner.manifest.context - len(self._ids(samples, language)))]
        sampler = Sampler(runner.tokenizer.has_token, Sampling(options.temperature, seed=0))
        limit = most if stops else min(filter(None, [most, options.max_tokens]), default=None)
        prompt, ends = self.prompt(samples, language, opening), {*self._end_ids, *stops}
        new = TextStream(Session(runner), prompt, sampler, limit, ends, logprobs=0).result()
        tokens = [*opening, *new.tokens]
        ids = [id for id in tokens if id not in self._end_ids]
        named, text = read_reply(self._recipe.prompt, runner.tokenizer, ids)
        logprobs = [each.logprob for each in new.logprobs or ()]
        return PieceReply(tokens, ids, logprobs, new.stop_reason, language or named, text)

    def guess_language(self, samples: Array) -> Guess:
        """Return the language that the model names, with the probability of its doing so."""
        marker = self._found([self._recipe.prompt.marker])
        reply = self.reply(samples, None, (), _MOST_HEADING_TOKENS, marker)
        return Guess(reply.language, float(np.exp(sum(reply.logprobs))))

    def segment(self, reply: PieceReply, length: int) -> Segment:
        """Return a reply as a segment that runs over `length` samples from 0."""
        return Segment(
            0,
            length / RATE,
            reply.text,
            reply.language,
            reply.tokens,
            reply.stop_reason,
            temperature=self._options.temperature,
            mean_logprob=float(np.mean(reply.logprobs)),
            compression_ratio=compression_ratio(reply.text),
            no_speech_probability=float(
                not reply.text
            ),  # it has no token for that, and writes no text instead
        )
