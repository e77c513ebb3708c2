"""Transcribe live with Whisper: a sentence becomes final once the sound after it bears out its end."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from coremill.media.audio import RATE
from coremill.pipelines.whisper.run.decoding import Encoded, WindowPrompt
from coremill.pipelines.whisper.run.reader import Heard, TimedIds, WindowReader
from coremill.pipelines.whisper.run.speech import SpeechWindows
from coremill.pipelines.whisper.run.word_times import WordIds, split_words
from coremill.transcription.detector import BLOCK, FRAME
from coremill.transcription.packing import PackedWindow, Span, is_sparse
from coremill.transcription.stretches import Stretch
from coremill.transcription.transcript import Segment

_SENTENCE_END = re.compile(r"[.?!。？！؟।]\W*$")
_NO_END = re.compile(r"^\W*([A-Z][b-df-hj-np-tv-xz]{0,2}|\d+|.*\..*)\.$")  # Mr., 3., p.m. and an ellipsis
_COMMAS = tuple(",;:、，；")
_LOOK_AHEAD = RATE * 3 // 4  # with the time to the next pass, a sentence waits under 1.5 s
_CLAUSE_PAUSE = RATE // 4
_TOKENS_PER_SECOND = 24  # more than any script takes, so that a pass which loops ends soon


@dataclass
class _Progress:
    """What the passes over one stretch have found."""

    start: int = -1  # the stretch's
    language: str | None = None
    settled: list[int] = field(default_factory=list)  # the ids of its final text
    place: int = 0  # where that ends, in its samples
    draft: list[int] = field(default_factory=list)  # the last pass's ids after those


def _ends_sentence(word: WordIds) -> bool:
    return bool(_SENTENCE_END.search(word.text)) and not _NO_END.match(word.text)


def final_words(
    words: Sequence[WordIds], spans: Sequence[Span], agreed: int, length: int, offset: int
) -> int:
    """Return how many of a pass's words become final, in a sound of `length` whose speech ends at `offset`.

    The pass before wrote the first `agreed` words too. Whisper puts a full stop wherever its sound ends, so a
    stop counts only with words or more speech after it. A comma at a pause may still turn into a stop, too late.
    """
    for count in range(len(words), 0, -1):
        word, end = words[count - 1], spans[count - 1][1]
        has_waited = length - end >= _LOOK_AHEAD
        if count == len(words):  # the model often leaves out the start of the next sentence
            is_final = _ends_sentence(word) and count <= agreed and offset - end >= _LOOK_AHEAD
        elif _ends_sentence(word):
            is_final = count <= agreed or has_waited
        else:
            is_final = word.text.endswith(_COMMAS) and has_waited and spans[count][0] - end >= _CLAUSE_PAUSE
        if is_final:
            return count
    return 0


class WhisperListener:
    """Hears an unfinished stretch again and again, with its final words as the start of the reply."""

    interval = 2 * BLOCK

    def __init__(self, reader: WindowReader, windows: SpeechWindows) -> None:
        self.longest = reader.recipe.window_samples
        self._reader = reader
        self._windows = windows
        self._progress = _Progress()

    def _prompt(self, encoded: Encoded) -> WindowPrompt:
        """Return a prompt without times. Text that would be carried is left out, as the reply opens with it."""
        prompt = self._reader.prompt(encoded, self._progress.language, carries=not self._progress.settled)
        return replace(prompt, has_times=False, settled=self._progress.settled)

    def _rest(self, stretch: Stretch) -> Stretch:
        """Return the part of a stretch after its final text."""
        return stretch.cut(min(stretch.start + self._progress.place, stretch.end))[1]

    def _segments(self, stretch: Stretch, heard: Heard, *parts: TimedIds) -> list[Segment]:
        """Return the segment of the first of `parts`, which follow the final text."""
        settled = TimedIds(self._progress.settled, (0, self._progress.place), True)
        found = self._reader.segments(replace(heard, parts=[settled, *parts]), slice(1, 2))
        return list(map(PackedWindow([stretch]).placed, found))

    def _spans(self, stretch: Stretch, heard: Heard, words: Sequence[WordIds]) -> list[Span]:
        """Return where each word of a reply lies: by the alignment heads, or else by its share of the ids."""
        ids = heard.reply.ids
        if self._reader.can_time_words:
            parts = [TimedIds(each, (0, 0), True) for each in (self._progress.settled, ids)]
            _, timed = self._reader.words(replace(heard, parts=parts))
            return [(round(word.start * RATE), round(word.end * RATE)) for word in timed]
        first = max(self._progress.place, stretch.onset - stretch.start)
        length = max(0, stretch.offset - stretch.start - first)
        return list(pairwise([first, *(first + length * word.stop // len(ids) for word in words)]))

    def _final(self, stretch: Stretch, heard: Heard) -> tuple[int, int]:
        """Return how many ids of a reply become final, and where they end."""
        progress, ids, offset = self._progress, heard.reply.ids, stretch.offset - stretch.start
        words = split_words(self._reader.runner.tokenizer, ids)
        if not any(_ends_sentence(word) or word.text.endswith(_COMMAS) for word in words):
            return 0, 0
        spans = self._spans(stretch, heard, words)
        agreed = sum(ids[: word.stop] == progress.draft[: word.stop] for word in words)
        if not (count := final_words(words, spans, agreed, heard.length, offset)):
            return 0, 0
        first = max(progress.place, stretch.onset - stretch.start)
        # More follows, so the speech is not all before this place.
        return words[count - 1].stop, max(first, min(spans[count - 1][1], offset - FRAME))

    def revise(self, stretch: Stretch) -> tuple[list[Segment], str]:
        """Run a partial pass over an unfinished stretch. Returns what became final, and the text after that."""
        reader, length = self._reader, len(stretch.samples)
        if self._progress.start != stretch.start:
            self._progress = _Progress(stretch.start, reader.language)
        progress, encoded = self._progress, reader.encode(stretch.samples)
        if not (reader.language or progress.settled):
            guess = reader.decoder.guess_language(encoded)
            progress.language = self._windows.languages.choose(guess, stretch.seconds)
        prompt = self._prompt(encoded)
        most = _TOKENS_PER_SECOND * (1 + max(0, length - progress.place) // RATE)
        reply = reader.decoder.attempt(prompt, reader.options.temperature, most)
        limits, ids, final = reader.recipe.fallback, reader.text_ids(reply.ids), []
        if reply.compression_ratio > limits.compression_ratio:
            return [], reader.decoder.text_of(progress.draft).strip()
        heard = Heard(prompt, replace(reply, ids=ids), [], length)
        stop, place = (0, 0) if reply.mean_logprob < limits.mean_logprob else self._final(stretch, heard)
        # The rest of the stretch needs room for its text.
        if stop and len(progress.settled) + stop <= reader.runner.manifest.context // 4:
            parts = (
                TimedIds(ids[:stop], (progress.place, place), True),
                TimedIds(ids[stop:], (place, length), False),
            )
            final = self._segments(stretch, heard, *parts)
            progress.settled, progress.place, ids = [*progress.settled, *ids[:stop]], place, ids[stop:]
        progress.draft = ids
        return final, reader.decoder.text_of(ids).strip()

    def close(self, stretches: Sequence[Stretch]) -> Iterator[Segment]:
        """Yield the remaining text of finished stretches. Only the first can have been revised."""
        if self._progress.start == stretches[0].start and self._progress.settled:
            yield from self._rest_of(stretches[0])
            stretches = stretches[1:]
        yield from self._windows.segments(stretches)

    def _rest_of(self, stretch: Stretch) -> Iterator[Segment]:
        reader, progress, length = self._reader, self._progress, len(stretch.samples)
        self._windows.languages.note(stretch, progress.language)
        rest = self._rest(stretch)
        if rest.offset == rest.onset:
            return
        heard = reader.hear(self._prompt(reader.encode(stretch.samples)), length)
        ids = heard.reply.ids if heard and heard.reply.stop_reason == "eos" else []
        if heard and ids and not is_sparse(len(ids), rest.seconds):
            yield from self._segments(stretch, heard, TimedIds(ids, (progress.place, length), False))
        elif rest.offset - rest.onset >= reader.recipe.speech.shortest:  # the model stopped at the final text
            yield from self._windows.transcribe([rest], progress.language)
