"""Write SRT and WebVTT subtitles, in cues of up to two lines."""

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
# The bonus for breaking a line after each punctuation mark, weighed against the lines' imbalance.
_PAUSES = dict.fromkeys(".?!。？！", 0.3) | dict.fromkeys(",;:、，；：", 0.2)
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
    """Breaks one segment's text into cues and lines. A place is the index of a character."""

    def __init__(self, segment: Segment) -> None:
        self._text = text = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", segment.text).split())
        self._columns = list(accumulate(map(_width, text), initial=0))
        anchors, place = [], 0
        for word in segment.words or ():
            found = text.find(word.text, place)
            if found >= 0:
                place = found + len(word.text)
                anchors += [(found, word.start), (place, word.end)]
        self._places, self._times = np.array(anchors or [(0, segment.start), (len(text), segment.end)]).T

    def _time(self, place: int) -> int:
        return round(1000 * float(np.interp(place, self._places, self._times)))

    def _end(self, stop: int) -> int:
        return stop - (self._text[stop - 1] == " ")

    def _span(self, start: int, stop: int) -> int:
        return self._columns[self._end(stop)] - self._columns[start]

    def _breaks(self, start: int, stop: int) -> list[int]:
        """Return the places to break: between words, or inside one too long for a line, but not before an accent."""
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
        stop = len(self._text) if stop is None else stop
        if stop == start:
            return
        breaks = self._breaks(start, stop)
        first = self._time(start)
        last = self._time(self._end(stop))
        fitting = [at for at in breaks if max(self._span(start, at), self._span(at, stop)) <= _COLUMNS]
        is_one_line = self._span(start, stop) <= _COLUMNS
        if breaks and (last - first > _LONGEST or not (is_one_line or fitting)):
            middle = self._best(breaks, start, stop)
            yield from self.cues(start, middle)
            yield from self.cues(middle, stop)
            return
        cuts = (
            [start, stop] if is_one_line or not fitting else [start, self._best(fitting, start, stop), stop]
        )
        yield _Cue(first, min(last, first + _LONGEST), [self._text[a:b].strip() for a, b in pairwise(cuts)])


def _cues(segments: Sequence[Segment]) -> Iterator[_Cue]:
    """Yield the cues in order, with no overlap. A brief one stays longer where there is room."""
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
    """Put a word joiner in what players would take for a tag or an arrow, as SRT has no escapes."""
    return re.sub(r"<(?=\s*[/\w])|\{|\\|--(?=>)", "\\g<0>\u2060", line)


_FORMATS: dict[str, tuple[str, str, Callable[[str], str]]] = {
    "srt": ("", ",", _as_srt_text),
    "vtt": ("WEBVTT\n\n", ".", lambda line: html.escape(line, quote=False)),
}


def write_subtitles(segments: Sequence[Segment], format: str) -> str:
    """Return segments as the text of an "srt" or a "vtt" file."""
    if format not in tuple(_FORMATS):
        raise option_error("format", '"srt" or "vtt"', format)
    heading, mark, as_text = _FORMATS[format]
    blocks = []
    for number, cue in enumerate(_cues(segments), 1):
        times = f"{_clock(cue.start, mark)} --> {_clock(cue.end, mark)}"
        blocks.append("\n".join([str(number), times, *map(as_text, cue.lines), "\n"]))
    return heading + "".join(blocks)
