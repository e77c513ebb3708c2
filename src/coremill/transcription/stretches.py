"""Cut a recording into stretches of speech, as its samples arrive."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from coremill.formats.manifest.recipes import SpeechRules
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, cut_at_pause
from coremill.transcription.detector import BLOCK, FRAME

_DIP = 3 * FRAME  # the pause that ends a stretch which is getting too long
CUT_WITHIN = 2 * RATE  # speech with no pause at all is cut this near to its limit


@dataclass(frozen=True)
class Stretch:
    """Speech from `onset` to `offset`, inside the samples from `start` on. Places count the recording's samples."""

    start: int
    samples: Array
    onset: int
    offset: int

    @property
    def end(self) -> int:
        """The place after its last sample."""
        return self.start + len(self.samples)

    @property
    def seconds(self) -> float:
        """How long the speech lasts."""
        return (self.offset - self.onset) / RATE

    def cut(self, place: int) -> tuple["Stretch", "Stretch"]:
        """Return the parts before and after a place."""
        before, after = np.split(self.samples, [place - self.start])
        return (
            Stretch(self.start, before, min(self.onset, place), min(self.offset, place)),
            Stretch(place, after, max(self.onset, place), max(self.offset, place)),
        )

    def halves(self) -> tuple["Stretch", "Stretch"]:
        """Cut it in two, at a quiet point near the middle."""
        return self.cut(self.start + len(cut_at_pause(self.samples, len(self.samples) * 2 // 3)[0]))


class StretchFinder:
    """Finds stretches of at most `longest` samples. How the sound is divided into pieces changes nothing.

    `detect` takes a block, and returns the probability of speech in each of its frames.

    Attributes:
        position: How many samples have been read.
    """

    def __init__(
        self, detect: Callable[[Array], Array], rules: SpeechRules, pause: int, longest: int
    ) -> None:
        self._detect = detect
        self._rules = rules
        self._pause = pause
        self._longest = longest
        self._unread = np.empty(0, np.float32)
        self._kept = np.empty(0, np.float32)  # what has been read, from `_start` on
        self._start = 0
        self._onset: int | None = None
        self._quiet: int | None = None  # where the present pause began
        self._was_cut = False  # whether the open stretch goes on from one that was too long
        self.position = 0

    def add(self, samples: Array) -> None:
        """Add samples, for `read` to go through."""
        self._unread = np.concatenate([self._unread, samples]) if len(self._unread) else samples

    def read(self, is_last: bool = False) -> Iterator[list[Stretch]]:
        """Yield, for each whole block that waits, the stretches that ended in it. `is_last` ends the recording."""
        while len(self._unread) >= (1 if is_last else BLOCK):
            block = self._unread[:BLOCK]
            probabilities = self._detect(np.pad(block, (0, BLOCK - len(block))))
            self._kept, self._unread = np.concatenate([self._kept, block]), self._unread[BLOCK:]
            sizes = (min(FRAME, len(block) - first) for first in range(0, len(block), FRAME))
            yield list(filter(None, map(self._step, probabilities.tolist(), sizes)))
        if is_last and (last := self.unfinished):
            yield list(filter(None, [self._close(min(last.end, last.offset + self._rules.trail))]))

    def stretches(self, blocks: Iterable[Array], reached: Callable[[int], None]) -> Iterator[Stretch]:
        """Yield the stretches of a whole recording. `reached` is told how many samples have been read."""
        for block in blocks:
            self.add(block)
            for ended in self.read():
                reached(self.position)
                yield from ended
        yield from chain.from_iterable(self.read(is_last=True))

    @property
    def unfinished(self) -> Stretch | None:
        """The stretch that has not ended yet, as far as it has been read. None until it is long enough to count."""
        offset = self.position if self._quiet is None else self._quiet
        if self._onset is None or offset - self._onset < max(1, 0 if self._was_cut else self._rules.shortest):
            return None
        return Stretch(self._start, self._kept[: self.position - self._start], self._onset, offset)

    def _drop_before(self, place: int) -> None:
        if place > self._start:
            self._kept, self._start = self._kept[place - self._start :], place

    def _drop_silence(self) -> None:
        most = self._longest // 4
        if self.position > min(self._rules.opening, most):
            self._drop_before(self.position - min(self._rules.lead, most))

    def _step(self, probability: float, size: int) -> Stretch | None:
        """Take the next frame, and return the stretch that it ends, if any."""
        rules, first = self._rules, self.position
        self.position += size
        if probability >= rules.onset:
            self._onset = first if self._onset is None else self._onset
            self._quiet = None
        elif self._onset is None:
            self._drop_silence()
        elif probability < rules.offset and self._quiet is None:
            self._quiet = first
        length = self.position - self._start
        if self._quiet is not None:
            paused = self.position - self._quiet
            needed = self._pause if 3 * length < 2 * self._longest else _DIP
            if paused >= needed and probability < rules.offset:
                return self._close(self._quiet + min(rules.trail, paused * 2 // 3))
        return self._cut() if length + FRAME > self._longest else None

    def _close(self, end: int) -> Stretch | None:
        whole = self.unfinished
        self._onset = self._quiet = None
        self._was_cut = False
        if not whole:  # a blip, which may still lead into speech
            self._drop_silence()
            return None
        self._drop_before(end)
        return whole.cut(end)[0]

    def _cut(self) -> Stretch | None:
        if not (whole := self.unfinished):
            return self._close(self.position)
        searched = whole.samples[-2 * CUT_WITHIN :]  # the cut falls in its second half
        first, rest = whole.cut(whole.end - len(cut_at_pause(searched, len(searched))[1]))
        self._onset = rest.onset
        self._quiet = None if self._quiet is None else rest.offset
        self._was_cut = True
        self._drop_before(rest.start)
        return first
