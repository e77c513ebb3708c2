"""Prompt lookup: propose that a reply goes on as an earlier part of the text did.

Swift has the same rule, and both are tested against `tests/vectors/lookup.json`.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

_MOST_SCORE = 4  # so that an old alignment soon gives way to a better one
_MOST_SKIPPED = 3  # tokens of the source that one edit leaves out
_SWAP_SCORE = 2  # from here on, a token that stands in another's place is remembered
# How often a guess is right: after a token that did not match, and after one that did, by the alignment's score.
_FIRST_ODDS = (0.25, 0.2, 0.4, 0.6, 0.9)
_FIRST_ODDS_WEIGHT = 4  # as so many guesses, against those of this reply
# What proposals cost on the interpreter, in steps, by their most: it runs 2, 4, 8 or all rows.
_PRICES = ((1, 0.05), (3, 0.15), (7, 0.5), (1 << 18, 1.0))


class Lookup:
    """Aligns the end of a sequence with each earlier place, as Smith-Waterman does, so it follows a text through edits.

    A match adds 1 to a place's score, and an insertion, deletion or substitution takes 1 away.
    """

    def __init__(self) -> None:
        self._ids = np.zeros(0, np.int64)
        self._scores = np.zeros(1, np.int8)  # of the alignment that would go on with each token
        self._source = 0  # the best place, if its score is above 0
        self._kind = 0  # of the next guess, as an index of `_FIRST_ODDS`
        self._hits = Counter[int]()
        self._guesses = Counter[int]()
        self._swaps: dict[int, int] = {}
        self._missed: int | None = None  # the place of a sure guess that was wrong, one token ago

    def follow(self, ids: Sequence[int]) -> None:
        """Take the tokens that `ids` has after those of the last call. At first only its last few are aligned."""
        known = len(self._ids) or max(0, len(ids) - _MOST_SCORE)
        self._ids = np.append(self._ids, np.array(ids[len(self._ids) :], np.int64))
        self._scores = np.append(self._scores, np.zeros(len(ids) + 1 - len(self._scores), np.int8))
        for index in range(known, len(ids)):
            self._judge(index)
            self._align(index)

    def _guess(self, id: int) -> int:
        return self._swaps.get(id, id)

    def _judge(self, index: int) -> None:
        """Count whether the guess at the token `index` was right, and learn a swap such as a renamed variable."""
        missed, self._missed = self._missed, None
        if not (score := self._scores[self._source]):
            return
        token, source = int(self._ids[index]), int(self._ids[self._source])
        self._guesses[self._kind] += 1
        self._hits[self._kind] += self._guess(source) == token
        if source == token and missed == self._source - 1:
            self._swaps[int(self._ids[missed])] = int(self._ids[index - 1])
        elif source != token and score >= _SWAP_SCORE:
            self._missed = self._source

    def _align(self, index: int) -> None:
        token, earlier, before = self._ids[index], self._ids[:index], self._scores[:index]
        matches = earlier == token
        for source in (source for source, swapped in self._swaps.items() if swapped == token):
            matches |= earlier == source
        reached = before.copy()
        for skipped in range(1, _MOST_SKIPPED + 1):
            np.maximum(reached[skipped:], before[:-skipped] - 1, out=reached[skipped:])
        edited = np.maximum(before, self._scores[1 : index + 1]) - 1
        self._scores[1 : index + 1] = np.where(matches, reached + 1, edited).clip(0, _MOST_SCORE)
        self._source = index - int(self._scores[index::-1].argmax())  # the latest of the best
        score = int(self._scores[self._source])
        self._kind = score if score and matches[self._source - 1] else 0

    def odds(self, ahead: int = 0) -> float:
        """Return the chance that a guess is right, once the `ahead` guesses before it were."""
        if not (score := int(self._scores[self._source])):
            return 0
        kind = min(score + ahead, _MOST_SCORE) if ahead else self._kind
        hits = self._hits[kind] + _FIRST_ODDS[kind] * _FIRST_ODDS_WEIGHT
        return hits / (self._guesses[kind] + _FIRST_ODDS_WEIGHT)

    def propose(self, most: int) -> list[int]:
        """Return as many of the next tokens as are worth their rows, by the counts so far."""
        guesses, saved, chance = self._ids[self._source : self._source + most].tolist(), [0.0], 1.0
        guesses = list(map(self._guess, guesses))
        period = len(self._ids) - self._source
        while len(guesses) < most:  # the text repeats itself
            guesses.append(guesses[-period])
        for ahead in range(most):
            chance *= self.odds(ahead)
            saved.append(saved[-1] + chance)
        choices = [(0, 0.0), *((min(count, most), price) for count, price in _PRICES)]
        count, _ = max(choices, key=lambda choice: saved[choice[0]] - choice[1])
        return guesses[:count]
