"""What the pipelines that transcribe speech share: `Transcriber`, and its loop over a recording."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from coremill import Bundle
from coremill.errors import CoremillError, OptionError
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, AudioSource, open_recording
from coremill.runtime.runner import Runner
from coremill.transcription.detector import FRAMES
from coremill.transcription.detector.run import VoiceDetector
from coremill.transcription.live import Listener, LiveTranscription
from coremill.transcription.stretches import Stretch, StretchFinder
from coremill.transcription.transcript import Segment, TranscribeOptions, Transcript, joined, transcript_of
from coremill.utils import progress
from coremill.utils.keywords import check_bool, check_int

_RATES = 4000, 768000


class Segmenter(Protocol):
    """Turns one recording into segments. Each transcription model has its own."""

    longest: int  # the most samples that it hears at once

    def segments(self, blocks: Iterator[Array], reached: Callable[[int], None]) -> Iterator[Segment]:
        """Transcribe all of the sound. `reached` is told the sample at which each window starts."""

    def speech_segments(self, stretches: Iterable[Stretch]) -> Iterator[Segment]:
        """Transcribe the next stretches of speech."""

    def listener(self) -> Listener:
        """Return what transcribes this recording live."""


@dataclass(frozen=True)
class ChosenModel:
    """The model that transcribes a recording, with the route that led to it, if any."""

    runner: Runner
    segmenter: Segmenter
    route: str | None = None
    route_probability: float | None = None


class TranscriptStream:
    """A recording's segments, each as soon as it is known. `Transcriber.stream_transcript` makes one.

    Attributes:
        text: That of the segments so far.
    """

    def __init__(self, segments: Generator[Segment, None, Transcript]) -> None:
        self.text = ""
        self._segments = segments
        self._transcript: Transcript | None = None

    def __iter__(self) -> "TranscriptStream":
        return self

    def __next__(self) -> Segment:
        try:
            segment = next(self._segments)
        except StopIteration as end:
            self._transcript = self._transcript or end.value
            raise
        self.text = joined([self.text, segment.text])
        return segment

    def result(self) -> Transcript:
        """Transcribe what is left, and return the whole transcript."""
        for _ in self:
            pass
        if self._transcript is None:
            raise CoremillError("This transcription was closed or failed, so it has no result.")
        return self._transcript

    def close(self) -> None:
        """Stop, and close the recording."""
        self._segments.close()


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
        vad: bool = True,
        aligner: Bundle | None = None,
    ) -> Transcript:
        """Transcribe a recording of any length.

        Args:
            audio: A file, its bytes, or float samples at 16 kHz.
            language: An English name or a code. By default it is detected for each stretch of speech.
            context_text: Names and terms that the model should expect.
            max_tokens: The limit for each window or segment.
            translate: Whether Whisper writes English. By default, what the checkpoint saved.
            timestamps: Whether Whisper writes times, which divide a window into segments.
            word_times: Whether each word is timed too. Qwen3-ASR needs an `aligner` for that.
            temperature: That of the first attempt, from 0 to 1.
            fallback: Whether Whisper tries again at higher temperatures when a window fails.
            carry_text: Whether Whisper's text prompts its next window.
            route: In a bundle with a router, the model to use in place of its choice.
            track: One sound track of a video, counted from 1. By default they are mixed.
            vad: Whether the model hears only what the voice detector takes for speech. Turn it off for songs.
            aligner: A bundle of Qwen3's forced aligner, which times Qwen3-ASR's words.
        """
        given = (language, context_text, max_tokens, translate, timestamps, word_times, temperature, fallback)
        options = TranscribeOptions(*given, carry_text, route, track, vad, aligner)
        return TranscriptStream(self._transcribe(audio, options)).result()

    def stream_transcript(self, audio: AudioSource, **options: Any) -> TranscriptStream:
        """Transcribe a recording, a segment at a time. The keywords are those of `transcribe`."""
        return TranscriptStream(self._transcribe(audio, TranscribeOptions(**options)))

    def listen(self, sample_rate: int = RATE, *, keep_up: bool = True, **options: Any) -> LiveTranscription:
        """Start to transcribe sound that is still arriving, as from a microphone.

        Args:
            sample_rate: That of the samples to come, in hertz.
            keep_up: Whether partial passes are skipped while the model is slower than the sound. Without it
                all are run, so the text depends on neither the machine's speed nor the sizes of the pieces.
            options: The keywords of `transcribe`, but for `track`.
        """
        rate = check_int("sample_rate", sample_rate, *_RATES) or RATE
        check_bool("keep_up", keep_up)
        asked = TranscribeOptions(**options)
        if asked.track is not None:
            raise OptionError("Live sound has no tracks. Leave out `track`.", "track")
        model = self._choose(asked, None)
        listener = model.segmenter.listener()
        finder = self._finder(model.runner, asked, listener.longest, is_live=True)
        return LiveTranscription(listener, finder, rate, keep_up, self.engine, model.route)

    def _choose(self, options: TranscribeOptions, audio: AudioSource | None) -> ChosenModel:
        """Return the model for a recording, or for live sound if `audio` is None."""
        if options.route is not None:
            raise OptionError("This bundle has one model, and no router. Leave out `route`.", "route")
        return ChosenModel(self._runner, self._segmenter(options))

    def _segmenter(self, options: TranscribeOptions) -> Segmenter:
        raise NotImplementedError

    def _finder(
        self, runner: Runner, options: TranscribeOptions, longest: int, is_live: bool
    ) -> StretchFinder:
        rules = runner.manifest.recipe.speech
        detect = VoiceDetector(runner) if options.vad else lambda _: np.ones(FRAMES)
        return StretchFinder(detect, rules, rules.live_pause if is_live else rules.pause, longest)

    def _transcribe(
        self, audio: AudioSource, options: TranscribeOptions
    ) -> Generator[Segment, None, Transcript]:
        model = self._choose(options, audio)
        segmenter, segments, length = model.segmenter, [], 0
        with open_recording(audio, options.track) as recording:
            activity, total = f"Transcribing {recording.name}", math.ceil(recording.seconds) + 1

            def counted() -> Iterator[Array]:
                nonlocal length
                for block in recording.blocks:
                    length += len(block)
                    yield block

            def reached(sample: int) -> None:
                progress.report(activity, min(sample // RATE, total - 1), total)

            if options.vad:
                finder = self._finder(model.runner, options, segmenter.longest, is_live=False)
                found = segmenter.speech_segments(finder.stretches(counted(), reached))
            else:
                found = segmenter.segments(counted(), reached)
            try:
                for segment in found:
                    segments.append(segment)
                    yield segment
            finally:
                progress.report(activity, total, total)
        transcript = transcript_of(recording.name, segments, length, self.engine)
        return replace(transcript, route=model.route, route_probability=model.route_probability)
