"""Transcribe live with Whisper: words become final when two passes agree on them, or at a pause."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from coremill.media.audio import RATE
from coremill.pipelines.whisper.run.decoding import Encoded, WindowPrompt
from coremill.pipelines.whisper.run.reader import Heard, TimedIds, WindowReader
from coremill.pipelines.whisper.run.speech import SpeechWindows
from coremill.pipelines.whisper.run.word_times import WordIds, split_words
from coremill.transcription.detector import BLOCK, FRAME
from coremill.transcription.packing import PackedWindow, is_sparse
from coremill.transcription.stretches import Stretch
from coremill.transcription.transcript import Segment

_SENTENCE_END = re.compile(r"[.?!。？！؟।]\W*$")
_NO_END = re.compile(r"^\W*([A-Z][a-z]{0,2}|\d+|.*\..*)\.$")  # Mr., 3., p.m. and an ellipsis
_MOST_AGREED = 24  # words, after which a comma serves as well as the end of a sentence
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


def _final_ids(words: Sequence[WordIds], ids: list[int], before: list[int]) -> int:
    """Return how many ids become final, of those that the pass `before` wrote too.

    They are whole sentences, or a long one up to its last comma.
    """
    # The last word may be cut off, and tends to get a full stop in any case.
    agreed = [word for word in words[:-1] if ids[: word.stop] == before[: word.stop]]
    ends = list(filter(_ends_sentence, agreed))
    if not ends and len(agreed) >= _MOST_AGREED:
        ends = [word for word in agreed if word.text[-1] in ",;:、，；"]
    return ends[-1].stop if ends else 0


class WhisperListener:
    """Hears an unfinished stretch again and again, with its final words as the start of the reply."""

    interval = 2 * BLOCK
    ends_sentences = True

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

    def _place_after(self, stretch: Stretch, heard: Heard, count: int) -> int:
        """Return where the reply's first `count` ids end: by the alignment heads, or else by their share."""
        ids, first = heard.reply.ids, max(self._progress.place, stretch.onset - stretch.start)
        if count == len(ids):
            return heard.length
        if not self._reader.can_time_words:
            return first + max(0, stretch.offset - stretch.start - first) * count // len(ids)
        halves = [*self._progress.settled, *ids[:count]], ids[count:]
        before, _ = self._reader.words(
            replace(heard, parts=[TimedIds(each, (0, 0), True) for each in halves])
        )
        # Words follow, so their speech is not all before this place.
        return max(first, min(round(before[-1].end * RATE), stretch.offset - stretch.start - FRAME))

    def revise(self, stretch: Stretch, at_pause: bool) -> tuple[list[Segment], str]:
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
        limits, ids, before = reader.recipe.fallback, reply.ids, progress.draft
        if reply.compression_ratio > limits.compression_ratio:
            return [], reader.decoder.text_of(before).strip()
        words, final = split_words(reader.runner.tokenizer, ids), []
        is_whole = reply.stop_reason == "eos" and not is_sparse(len(ids), self._rest(stretch).seconds)
        if reply.mean_logprob < limits.mean_logprob or not words:
            stop = 0
        elif at_pause and is_whole and _ends_sentence(words[-1]):
            stop = len(ids)
        else:
            stop = _final_ids(words, ids, before)
        # The rest of the stretch needs room for its text.
        if stop and len(progress.settled) + stop <= reader.runner.manifest.context // 4:
            heard = Heard(prompt, reply, [], length)
            place = self._place_after(stretch, heard, stop)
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
