"""Transcribe with Whisper: `WhisperModel`, and its windowed decoding."""

from dataclasses import replace

from coremill.bundle import DecoderBundle
from coremill.formats.tensors import Array
from coremill.media.audio import AudioSource, read_samples
from coremill.pipelines.whisper.run.decoding import encode_window
from coremill.pipelines.whisper.run.windows import WhisperSegmenter
from coremill.runtime.step import Tokens
from coremill.transcription import Transcriber
from coremill.transcription.transcript import TranscribeOptions


class WhisperModel(Transcriber, DecoderBundle):
    """A Whisper bundle."""

    def audio_prompt(self, samples: Array, language: str | None) -> Tokens:
        """Return the decoder's input for one window of sound."""
        return self._segmenter(TranscribeOptions(language)).prompt(samples)

    def _segmenter(self, options: TranscribeOptions) -> WhisperSegmenter:
        return WhisperSegmenter(self._runner, self._runner.manifest.recipe, options)

    def _with_audio(self, tokens: Tokens, audio: AudioSource) -> Tokens:
        encoded = encode_window(self._runner, self._runner.manifest.recipe, read_samples(audio))
        return replace(tokens, given=encoded)
