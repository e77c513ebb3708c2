"""What a caller asks of a transcript, and what they get."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from coremill.errors import CoremillError, OptionError
from coremill.formats.tensors import Array
from coremill.runtime.session import StopReason
from coremill.transcription.subtitles import UNSPACED, write_subtitles
from coremill.utils.keywords import check_bool, check_float, check_int, option_error


@dataclass(frozen=True)
class TranscribeOptions:
    """Checked when it is made."""

    language: str | None = None
    context_text: str | None = None
    max_tokens: int | None = None
    translate: bool | None = None
    timestamps: bool = True
    word_times: bool = False
    temperature: float = 0.0
    fallback: bool = True
    carry_text: bool = False
    route: str | None = None
    track: int | None = None

    def __post_init__(self) -> None:
        for name in ("language", "context_text"):
            if not isinstance(getattr(self, name), str | None):
                raise option_error(name, "text", getattr(self, name))
        for name in ("translate", "timestamps", "word_times", "fallback", "carry_text"):
            check_bool(name, getattr(self, name))
        object.__setattr__(self, "temperature", check_float("temperature", self.temperature, 0, 1) or 0.0)
        object.__setattr__(self, "track", check_int("track", self.track, 1))
        object.__setattr__(self, "max_tokens", check_int("max_tokens", self.max_tokens, 1))


@dataclass(frozen=True)
class Word:
    """With the punctuation that is written against it."""

    start: float  # seconds
    end: float
    text: str


@dataclass(frozen=True)
class Segment:
    """The last four fields are those of the window that it was heard in. Only Whisper gives them."""

    start: float  # seconds
    end: float
    text: str
    language: str | None  # None when the model heard no speech, or named no language
    tokens: list[int]
    stop_reason: StopReason
    words: tuple[Word, ...] | None = None
    temperature: float | None = None
    mean_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_probability: float | None = None


@dataclass(frozen=True)
class Transcript:
    """`language` is the one spoken longest. `stop_reason` is that of the first segment cut short, if any."""

    text: str
    language: str | None
    stop_reason: StopReason
    engine: str
    segments: tuple[Segment, ...]
    duration: float = 0.0  # seconds
    route: str | None = None  # which model wrote it, in a bundle with a router
    route_probability: float | None = None  # the router's, for the second route. None if it was not asked

    @property
    def tokens(self) -> list[int]:
        return [id for segment in self.segments for id in segment.tokens]

    def subtitles(self, format: str) -> str:
        """The text of an "srt" or a "vtt" file."""
        return write_subtitles(self.segments, format)


def language_code(names: Mapping[str, str], language: str) -> str:
    """From an English name or a code, in any case."""
    for code, name in names.items():
        if language.strip().lower() in (code, name.lower()):
            return code
    listed = ", ".join(sorted(names.values()))
    raise OptionError(f"This model has no language {language!r}. Choose from: {listed}.", "language")


def joined(texts: Iterable[str]) -> str:
    whole = ""
    for text in filter(None, texts):
        whole += text if not whole or (UNSPACED.match(whole[-1]) and UNSPACED.match(text)) else f" {text}"
    return whole


def require_finite_audio(values: Array) -> None:
    if not np.isfinite(values).all():
        raise CoremillError(
            "The audio's vectors are not finite, most likely from an fp16 overflow in the audio package. "
            '`verify(audio=...)` names the op; converting with `precision="fp32"` avoids it.'
        )
