"""What the pipelines that transcribe speech share: `Transcriber`, and its loop over a recording."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from coremill import Bundle
from coremill.errors import OptionError, warn
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, AudioSource, open_recording
from coremill.transcription.transcript import (
    Segment,
    TranscribeOptions,
    Transcript,
    joined,
)
from coremill.utils import progress


def _warn_of_cuts(name: str, cut: Sequence[Segment], count: int) -> None:
    cure = (
        "Convert again with a larger `context`" if cut[0].stop_reason == "context" else "Raise `max_tokens`"
    )
    warn(
        f"{name}: the text of {len(cut)} of {count} segments was cut short, first that "
        f"from {cut[0].start:.1f} to {cut[0].end:.1f} s. {cure}, or give shorter clips."
    )


class Segmenter(Protocol):
    """Turns one recording into segments. Each transcription model has its own."""

    def segments(self, blocks: Iterator[Array], reached: Callable[[int], None]) -> Iterator[Segment]:
        """Transcribe blocks of 16 kHz samples. `reached` is told the sample at which each window starts."""


class Transcriber(Bundle):
    """A bundle that transcribes speech."""

    def transcribe(
        self,
        audio: AudioSource,
        *,
        language: str | None = None,
        context_text: str | None = None,
        max_tokens: int | None = None,
        translate: bool | None = None,
        timestamps: bool = True,
        word_times: bool = False,
        temperature: float = 0.0,
        fallback: bool = True,
        carry_text: bool = False,
        route: str | None = None,
        track: int | None = None,
    ) -> Transcript:
        """Transcribe a recording of any length.

        Args:
            audio: A file, its bytes, or float samples at 16 kHz.
            language: An English name or a code. By default it is detected.
            context_text: Names and terms that the model should expect.
            max_tokens: The limit for each window or segment.
            translate: Whether Whisper writes English. By default, what the checkpoint saved.
            timestamps: Whether Whisper writes times, by which its window moves.
            word_times: Whether Whisper also times each word.
            temperature: That of the first attempt, from 0 to 1.
            fallback: Whether Whisper tries again at higher temperatures when a window fails.
            carry_text: Whether Whisper's text prompts its next window.
            route: In a bundle with a router, the model to use in place of its choice.
            track: One sound track of a video, counted from 1. By default they are mixed.
        """
        given = (language, context_text, max_tokens, translate, timestamps, word_times, temperature, fallback)
        return self._transcribe(audio, TranscribeOptions(*given, carry_text, route, track))

    def _transcribe(self, audio: AudioSource, options: TranscribeOptions) -> Transcript:
        if options.route is not None:
            raise OptionError("This bundle has one model, and no router. Leave out `route`.", "route")
        return transcribe_with(self._segmenter(options), audio, options.track, self.engine)

    def _segmenter(self, options: TranscribeOptions) -> Segmenter:
        raise NotImplementedError


def transcribe_with(segmenter: Segmenter, audio: AudioSource, track: int | None, engine: str) -> Transcript:
    """Run a segmenter over a recording, with progress, and put its segments together."""
    length = 0
    with open_recording(audio, track) as recording:
        activity, total = f"Transcribing {recording.name}", math.ceil(recording.seconds) + 1

        def counted() -> Iterator[Array]:
            nonlocal length
            for block in recording.blocks:
                length += len(block)
                yield block

        def reached(sample: int) -> None:
            progress.report(activity, min(sample // RATE, total - 1), total)

        try:
            segments = tuple(segmenter.segments(counted(), reached))
        finally:
            progress.report(activity, total, total)
    cut = [segment for segment in segments if segment.stop_reason != "eos"]
    if cut:
        _warn_of_cuts(recording.name, cut, len(segments))
    spoken = Counter[str | None]({None: 0})
    for segment in filter(lambda each: each.language, segments):
        spoken[segment.language] += 1 + round((segment.end - segment.start) * RATE)
    return Transcript(
        joined(segment.text for segment in segments),
        spoken.most_common(1)[0][0],
        cut[0].stop_reason if cut else "eos",
        engine,
        segments,
        length / RATE,
    )
