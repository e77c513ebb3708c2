"""What the routes that generate text have in common."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from coremill import Bundle, BundleChangedError, CoremillError, Delta, Generation, OptionError, TextStream
from coremill.errors import warn
from coremill.server.bodies import ModelRequest
from coremill.server.responses import ApiError
from coremill.server.service import Client

MOST_CHOICES = 128
MOST_LOGPROBS = 3_000_000
FINISH_REASONS = {
    None: None,
    "eos": "stop",
    "stop": "stop",
    "tool_calls": "tool_calls",
    "max_tokens": "length",
    "context": "length",
}
Alternatives = Annotated[int, Meta(ge=0, le=20)]
_PASSED_ON = ("stop", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")


class StreamOptions(msgspec.Struct):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None


class TextRequest(ModelRequest, kw_only=True):
    """The fields that chat and completion requests share."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    # These are not OpenAI's.
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # other servers take 0 and -1 as no limit
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: float | None = None
    model_defaults: bool = False

    def refuse(self, *fields: str) -> None:
        """Refuse the request if it sets any of these unsupported fields."""
        for field in fields:
            if getattr(self, field):
                raise ApiError(400, f"`{field}` is not supported.", field, "unsupported_parameter")

    def sampling(self, choice: int) -> dict[str, Any]:
        """Return the sampling options for one of the `n` choices, each of which gets its own seed."""
        options = {name: getattr(self, name) for name in (*_PASSED_ON, "temperature", "model_defaults")}
        if self.temperature or self.model_defaults:  # clients send these even where they do nothing
            top_k = None if self.top_k is None else self.top_k if self.top_k > 0 else 1 << 31
            options |= {"top_k": top_k, "top_p": 1e-9 if self.top_p == 0 else self.top_p, "min_p": self.min_p}
        return options | {"seed": None if self.seed is None else (self.seed + choice) % (1 << 64)}

    def head(self, prefix: str, kind: str) -> dict[str, Any]:
        """Return the keys that every answer and chunk starts with."""
        id = f"{prefix}-{uuid.uuid4().hex}"
        head = {"id": id, "object": kind, "created": int(time.time()), "model": self.model}
        return head | ({"usage": None} if self.streams_usage else {})

    @property
    def streams_usage(self) -> bool:
        """Whether the client asked for a last chunk with the token counts."""
        return bool(self.stream_options and self.stream_options.include_usage)


@contextmanager
def started(
    bundle: Bundle, prompt: Any, options: Mapping[str, Any], fields: Mapping[str, str]
) -> Iterator[TextStream]:
    """Start a reply, and cancel it on leaving. `fields` has the request's names for options."""
    try:
        reply = bundle.stream(prompt, **options)
    except OptionError as error:
        raise ApiError.renamed(error, fields) from None
    try:
        yield reply
    finally:
        reply.cancel()  # keeps its cache for the next request, also when the client has left


def follow(reply: TextStream, client: Client, fields: Mapping[str, str]) -> Iterator[Delta]:
    """Yield the reply's deltas while the client is there. `fields` has the request's names for options."""
    try:
        for delta in reply.deltas():
            if delta.stop_reason == "context":  # some clients never read `finish_reason`
                warn("A reply was cut short, as the context is full. Convert with a larger `context`.")
            yield delta
            client.check()
    except OptionError as error:  # a schema that leads nowhere
        raise ApiError.renamed(error, fields) from None
    except BundleChangedError:
        raise
    except CoremillError as error:  # the request was accepted, so the fault is the model's
        raise ApiError(500, str(error)) from None


def check_answer_size(tokens: int, alternatives: int | None, field: str) -> None:
    """Refuse a request whose answer could hold too many log-probabilities."""
    if alternatives is not None and tokens * (alternatives + 1) > MOST_LOGPROBS:
        message = f"The answer could hold more than {MOST_LOGPROBS:,} log-probabilities, which is the limit."
        raise ApiError(400, f"{message} Lower `n`, `max_tokens` or `{field}`.", field)


class Usage:
    """The token counts of one request."""

    def __init__(self) -> None:
        self.prompt = self.cached = self.completion = 0

    def add_prompt(self, tokens: int, cached: int = 0) -> None:
        """Count a prompt's tokens, of which `cached` were in the KV cache."""
        self.prompt += tokens
        self.cached += cached

    def add(self, reply: Generation, choice: int) -> None:
        """Count a reply's tokens. Its prompt counts only with the first choice."""
        self.completion += len(reply.tokens)
        if not choice:
            self.add_prompt(reply.prompt_tokens, reply.cached_tokens)

    def closing(self, head: Mapping[str, Any], choices: Sequence[Any] = ()) -> dict[str, Any]:
        """Return the whole answer with its usage, or with no choices the last chunk of a stream."""
        usage = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }
        return {**head, "choices": choices, "usage": usage}
