"""Time the words of a given text, with Qwen3's forced aligner."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from coremill.bundle import Bundle
from coremill.errors import ContextFullError, CoremillError
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, AudioSource, read_samples
from coremill.pipelines.qwen3_asr.recipe import TIME_CLASSES, AlignerRecipe
from coremill.pipelines.qwen3_asr.run.encoding import with_audio_vectors
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens
from coremill.transcription.transcript import Word
from coremill.utils.keywords import option_error

_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_TEXT_TOKENS_PER_SECOND = 20  # each word takes two more than its own
_MOST_SNAPPED = 2  # times in a row


def _is_spoken(character: str) -> bool:
    return character == "'" or unicodedata.category(character)[0] in "LN"


def spoken_words(text: str) -> list[tuple[str, str]]:
    """Split a text at spaces and around ideographs. Returns each word as it is written, and as the model takes it."""
    words: list[tuple[str, str]] = []
    waiting, is_open = "", False  # punctuation before a word, and whether the last word may go on
    for character in text:
        is_alone = bool(_IDEOGRAPH.match(character))
        if character.isspace():
            waiting, is_open = waiting + character, False
        elif is_open and not is_alone and _is_spoken(character):
            words[-1] = words[-1][0] + character, words[-1][1] + character
        elif is_alone or _is_spoken(character):
            words.append(((waiting + character).lstrip(), character))
            waiting, is_open = "", not is_alone
        elif words and not waiting:
            words[-1] = words[-1][0] + character, words[-1][1]
        else:
            waiting += character
    if words:
        words[-1] = (words[-1][0] + waiting).rstrip(), words[-1][1]
    return words


def in_order(times: Sequence[float]) -> list[int]:
    """Keep the longest run of times that never goes back, and put the others between their neighbours in it."""
    chains: list[tuple[int, ...]] = []  # the longest that ends at each time
    for index, time in enumerate(times):
        longer = [(*chain, index) for chain in chains if times[chain[-1]] <= time]
        chains.append(max(longer or [(index,)], key=len))
    kept, ordered = max(chains or [()], key=len), list(times)
    for is_kept, group in groupby(range(len(times)), kept.__contains__):
        run = list(group)
        if is_kept:
            continue
        neighbours = [times[at] for at in (run[0] - 1, run[-1] + 1) if at in kept]
        left, right = neighbours[0], neighbours[-1]
        for step, at in enumerate(run, 1):
            nearer = left if 2 * step <= len(run) + 1 else right
            ordered[at] = (
                left + (right - left) / (len(run) + 1) * step if len(run) > _MOST_SNAPPED else nearer
            )
    return list(map(int, ordered))


def aligner_ids(runner: Runner, samples: Array, text: str) -> list[int]:
    """Return the prompt, with a placeholder for each of the sound's vectors."""
    recipe: AlignerRecipe = runner.manifest.recipe
    sound = [recipe.audio_id] * recipe.vectors_of_samples(len(samples))
    words = (
        [*runner.tokenizer.encode_as_text(word), *[recipe.time_id] * 2] for _, word in spoken_words(text)
    )
    return [recipe.audio_start_id, *sound, recipe.audio_end_id, *(id for word in words for id in word)]


def time_scores(runner: Runner, tokens: Tokens) -> Array:
    """Return the score of each time class at each of a prompt's markers, as float32 [markers, classes]."""
    manifest, recipe = runner.manifest, runner.manifest.recipe
    widths = {name: manifest.plan(name).tokens for name in recipe.plans}
    plan = min((name for name in widths if widths[name] >= len(tokens)), key=widths.__getitem__, default=None)
    if plan is None:
        raise ContextFullError(
            f"The sound and its words need {len(tokens)} tokens, but the aligner's context is {manifest.context}. "
            "Give a shorter clip, or convert it again with a larger `context`."
        )
    scores = runner.run(plan, Step.padded(tokens, widths[plan])).result(TIME_CLASSES)[0]
    return np.asarray(scores[np.flatnonzero(tokens.ids == recipe.time_id)], np.float32)


class Aligner(Bundle):
    """A bundle of Qwen3's forced aligner. Give it to `transcribe` as `aligner`, or call `align`."""

    @property
    def longest(self) -> int:
        """The most samples that leave room for the words of brisk speech."""
        per_second = self._runner.manifest.recipe.vectors_of_samples(RATE) + _TEXT_TOKENS_PER_SECOND
        return int(RATE * max(1, self.context // per_second))

    def holds(self, samples: Array, text: str) -> bool:
        """Return whether 16 kHz samples and their text fit the context."""
        return len(aligner_ids(self._runner, samples, text)) <= self.context

    def align(self, audio: AudioSource, text: str) -> tuple[Word, ...]:
        """Return the words of `text`, with the times at which they are said in a clip.

        Raises:
            ContextFullError: The clip and the text are too long. The default context holds about 30 s.
        """
        if not isinstance(text, str):
            raise option_error("text", "text", text)
        self._runner.tokenizer.refuse_huge(text)
        return self.time_words(read_samples(audio), text)

    def time_words(self, samples: Array, text: str) -> tuple[Word, ...]:
        """Do what `align` does, for samples at 16 kHz."""
        runner, words = self._runner, spoken_words(text)
        if not words:
            return ()
        tokens = Tokens.of(aligner_ids(runner, samples, text))
        if len(tokens) <= self.context:  # or else it is refused, before the encoder runs
            tokens = with_audio_vectors(runner, tokens, samples)
        scores = time_scores(runner, tokens)
        if not np.isfinite(scores).all():
            raise CoremillError('The aligner\'s result is not finite. Convert it with `precision="fp32"`.')
        times = in_order((scores.argmax(1) * runner.manifest.recipe.class_milliseconds).tolist())
        seconds = [min(time / 1000, len(samples) / RATE) for time in times]
        return tuple(map(Word, seconds[::2], seconds[1::2], (written for written, _ in words)))
