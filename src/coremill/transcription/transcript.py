"""The options and the results of a transcription."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from coremill.errors import OptionError
from coremill.runtime.session import StopReason
from coremill.transcription.subtitles import UNSPACED, write_subtitles
from coremill.utils.keywords import check_bool, check_float, check_int, option_error


@dataclass(frozen=True)
class TranscribeOptions:
    """The keywords of `Transcriber.transcribe`, checked on creation."""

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
    """A word with its attached punctuation, and its start and end in seconds."""

    start: float  # seconds
    end: float
    text: str


@dataclass(frozen=True)
class Segment:
    """A stretch of a transcript, with its start and end in seconds.

    Attributes:
        tokens: The token ids that the model wrote for it.
        stop_reason: "eos", unless its text was cut short.
        words: Each word's timestamps, if `word_times` was asked for.
        temperature: That at which its window was decoded.
        mean_logprob: The mean log-probability of its window's tokens.
        compression_ratio: The zlib ratio of its window's text, which is high if the model loops.
        no_speech_probability: The model's estimate that nobody speaks in its window. Qwen3-ASR gives 0 or 1.
    """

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
    """The transcript of a recording.

    Attributes:
        text: The segments' texts, joined.
        language: The one that is spoken longest, or None.
        stop_reason: That of the first segment that was cut short, or else "eos".
        engine: The name of the engine that ran the model.
        segments: The timed parts, in order.
    """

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
        """The token ids of all segments."""
        return [id for segment in self.segments for id in segment.tokens]

    def subtitles(self, format: str) -> str:
        """Return the text of a subtitle file. `format` is "srt" or "vtt"."""
        return write_subtitles(self.segments, format)


def language_code(names: Mapping[str, str], language: str) -> str:
    """Return a language's code, given its English name or its code in any case."""
    for code, name in names.items():
        if language.strip().lower() in (code, name.lower()):
            return code
    listed = ", ".join(sorted(names.values()))
    raise OptionError(f"This model has no language {language!r}. Choose from: {listed}.", "language")


def compression_ratio(text: str) -> float:
    """Return how much zlib shrinks a text."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))


def joined(texts: Iterable[str]) -> str:
    """Join texts with spaces, except between Chinese or Japanese characters."""
    whole = ""
    for text in filter(None, texts):
        whole += text if not whole or (UNSPACED.match(whole[-1]) and UNSPACED.match(text)) else f" {text}"
    return whole
