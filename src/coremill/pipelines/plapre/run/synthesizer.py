"""Generate the codec indices for a text, one utterance at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from coremill.errors import ContextFullError, CoremillError, warn
from coremill.formats.manifest.recipes import filled
from coremill.formats.tensors import Array
from coremill.pipelines.plapre.recipe import SpeechPrompt
from coremill.pipelines.plapre.run.text import utterances
from coremill.pipelines.plapre.run.voices import with_speaker
from coremill.pipelines.text.run.generation import TextStream
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler
from coremill.runtime.session import Session, StopReason
from coremill.runtime.step import Tokens
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils import progress

Decode = Callable[[Sequence[int], Array], Array]  # from indices and a voice to samples


@dataclass(frozen=True)
class Utterance:
    """One sentence of speech.

    Attributes:
        text: The text as the model read it, with numbers spelled out.
        codes: The codec's indices.
        tokens: All the token ids that the model wrote.
        stop_reason: "eos", unless it was cut short.
        audio: Float32 samples that start with the pause after the sentence before, or None with no codec.
        prompt_tokens: The length of its prompt.
    """

    text: str
    codes: list[int]
    tokens: list[int]
    stop_reason: StopReason
    audio: Array | None = field(default=None, compare=False)
    prompt_tokens: int = 0


@dataclass(frozen=True)
class Speech:
    """A spoken text.

    Attributes:
        codes: The codec's indices, 25 for a second.
        stop_reason: That of the first utterance that was cut short, or else "eos".
        engine: The name of the engine that ran the model.
        utterances: Each sentence's own result.
        audio: Float32 samples, or None if no sound was made.
        sample_rate: In hertz.
    """

    codes: list[int]
    stop_reason: StopReason
    engine: str
    utterances: tuple[Utterance, ...]
    audio: Array | None = field(compare=False)
    sample_rate: int

    @property
    def tokens(self) -> list[int]:
        """The token ids of all utterances."""
        return [id for utterance in self.utterances for id in utterance.tokens]


def prompt_ids(prompt: SpeechPrompt, tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the prompt's token ids for a text. The first is a placeholder for the speaker."""
    return [0, *tokenizer.encode_template(prompt.template, text=text)]


def codes_by_id(prompt: SpeechPrompt, tokenizer: Tokenizer) -> dict[int, int]:
    """Return the codec's index for the id of each audio token."""
    codes = {tokenizer.id_of(filled(prompt.code_token, code=0)): 0}
    for code in count(1):
        if (id := tokenizer.find(filled(prompt.code_token, code=code))) is None:
            break
        codes[id] = code
    return codes


class UtteranceMaker:
    """Says texts in one voice, with one sampler."""

    def __init__(self, runner: Runner, voice: Array, sampler: Sampler, max_tokens: int) -> None:
        self._runner = runner
        self._voice = voice
        self._sampler = sampler
        self._max_tokens = max_tokens
        self._recipe = runner.manifest.recipe.prompt
        self._codes = codes_by_id(self._recipe, runner.tokenizer)
        ends = [runner.tokenizer.find(token) for token in self._recipe.end_tokens]
        self._end_ids = {id for id in ends if id is not None}
        if not ends or ends[0] is None:  # the usual one goes by another name
            self._end_ids |= set(runner.manifest.text.end_ids)

    def _prompt(self, text: str) -> Tokens:
        ids = prompt_ids(self._recipe, self._runner.tokenizer, text)
        context = self._runner.manifest.context
        if len(ids) >= context:
            raise ContextFullError(
                f'"{text[:40]}..." makes a prompt of {len(ids)} tokens, which fills this bundle\'s context of '
                f"{context}. Use shorter sentences, or convert again with a larger `context`."
            )
        return with_speaker(self._runner, Tokens.of(ids), self._voice)

    def _say(self, text: str, prompt: Tokens) -> Utterance:
        session = Session(self._runner)
        reply = TextStream(session, prompt, self._sampler, self._max_tokens, self._end_ids).result()
        codes = [self._codes[id] for id in reply.tokens if id in self._codes]
        if not codes:
            warn(f'The model made no sound for "{text[:40]}".')
        elif reply.stop_reason != "eos":
            is_limited = reply.stop_reason == "max_tokens"
            cure = "raise `max_tokens`" if is_limited else "convert with a larger `context`"
            warn(f'"{text[:40]}" was cut short after {len(codes)} codes. Use shorter sentences, or {cure}.')
        return Utterance(text, codes, reply.tokens, reply.stop_reason, prompt_tokens=len(prompt))

    def stream(self, text: str, split_sentences: bool, decode: Decode | None) -> Iterator[Utterance]:
        """Check a text now, and return an iterator that generates each utterance when it is asked for."""
        prompts = [(each, self._prompt(each)) for each in utterances(self._recipe, text, split_sentences)]

        def said() -> Iterator[Utterance]:
            has_begun = False
            for prompt in progress.track("Speaking", prompts):
                utterance = self._say(*prompt)
                if decode:
                    audio = np.empty(0, np.float32)
                    if utterance.codes:
                        pause = self._recipe.sample_rate // 10 * has_begun  # between sentences
                        audio = np.pad(decode(utterance.codes, self._voice), (pause, 0))
                    utterance = replace(utterance, audio=audio)
                has_begun |= bool(utterance.codes)
                yield utterance
            if not has_begun:
                raise CoremillError("The model wrote no audio tokens. Try another `seed`, voice or text.")

        return said()

    def speak(self, text: str, split_sentences: bool, decode: Decode | None) -> Speech:
        """Say a whole text, and join its utterances."""
        said = tuple(self.stream(text, split_sentences, decode))
        codes = [code for utterance in said for code in utterance.codes]
        clips = [utterance.audio for utterance in said if utterance.audio is not None]
        cut_short = next((utterance for utterance in said if utterance.stop_reason != "eos"), said[0])
        audio, rate = np.concatenate(clips) if clips else None, self._recipe.sample_rate
        return Speech(codes, cut_short.stop_reason, self._runner.engine.name, said, audio, rate)
