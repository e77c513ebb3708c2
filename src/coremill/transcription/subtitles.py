"""SRT and WebVTT, in cues of up to two lines."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from coremill.utils.keywords import option_error

if TYPE_CHECKING:
    from coremill.transcription.transcript import Segment


_COLUMNS = 42  # of a line. A Chinese or Japanese character takes two
_SHORTEST, _LONGEST = 1000, 7000  # milliseconds
_PAUSES = dict.fromkeys(".?!。？！", 0.3) | dict.fromkeys(
    ",;:、，；：", 0.2
)  # what each is worth against balance
UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # Chinese and Japanese


@dataclass(frozen=True)
class _Cue:
    start: int  # milliseconds
    end: int
    lines: list[str]


def _width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


class _Breaker:
    """Breaks one segment's text. Places are indices of its characters."""

    def __init__(self, segment: Segment) -> None:
        self._text = text = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", segment.text).split())
        self._columns = list(accumulate(map(_width, text), initial=0))
        anchors, place = [], 0
        for word in segment.words or ():
            if (found := text.find(word.text, place)) >= 0:
                anchors += [(found, word.start), (place := found + len(word.text), word.end)]
        self._places, self._times = np.array(anchors or [(0, segment.start), (len(text), segment.end)]).T

    def _time(self, place: int) -> int:
        return round(1000 * float(np.interp(place, self._places, self._times)))

    def _end(self, stop: int) -> int:
        return stop - (self._text[stop - 1] == " ")

    def _span(self, start: int, stop: int) -> int:
        return self._columns[self._end(stop)] - self._columns[start]

    def _breaks(self, start: int, stop: int) -> list[int]:
        """Between words. Only what would not fit a line is broken elsewhere, and never before a mark."""
        text, inner = self._text, range(start + 1, self._end(stop))
        between = [
            at for at in inner if text[at - 1] == " " or (UNSPACED.match(text[at]) and text[at].isalnum())
        ]
        runs = (run for run in pairwise([start, *between, stop]) if self._span(*run) > _COLUMNS)
        inside = [at for first, last in runs for at in range(first + 1, self._end(last))]
        return between + [at for at in inside if unicodedata.category(text[at])[0] != "M"]

    def _best(self, breaks: Sequence[int], start: int, stop: int) -> int:
        def cost(at: int) -> float:
            imbalance = abs(self._span(start, at) / max(1, self._span(start, stop)) - 0.5)
            return imbalance - _PAUSES.get(self._text[self._end(at) - 1], 0)

        return min(breaks, key=cost)

    def cues(self, start: int = 0, stop: int | None = None) -> Iterator[_Cue]:
        if (stop := len(self._text) if stop is None else stop) == start:
            return
        breaks, first, last = self._breaks(start, stop), self._time(start), self._time(self._end(stop))
        fitting = [at for at in breaks if max(self._span(start, at), self._span(at, stop)) <= _COLUMNS]
        is_one_line = self._span(start, stop) <= _COLUMNS
        if breaks and (last - first > _LONGEST or not (is_one_line or fitting)):
            yield from self.cues(start, middle := self._best(breaks, start, stop))
            yield from self.cues(middle, stop)
            return
        cuts = (
            [start, stop] if is_one_line or not fitting else [start, self._best(fitting, start, stop), stop]
        )
        yield _Cue(first, min(last, first + _LONGEST), [self._text[a:b].strip() for a, b in pairwise(cuts)])


def _cues(segments: Sequence[Segment]) -> Iterator[_Cue]:
    """In order, with no overlap. A brief one stays longer where there is room."""
    cues, reached = [cue for segment in segments for cue in _Breaker(segment).cues()], 0
    for cue, following in zip(cues, [*cues[1:], None], strict=False):
        start = max(cue.start, reached)
        wanted = max(cue.end, start + _SHORTEST)
        reached = max(start + 1, min(wanted, following.start) if following else cue.end)
        yield _Cue(start, reached, cue.lines)


def _clock(milliseconds: int, mark: str) -> str:
    seconds, rest = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{rest:03}"


def _as_srt_text(line: str) -> str:
    """SRT has no escapes. An invisible word joiner breaks up what players would take for a tag or an arrow."""
    return re.sub(r"<(?=\s*[/\w])|\{|\\|--(?=>)", "\\g<0>\u2060", line)


_FORMATS: dict[str, tuple[str, str, Callable[[str], str]]] = {
    "srt": ("", ",", _as_srt_text),
    "vtt": ("WEBVTT\n\n", ".", lambda line: html.escape(line, quote=False)),
}


def write_subtitles(segments: Sequence[Segment], format: str) -> str:
    if format not in tuple(_FORMATS):
        raise option_error("format", '"srt" or "vtt"', format)
    heading, mark, as_text = _FORMATS[format]
    return heading + "".join(
        "\n".join(
            [
                str(number),
                f"{_clock(cue.start, mark)} --> {_clock(cue.end, mark)}",
                *map(as_text, cue.lines),
                "\n",
            ]
        )
        for number, cue in enumerate(_cues(segments), 1)
    )
