"""Choose each stretch's language from a model's guesses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from coremill.transcription.stretches import Stretch

_SHORTEST_GUESSED = 1  # seconds of speech
_TRUSTED = ((_SHORTEST_GUESSED, 0.95), (2, 0.8))  # the probability that a guess needs, from each length up


@dataclass(frozen=True)
class Guess:
    """The likeliest language of some speech. It is None if the model named none."""

    language: str | None
    probability: float

    def trusted(self, seconds: float) -> str | None:
        """Return the language, unless the speech was too short or the model too doubtful."""
        is_sure = any(seconds >= length and self.probability >= least for length, least in _TRUSTED)
        return self.language if is_sure else None


class LanguageTracker:
    """Follows the language through a recording. A short or doubtful stretch gets its neighbour's."""

    def __init__(self) -> None:
        self._language: str | None = None  # the last that was trusted
        self._offset = 0  # where the last stretch's speech ended

    def choose(self, guess: Guess, seconds: float) -> str | None:
        """Return the language of speech that has no neighbour after it, or None if the model named none."""
        return guess.language and (guess.trusted(seconds) or self._language or guess.language)

    def note(self, stretch: Stretch, language: str | None) -> None:
        """Record that the next stretch was transcribed in `language`."""
        self._language = language if stretch.seconds >= _SHORTEST_GUESSED else self._language
        self._offset = stretch.offset

    def runs(
        self, stretches: Sequence[Stretch], guess_one: Callable[[int], Guess], guess_all: Callable[[], Guess]
    ) -> Iterator[tuple[str | None, Sequence[Stretch]]]:
        """Divide the next stretches into runs of one language each.

        `guess_one` takes an index. `guess_all` is asked if no stretch is trusted alone.
        """
        pauses = [stretches[0].onset - self._offset, *(b.onset - a.offset for a, b in pairwise(stretches))]
        self._offset = stretches[-1].offset
        long = [at for at, each in enumerate(stretches) if each.seconds >= _SHORTEST_GUESSED]
        guessed = ((at, guess_one(at).trusted(stretches[at].seconds)) for at in long if len(stretches) > 1)
        trusted = [(at, language) for at, language in guessed if language]
        if not trusted:
            guess, seconds = guess_all(), sum(each.seconds for each in stretches)
            self._language = guess.trusted(seconds) or self._language
            yield self.choose(guess, seconds), stretches
            return
        first = 0
        for (before, language), (after, following) in pairwise([(-1, self._language), *trusted]):
            if language and language != following:  # it changes at the longest pause between the two
                change = max(range(before + 1, after + 1), key=pauses.__getitem__)
                if change > first:
                    yield language, stretches[first:change]
                first = change
        self._language = trusted[-1][1]
        yield self._language, stretches[first:]
