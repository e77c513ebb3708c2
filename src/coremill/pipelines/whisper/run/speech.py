"""Transcribe stretches of speech in packed windows, and decode again what Whisper skipped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from coremill.media.audio import RATE
from coremill.pipelines.whisper.run.decoding import Encoded, without_spans
from coremill.pipelines.whisper.run.reader import Heard, WindowReader
from coremill.transcription.languages import Guess, LanguageTracker
from coremill.transcription.packing import LONG_PAUSE, PackedWindow, Span, is_sparse, overlap, packs
from coremill.transcription.stretches import Stretch
from coremill.transcription.transcript import Segment

_MOST_UNHEARD = 2 * RATE  # of one stretch's speech, with no text
_SHORTEST_HALVED = 8  # seconds
_LONG_SEGMENT, _LONGEST_WORD = 8, 1.5  # seconds


class SpeechWindows:
    """Transcribes the stretches of one recording, in order."""

    def __init__(self, reader: WindowReader) -> None:
        self._reader = reader
        self.languages = LanguageTracker()

    def segments(self, stretches: Iterable[Stretch]) -> Iterator[Segment]:
        """Transcribe the next stretches."""
        reader = self._reader
        for pack in packs(stretches, reader.recipe.window_samples, reader.options.timestamps):
            window = PackedWindow(pack)
            encoded = reader.encode(window.samples)
            for language, run in self._language_runs(window, encoded):
                yield from self.transcribe(run, language, encoded if len(run) == len(pack) else None)

    def _language_runs(
        self, window: PackedWindow, encoded: Encoded
    ) -> Iterable[tuple[str | None, Sequence[Stretch]]]:
        reader, guess = self._reader, self._reader.decoder.guess_language
        if reader.language:
            return [(reader.language, window.stretches)]

        def guess_one(
            at: int,
        ) -> Guess:  # with the others hidden, it costs one token and no pass of the encoder
            return guess(without_spans(reader.recipe, encoded, window.spans[:at] + window.spans[at + 1 :]))

        return self.languages.runs(window.stretches, guess_one, lambda: guess(encoded))

    def _written(self, window: PackedWindow, heard: Heard) -> Iterator[Span]:
        """Yield the spans of the window that have their text."""
        reader, words = self._reader, cache(lambda: self._reader.words(heard))
        for index, part in enumerate(heard.parts):
            seconds = sum(max(0, overlap(part.span, span)) for span in window.spans) / RATE
            tokens = len(reader.text_ids(part.ids))
            is_whole = part.is_closed or heard.reply.stop_reason == "eos"
            if not tokens or not is_whole or is_sparse(tokens, seconds):
                continue
            if seconds < _LONG_SEGMENT or not reader.can_time_words:
                yield part.span
                continue
            # A long segment can hide a lost sentence. The alignment then puts all of that on one word, or on none.
            for word in words()[index]:
                yield round(max(word.start, word.end - _LONGEST_WORD) * RATE), round(word.end * RATE)

    def _first_fault(self, window: PackedWindow, heard: Heard) -> int | None:
        """Return the first stretch that lacks its text, or that a segment reaches across a long pause."""
        written = list(self._written(window, heard))
        covered = [sum(max(0, overlap(each, span)) for each in written) for span in window.spans]
        spoken = (part for part in heard.parts if self._reader.text_ids(part.ids))
        bridged = {at for part in spoken for at in window.owners(part.span)[1:]}
        for at, stretch in enumerate(window.stretches):
            length = stretch.offset - stretch.onset
            is_apart = at in bridged and stretch.onset - window.stretches[at - 1].offset > LONG_PAUSE
            if is_apart or length - covered[at] > min(_MOST_UNHEARD, length * 3 // 4):
                return at
        return None

    def transcribe(
        self, stretches: Sequence[Stretch], language: str | None, encoded: Encoded | None = None
    ) -> Iterator[Segment]:
        """Transcribe stretches that fit one window. From the first fault on, they are heard again in smaller ones."""
        reader, window = self._reader, PackedWindow(stretches)
        prompt = reader.prompt(encoded or reader.encode(window.samples), language)
        heard = reader.hear(prompt, len(window.samples))
        fault = self._first_fault(window, heard) if heard else 0
        parts = [part for part in heard.parts if part.span[0] < heard.length] if heard else []
        owners = [window.owners(part.span) for part in parts]
        good, again = len(stretches), list[Sequence[Stretch]]()
        if fault is not None and len(stretches) > 1:
            good = fault
            for own in reversed(owners):  # back to a pause that no segment runs across
                good = own.start if good in own else good
            cut = max(fault, 1)
            again = [stretches[good:cut], stretches[cut:]]
        elif fault is not None and heard and stretches[0].seconds >= _SHORTEST_HALVED:
            good, again = 0, [[half] for half in stretches[0].halves()]
        if heard and good:
            kept = slice(sum(own.start < good for own in owners))
            yield from map(window.placed, reader.segments(replace(heard, parts=parts), kept))
        for rest in filter(None, again):
            yield from self.transcribe(rest, prompt.language)
