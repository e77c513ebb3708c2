"""Turn a recording into segments with Qwen3-ASR. It writes no timestamps, so a segment runs from cut to cut."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from coremill.errors import OptionError
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, split_at_pauses
from coremill.pipelines.qwen3_asr.run.aligner import Aligner
from coremill.pipelines.qwen3_asr.run.decoding import PieceDecoder, PieceReply
from coremill.runtime.runner import Runner
from coremill.transcription.languages import LanguageTracker
from coremill.transcription.packing import PackedWindow, is_sparse, packs
from coremill.transcription.stretches import Stretch
from coremill.transcription.transcript import Segment, TranscribeOptions

_SHORTEST_HALVED = 10 * RATE
_LONGEST_LIVE = 30 * RATE  # each pass hears all of a stretch again
_FRESH_PASSES = 2  # whose replies start empty
_ROLLED_BACK = 5  # tokens
_NEW_TOKENS = 32  # in a partial pass, for each interval of new sound


def _aligner(options: TranscribeOptions) -> Aligner | None:
    if options.aligner is not None and not isinstance(options.aligner, Aligner):
        raise OptionError("`aligner` must be a loaded bundle of Qwen/Qwen3-ForcedAligner-0.6B.", "aligner")
    if options.word_times and options.aligner is None:
        raise OptionError(
            "This model needs an `aligner` for `word_times`. Convert Qwen/Qwen3-ForcedAligner-0.6B.",
            "word_times",
        )
    return options.aligner if options.word_times else None


class Qwen3AsrSegmenter:
    """Qwen3-ASR's three ways through one recording: all of it, its speech, and live."""

    def __init__(self, runner: Runner, options: TranscribeOptions) -> None:
        if options.translate:
            raise OptionError("This model cannot translate. Whisper can: it takes `translate`.", "translate")
        self._aligner = _aligner(options)
        self.decoder = PieceDecoder(runner, options)
        self.languages = LanguageTracker()
        self.longest = min(
            self.decoder.longest, self._aligner.longest if self._aligner else self.decoder.longest
        )

    def transcribe(
        self,
        stretches: Sequence[Stretch],
        language: str | None,
        opening: Sequence[int] = (),
        checks: bool = True,
    ) -> Iterator[Segment]:
        """Transcribe stretches as one segment, or in two parts if that fails.

        It fails if its text has no room, as that of fast speech may not. With `checks`, too little text fails too.
        """
        window, aligner = PackedWindow(stretches), self._aligner
        reply = self.decoder.reply(window.samples, language, opening)
        seconds = sum(each.seconds for each in stretches)
        has_room = reply.stop_reason != "context" and (
            not aligner or aligner.holds(window.samples, reply.text)
        )
        skipped = checks and reply.stop_reason == "eos" and is_sparse(self._text_tokens(reply), seconds)
        if (skipped or not has_room) and (len(stretches) > 1 or len(window.samples) >= _SHORTEST_HALVED):
            parts = stretches if len(stretches) > 1 else stretches[0].halves()
            for part in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
                yield from self.transcribe(part, language, checks=checks)
            return
        segment = self.decoder.segment(reply, len(window.samples))
        words = aligner.time_words(window.samples, reply.text) if aligner else None
        if reply.text or reply.stop_reason != "eos" or not checks:
            yield window.placed(replace(segment, words=words))

    def _text_tokens(self, reply: PieceReply) -> int:
        return len(self.decoder.runner.tokenizer.encode_as_text(reply.text))

    def segments(self, blocks: Iterator[Array], reached: Callable[[int], None]) -> Iterator[Segment]:
        """Transcribe all of the sound, cut at pauses. `reached` is told where each piece starts."""
        done = 0
        for samples in split_at_pauses(blocks, self.longest):
            reached(done)
            whole = Stretch(done, samples, done, done + len(samples))
            yield from self.transcribe([whole], self.decoder.language, checks=False)
            done = whole.end

    def speech_segments(self, stretches: Iterable[Stretch]) -> Iterator[Segment]:
        """Transcribe the next stretches of speech. A segment ends at a long pause, or where the language changes."""
        for pack in packs(stretches, self.longest, over_long_pauses=False):
            for language, run in self._language_runs(pack):
                yield from self.transcribe(run, language)

    def _language_runs(self, pack: Sequence[Stretch]) -> Iterable[tuple[str | None, Sequence[Stretch]]]:
        if self.decoder.language:
            return [(self.decoder.language, pack)]
        guess = self.decoder.guess_language
        return self.languages.runs(
            pack, lambda at: guess(pack[at].samples), lambda: guess(PackedWindow(pack).samples)
        )

    def listener(self) -> "Qwen3AsrListener":
        """Return what transcribes this recording live."""
        return Qwen3AsrListener(self)


class Qwen3AsrListener:
    """Hears all of an unfinished stretch every 2 s, and goes on from most of its last reply, as Qwen's code does."""

    interval = 2 * RATE

    def __init__(self, segmenter: Qwen3AsrSegmenter) -> None:
        self.longest = min(segmenter.longest, _LONGEST_LIVE)
        self._segmenter = segmenter
        self._start = -1  # of the stretch that the passes were over
        self._passes = 0
        self._heard = 0  # samples, in the last pass
        self._reply: PieceReply | None = None

    def _opening(self, stretch: Stretch) -> list[int]:
        """Return the last reply without its final tokens, and with no part of a character at its end."""
        if not self._reply or self._start != stretch.start or self._passes < _FRESH_PASSES:
            return []
        ids = self._reply.ids[:-_ROLLED_BACK]
        while self._segmenter.decoder.runner.tokenizer.decode(ids).endswith("\ufffd"):
            ids = ids[:-1]
        return ids

    def revise(self, stretch: Stretch) -> tuple[list[Segment], str]:
        """Run a partial pass over an unfinished stretch. Nothing becomes final before the stretch ends."""
        if self._start != stretch.start:
            self._start, self._passes, self._heard = stretch.start, 0, 0
        decoder, opening = self._segmenter.decoder, self._opening(stretch)
        unwritten = len(stretch.samples) - (self._heard if opening else 0)
        most = _NEW_TOKENS * max(1, unwritten // self.interval)
        self._reply = decoder.reply(stretch.samples, decoder.language, opening, most)
        self._passes, self._heard = self._passes + 1, len(stretch.samples)
        return [], self._reply.text

    def close(self, stretches: Sequence[Stretch]) -> Iterator[Segment]:
        """Yield the text of finished stretches. Only the first can have been revised."""
        segmenter = self._segmenter
        if self._reply and (opening := self._opening(stretches[0])):
            segmenter.languages.note(stretches[0], self._reply.language)
            yield from segmenter.transcribe(stretches[:1], segmenter.decoder.language, opening)
            stretches = stretches[1:]
        yield from segmenter.speech_segments(stretches)
