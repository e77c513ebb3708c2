"""The options and the results of a transcription."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from coremill.bundle import Bundle
from coremill.errors import OptionError, warn
from coremill.media.audio import RATE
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
    vad: bool = True
    aligner: Bundle | None = None

    def __post_init__(self) -> None:
        for name in ("language", "context_text"):
            if not isinstance(getattr(self, name), str | None):
                raise option_error(name, "text", getattr(self, name))
        for name in ("translate", "timestamps", "word_times", "fallback", "carry_text", "vad"):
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

    def with_words(self, words: Sequence[Word] | None) -> "Segment":
        """Return the segment with these words. If there are any, it runs from the first to the last."""
        start, end = (words[0].start, words[-1].end) if words else (self.start, self.end)
        return replace(self, start=start, end=end, words=None if words is None else tuple(words))

    def shifted(self, seconds: float) -> "Segment":
        """Return the segment, and its words, that much later."""

        def later(time: float) -> float:
            return round((time + seconds) * RATE) / RATE

        words = self.words and tuple(Word(later(w.start), later(w.end), w.text) for w in self.words)
        return replace(self, start=later(self.start), end=later(self.end), words=words)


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


def transcript_of(name: str, segments: Sequence[Segment], samples: int, engine: str) -> Transcript:
    """Put a recording's segments together, and warn if any was cut short."""
    cut = [segment for segment in segments if segment.stop_reason != "eos"]
    if cut:
        is_full = cut[0].stop_reason == "context"
        cure = "Convert again with a larger `context`" if is_full else "Raise `max_tokens`"
        warn(
            f"{name}: the text of {len(cut)} of {len(segments)} segments was cut short, first that "
            f"from {cut[0].start:.1f} to {cut[0].end:.1f} s. {cure}, or give shorter clips."
        )
    spoken = Counter[str | None]({None: 0})
    for segment in filter(lambda each: each.language, segments):
        spoken[segment.language] += 1 + round((segment.end - segment.start) * RATE)
    return Transcript(
        joined(segment.text for segment in segments),
        spoken.most_common(1)[0][0],
        cut[0].stop_reason if cut else "eos",
        engine,
        tuple(segments),
        samples / RATE,
    )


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
