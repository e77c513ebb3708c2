"""POST /v1/audio/speech"""

import base64
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from starlette.responses import Response

from coremill import Bundle, OptionError, Utterance, encode_sound, stream_sound
from coremill.server.bodies import ModelRequest, json_body
from coremill.server.queueing import ByteStream, Result, queued_route
from coremill.server.responses import ApiError
from coremill.server.service import Client

_MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}


class NamedVoice(msgspec.Struct):
    """A voice that is given as an object with an id."""

    id: str


class SpeechRequest(ModelRequest, kw_only=True):
    """The body of a speech request."""

    input: Annotated[str, Meta(max_length=4096)]
    voice: str | NamedVoice | list[float] | None = None  # never a path: the server's files are not a client's
    response_format: str | None = None
    stream_format: Literal["audio", "sse"] | None = None
    speed: float | None = None
    instructions: str | None = None
    # These are not OpenAI's.
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None

    def options(self) -> dict[str, Any]:
        """Return the keywords for `stream_speech`, and refuse unsupported fields."""
        for field, is_asked in (("speed", self.speed not in (None, 1)), ("instructions", self.instructions)):
            if is_asked:
                raise ApiError(400, f"`{field}` is not supported.", field, "unsupported_parameter")
        passed_on = ("seed", "temperature", "top_k", "top_p", "max_tokens")
        given = {name: getattr(self, name) for name in passed_on}
        voice = self.voice.id if isinstance(self.voice, NamedVoice) else self.voice
        given["speaker" if isinstance(voice, list) else "voice"] = voice
        return {name: value for name, value in given.items() if value is not None}


def _events(pieces: Iterator[bytes], said: list[Utterance]) -> Iterator[dict[str, Any]]:
    for piece in pieces:
        yield {"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()}
    read, written = sum(each.prompt_tokens for each in said), sum(len(each.tokens) for each in said)
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    yield {"type": "speech.audio.done", "usage": usage}


def _answer(body: SpeechRequest, bundle: Bundle, client: Client) -> Result:
    kind = body.response_format or "mp3"
    if kind not in _MEDIA_TYPES:
        message = f"`response_format` is {kind[:40]!r}. Choose from: {', '.join(_MEDIA_TYPES)}."
        raise ApiError(400, message, "response_format", "unsupported_value")
    said: list[Utterance] = []
    try:
        utterances = bundle.stream_speech(body.input, **body.options())
    except OptionError as error:
        raise ApiError(400, str(error), "voice" if error.option == "speaker" else error.option) from None

    def clips() -> Iterator[Any]:
        for utterance in utterances:
            said.append(utterance)
            yield utterance.audio

    # A WAV that is sent in pieces cannot state its length, so that has to be asked for.
    if kind == "pcm" or (kind == "wav" and body.stream_format):
        pieces = stream_sound(clips(), bundle.sample_rate, kind)
    else:
        whole = encode_sound(np.concatenate(list(clips())), bundle.sample_rate, kind)
        if body.stream_format != "sse":
            return Response(whole, media_type=_MEDIA_TYPES[kind])
        pieces = iter([whole])
    return _events(pieces, said) if body.stream_format == "sse" else ByteStream(_MEDIA_TYPES[kind], pieces)


ROUTES = [queued_route("/v1/audio/speech", json_body(SpeechRequest), _answer, "input")]
