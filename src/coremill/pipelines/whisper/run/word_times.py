"""Find word timestamps, by dynamic time warping over the alignment heads' attention."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from coremill.formats.manifest import Manifest, roles
from coremill.formats.manifest.recipes import ALIGNMENT
from coremill.formats.tensors import Array
from coremill.pipelines.whisper.recipe import WhisperRecipe
from coremill.runtime.runner import Runner
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from coremill.runtime.tokenizer import Tokenizer
from coremill.transcription.subtitles import UNSPACED
from coremill.transcription.transcript import Word

_TINY = 1e-30
_LONGEST_WORD = 1.4  # seconds


def alignment_keys(manifest: Manifest) -> list[str]:
    """Return the keys of the decoder's outputs that hold the alignment heads' attention."""
    results = (port.role.key for port in manifest.outputs("decode") if isinstance(port.role, roles.Result))
    return [key for key in results if key.startswith(ALIGNMENT)]


def likeness(weights: Array, median_width: int) -> Array:
    """Standardise, median-filter and average attention weights, from [heads, tokens, vectors] to [tokens, vectors]."""
    shares = weights / np.maximum(weights.sum(2, keepdims=True), _TINY)
    standard = (shares - shares.mean(1, keepdims=True)) / np.maximum(shares.std(1, keepdims=True), _TINY)
    half = median_width // 2
    if standard.shape[2] > half:
        padded = np.pad(standard, ((0, 0), (0, 0), (half, half)), "reflect")
        standard = np.stack(
            [np.sort(sliding_window_view(head, 2 * half + 1, 1))[..., half] for head in padded]
        )
    return np.asarray(standard.mean(0))


def warp(costs: Array) -> Array:
    """Run dynamic time warping, and return the first column of each row on the cheapest path.

    The path runs from corner to corner, by steps right, down or both.
    """
    rows, columns = costs.shape
    places, entries, is_diagonal = np.arange(columns), [], []
    above = np.full(columns + 1, np.inf)  # shifted by one, so that it starts outside the matrix
    above[0] = 0
    for row in costs.astype(np.float64):
        totals = np.cumsum(row)
        entering = np.minimum(above[:-1], above[1:]) - (totals - row)
        best = np.minimum.accumulate(entering)
        entries.append(np.maximum.accumulate(np.where(entering == best, places, 0)))
        is_diagonal.append(above[:-1] < above[1:])
        above = np.append(np.inf, totals + best)
    starts, column = np.empty(rows, np.int64), columns - 1
    for index in reversed(range(rows)):
        starts[index] = column = entries[index][column]
        column -= is_diagonal[index][column]
    return starts


def _characters(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """Yield each run of tokens that spells whole characters: its text, its start and its stop."""
    first = 0
    for stop in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[first:stop])
        if not text.endswith("\ufffd") or stop == len(ids) or stop - first > 3:
            yield text, first, stop
            first = stop


@dataclass(frozen=True)
class WordIds:
    """A word with its punctuation, and the indices of its tokens. Those in `spoken` are not punctuation."""

    text: str
    stop: int
    spoken: range


def split_words(tokenizer: Tokenizer, ids: Sequence[int]) -> list[WordIds]:
    """Group tokens into words. In Chinese and Japanese, a word is a token's characters."""
    words: list[WordIds] = []
    for text, first, stop in _characters(tokenizer, ids):
        is_spoken, before = bool(re.search(r"\w", text)), words[-1].text if words else ""
        is_opened = not re.search(r"\w", before)  # as by a quotation mark
        is_apart = is_spoken and not is_opened and bool(UNSPACED.match(text) or UNSPACED.match(before[-1]))
        if not words or text[:1].isspace() or is_apart:
            words.append(WordIds(text, stop, range(first, stop)))
        elif is_spoken:
            words[-1] = WordIds(
                before + text, stop, range(first if is_opened else words[-1].spoken.start, stop)
            )
        else:
            words[-1] = WordIds(before + text, stop, words[-1].spoken)
    return [replace(word, text=word.text.strip()) for word in words if word.text.strip()]


def _words(tokenizer: Tokenizer, ids: Sequence[int], times: Sequence[float]) -> list[Word]:
    """Return the timed words. Punctuation adds no time to its word, as the next pause falls on it."""
    return [Word(times[w.spoken.start], times[w.spoken.stop], w.text) for w in split_words(tokenizer, ids)]


def _without_pauses(words: list[Word], earliest: float) -> tuple[Word, ...]:
    """Trim the pause that warping, which leaves no gaps, puts in the first word of a segment or a sentence."""
    trimmed = []
    for before, word in zip([None, *words], words, strict=False):
        start = word.start
        if before is None and earliest < word.end:
            start = max(start, earliest)
        if before is None or not before.text[-1].isalnum():
            start = max(start, word.end - _LONGEST_WORD)
        trimmed.append(Word(round(start, 3), round(word.end, 3), word.text))
    return tuple(trimmed)


def time_words(
    runner: Runner,
    recipe: WhisperRecipe,
    opening: Tokens,
    segments: Sequence[tuple[float, list[int]]],
    seconds: float,
) -> list[tuple[Word, ...]]:
    """Return the timed words of each segment, which is given as its start and its text's token ids.

    `opening` is a prompt without timestamps, and `seconds` is the length of the window's sound.
    """
    spoken = [id for _, ids in segments for id in ids]
    whole = [*opening.ids.tolist(), *spoken, recipe.tokens.end][: runner.manifest.context]
    tokens = replace(Tokens.of(whole), given=opening.given)
    found = Session(runner).results(tokens, alignment_keys(runner.manifest))
    vectors = max(1, round(seconds / recipe.vector_seconds))
    weights = np.concatenate(found)[:, :, :vectors].astype(np.float32)
    # A row attends to the token that follows it.
    rows = likeness(weights, recipe.median_vectors)[len(opening) - 1 :][: len(spoken) + 1]
    times = (warp(-rows) * recipe.vector_seconds).tolist()
    times += [seconds] * (len(spoken) + 1 - len(times))  # for tokens that the context had no room for
    firsts = accumulate((len(ids) for _, ids in segments), initial=0)
    return [
        _without_pauses(_words(runner.tokenizer, ids, times[first:]), start)
        for (start, ids), first in zip(segments, firsts, strict=False)
    ]
