"""POST /v1/audio/transcriptions and /v1/audio/translations"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from coremill import Aligner, Bundle, ContextFullError, OptionError, Segment, Transcript, TranscriptStream
from coremill.server.bodies import ModelRequest, form_body
from coremill.server.queueing import Result, queued_route
from coremill.server.responses import ApiError
from coremill.server.service import Client, Service

_FIELDS = {"context_text": "prompt", "word_times": "timestamp_granularities", "translate": "model"}
_FRAMES_PER_SECOND = 100


class AudioRequest(ModelRequest, kw_only=True):
    """The form of a transcription or translation request."""

    file: bytes
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    stream: bool = False
    route: str | None = None
    track: int | None = None
    vad: bool = True


def _segment(id: int, segment: Segment) -> dict[str, Any]:
    same = ("start", "end", "text", "tokens", "temperature", "compression_ratio")
    return {
        "id": id,
        "seek": int(segment.start * _FRAMES_PER_SECOND),
        **{key: getattr(segment, key) for key in same},
        "avg_logprob": segment.mean_logprob,
        "no_speech_prob": segment.no_speech_probability,
    }


def _verbose(transcript: Transcript, translate: bool, has_words: bool) -> dict[str, Any]:
    words = (asdict(word) for segment in transcript.segments for word in segment.words or ())
    return {
        "task": "translate" if translate else "transcribe",
        "language": "english" if translate else (transcript.language or "").lower(),
        "duration": transcript.duration,
        "text": transcript.text,
        "segments": [_segment(id, segment) for id, segment in enumerate(transcript.segments)],
        **({"route": transcript.route} if transcript.route else {}),
        **({"words": [{"word": word.pop("text"), **word} for word in words]} if has_words else {}),
    }


class _ServedAudio(ModelRequest, kw_only=True):
    """A request, with the forced aligner that is served beside its model, if any."""

    form: AudioRequest
    aligner: Bundle | None


async def _read(request: Request) -> Callable[[], _ServedAudio]:
    form = (await form_body(AudioRequest)(request))()
    aligners = (each for each in Service.of(request).bundles.values() if isinstance(each, Aligner))
    return partial(_ServedAudio, model=form.model, form=form, aligner=next(aligners, None))


@contextmanager
def _naming_fields() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise ApiError.renamed(error, _FIELDS) from None
    except ContextFullError as error:
        raise ApiError.of(error, "prompt") from None


def _events(stream: TranscriptStream) -> Iterator[dict[str, Any]]:
    """Yield a delta for each segment, and then the whole text, which the deltas add up to."""
    sent = 0
    with _naming_fields(), closing(stream):
        for _ in stream:
            if delta := stream.text[sent:]:
                sent += len(delta)
                yield {"type": "transcript.text.delta", "delta": delta}
        yield {"type": "transcript.text.done", "text": stream.result().text}


def _answer(translate: bool, asked: _ServedAudio, bundle: Bundle, client: Client) -> Result:
    body = asked.form
    if body.stream and body.response_format not in ("json", "text"):
        raise ApiError(400, f"`stream` gives only text, and not {body.response_format}.", "response_format")
    has_words = "word" in body.timestamp_granularities
    stream = bundle.stream_transcript(
        body.file,
        language=body.language or None,
        context_text=body.prompt,
        translate=translate or None,
        word_times=has_words,
        temperature=body.temperature,
        route=body.route,
        track=body.track,
        vad=body.vad,
        aligner=asked.aligner,
    )
    if body.stream:
        return _events(stream)
    with _naming_fields():
        transcript = stream.result()
    match body.response_format:
        case "json":
            return {"text": transcript.text}
        case "verbose_json":
            return _verbose(transcript, translate, has_words)
        case "text":
            return Response(f"{transcript.text}\n", media_type="text/plain")
        case format:
            media_type = "text/vtt" if format == "vtt" else "text/plain"
            return Response(transcript.subtitles(format), media_type=media_type)


ROUTES = [
    queued_route(f"/v1/audio/{name}", _read, partial(_answer, translate), "file")
    for name, translate in (("transcriptions", False), ("translations", True))
]
