"""Have a model say a text."""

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
    text: str  # as it was prepared
    codes: list[int]
    tokens: list[int]  # all that the model wrote
    stop_reason: StopReason
    audio: Array | None = field(default=None, compare=False)  # it starts with the pause after the one before
    prompt_tokens: int = 0


@dataclass(frozen=True)
class Speech:
    """`codes` are the codec's indices, 25 for a second. `audio` is there when there is a codec."""

    codes: list[int]
    stop_reason: StopReason
    engine: str
    utterances: tuple[Utterance, ...]
    audio: Array | None = field(compare=False)
    sample_rate: int

    @property
    def tokens(self) -> list[int]:
        return [id for utterance in self.utterances for id in utterance.tokens]


def prompt_ids(prompt: SpeechPrompt, tokenizer: Tokenizer, text: str) -> list[int]:
    """The first id only holds the speaker's place."""
    return [0, *tokenizer.encode_template(prompt.template, text=text)]


def _codes_by_id(prompt: SpeechPrompt, tokenizer: Tokenizer) -> dict[int, int]:
    codes = {tokenizer.id_of(filled(prompt.code_token, code=0)): 0}
    for code in count(1):
        if (id := tokenizer.find(filled(prompt.code_token, code=code))) is None:
            break
        codes[id] = code
    return codes


class UtteranceMaker:
    def __init__(self, runner: Runner, voice: Array, sampler: Sampler, max_tokens: int) -> None:
        self._runner, self._voice, self._sampler, self._max_tokens = runner, voice, sampler, max_tokens
        self._recipe = runner.manifest.recipe.prompt
        self._codes = _codes_by_id(self._recipe, runner.tokenizer)
        ends = [runner.tokenizer.find(token) for token in self._recipe.end_tokens]
        self._end_ids = {id for id in ends if id is not None}
        if not ends or ends[0] is None:  # the usual one goes by another name
            self._end_ids |= set(runner.manifest.text.end_ids)

    def _prompt(self, text: str) -> Tokens:
        ids, context = prompt_ids(self._recipe, self._runner.tokenizer, text), self._runner.manifest.context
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
            cure = (
                "raise `max_tokens`"
                if reply.stop_reason == "max_tokens"
                else "convert with a larger `context`"
            )
            warn(f'"{text[:40]}" was cut short after {len(codes)} codes. Use shorter sentences, or {cure}.')
        return Utterance(text, codes, reply.tokens, reply.stop_reason, prompt_tokens=len(prompt))

    def stream(self, text: str, split_sentences: bool, decode: Decode | None) -> Iterator[Utterance]:
        """Bad text is refused now. Each utterance is made when it is asked for."""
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
        said = tuple(self.stream(text, split_sentences, decode))
        codes = [code for utterance in said for code in utterance.codes]
        clips = [utterance.audio for utterance in said if utterance.audio is not None]
        cut_short = next((utterance for utterance in said if utterance.stop_reason != "eos"), said[0])
        audio, rate = np.concatenate(clips) if clips else None, self._recipe.sample_rate
        return Speech(codes, cut_short.stop_reason, self._runner.engine.name, said, audio, rate)
