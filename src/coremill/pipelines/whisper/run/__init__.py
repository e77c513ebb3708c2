"""Transcribe with Whisper: `WhisperModel`, and its windowed decoding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from coremill.bundle import DecoderBundle
from coremill.formats.tensors import Array
from coremill.media.audio import AudioSource, read_samples
from coremill.pipelines.whisper.run.decoding import encode_window
from coremill.pipelines.whisper.run.live import WhisperListener
from coremill.pipelines.whisper.run.reader import WindowReader
from coremill.pipelines.whisper.run.speech import SpeechWindows
from coremill.pipelines.whisper.run.windows import sliding_segments
from coremill.runtime.step import Tokens
from coremill.transcription import Transcriber
from coremill.transcription.stretches import Stretch
from coremill.transcription.transcript import Segment, TranscribeOptions


class WhisperSegmenter:
    """Whisper's three ways through one recording: all of it, its speech, and live."""

    def __init__(self, reader: WindowReader) -> None:
        self.longest = reader.recipe.window_samples
        self._reader = reader
        self._windows = SpeechWindows(reader)

    def segments(self, blocks: Iterator[Array], reached: Callable[[int], None]) -> Iterator[Segment]:
        """Transcribe all of the sound. `reached` is told the sample at which each window starts."""
        return sliding_segments(self._reader, blocks, reached)

    def speech_segments(self, stretches: Iterable[Stretch]) -> Iterator[Segment]:
        """Transcribe the next stretches of speech."""
        return self._windows.segments(stretches)

    def listener(self) -> WhisperListener:
        """Return what transcribes this recording live."""
        return WhisperListener(self._reader, self._windows)


class WhisperModel(Transcriber, DecoderBundle):
    """A Whisper bundle."""

    def audio_prompt(self, samples: Array, language: str | None) -> Tokens:
        """Return the decoder's input for one window of sound."""
        return WindowReader(self._runner, TranscribeOptions(language)).plain_prompt(samples)

    def _segmenter(self, options: TranscribeOptions) -> WhisperSegmenter:
        return WhisperSegmenter(WindowReader(self._runner, options))

    def _with_audio(self, tokens: Tokens, audio: AudioSource) -> Tokens:
        encoded = encode_window(self._runner, self._runner.manifest.recipe, read_samples(audio))
        return replace(tokens, given=encoded)
