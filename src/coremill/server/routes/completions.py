"""POST /v1/completions"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from coremill import Bundle, Logprob
from coremill.server.bodies import json_body
from coremill.server.errors import ApiError
from coremill.server.generating import (
    FINISH_REASONS,
    MOST_CHOICES,
    Alternatives,
    TextRequest,
    Usage,
    follow,
    started,
)
from coremill.server.queueing import Client, Result, queued_route

_Id = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class CompletionRequest(TextRequest, kw_only=True):
    prompt: str | Annotated[list[str | _Id | list[_Id]], msgspec.Meta(min_length=1)]
    max_tokens: _Id | None = 16
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: Annotated[int, msgspec.Meta(ge=1, le=1)] | None = None
    suffix: str | None = None


@dataclass
class _Stretch:
    """Part of one choice. A prompt's first token has no logprob, so it is only its text."""

    text: str = ""
    tokens: list[Logprob | str] = field(default_factory=list)
    finish_reason: str | None = None


def _prompts(body: CompletionRequest) -> list[Any]:
    is_one = isinstance(body.prompt, str) or all(isinstance(item, int) for item in body.prompt)
    prompts = [body.prompt] if is_one else list(body.prompt)
    if len(prompts) * (body.n or 1) > MOST_CHOICES:
        raise ApiError(400, f"`prompt` and `n` ask for more than {MOST_CHOICES} choices.", "prompt")
    return prompts


def _stretches(
    body: CompletionRequest, bundle: Bundle, client: Client, usage: Usage
) -> Iterator[tuple[int, _Stretch]]:
    count = body.n or 1
    for number, prompt in enumerate(_prompts(body)):
        if not (ids := bundle.encode(prompt, raw=True)):
            raise ApiError(400, "`prompt` is empty.", "prompt")
        echo = _Stretch()
        if body.echo:
            echo.text = prompt if isinstance(prompt, str) else bundle.decode(ids)
            if body.logprobs is not None:
                echo.tokens = [bundle.decode(ids[:1]), *bundle.logprobs(ids, body.logprobs)]
        if body.max_tokens == 0:
            usage.add_prompt(len(ids))
            echo.finish_reason = "length"
            yield from ((number * count + choice, echo) for choice in range(count))
            continue
        for choice in range(count):
            options = {"max_tokens": body.max_tokens, "logprobs": body.logprobs, **body.sampling(choice)}
            with started(bundle, ids, options, {}) as reply:
                yield (index := number * count + choice), echo
                for delta in follow(reply, client):
                    tokens: list[Logprob | str] = [delta.logprob] if delta.logprob else []
                    yield index, _Stretch(delta.text, tokens, FINISH_REASONS[delta.stop_reason])
            usage.add(reply.result(), choice)


def _name(token: Logprob | str) -> str:
    """Parts of characters would all read the same, so they are spelled as OpenAI spells them."""
    if isinstance(token, str):
        return token
    is_whole = token.text.encode() == bytes(token.bytes)
    return token.text if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _rivals(token: Logprob) -> dict[str, float]:
    rivals: dict[str, float] = {}
    for each in (*token.top, token):
        rivals.setdefault(_name(each), each.logprob)
    return rivals


class _Choices:
    """Writes choices, and keeps count of where each one's tokens have got to."""

    def __init__(self, body: CompletionRequest) -> None:
        self._has_logprobs, self._offsets = body.logprobs is not None, defaultdict[int, int](int)

    def of(self, index: int, stretches: list[_Stretch]) -> dict[str, Any]:
        tokens = [token for stretch in stretches for token in stretch.tokens]
        lengths = (len(token if isinstance(token, str) else token.text) for token in tokens)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        logprobs = {
            "tokens": list(map(_name, tokens)),
            "token_logprobs": [None if isinstance(token, str) else token.logprob for token in tokens],
            "top_logprobs": [None if isinstance(token, str) else _rivals(token) for token in tokens],
            "text_offset": offsets,
        }
        return {
            "index": index,
            "text": "".join(stretch.text for stretch in stretches),
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": stretches[-1].finish_reason,
        }


def _chunks(body: CompletionRequest, bundle: Bundle, client: Client) -> Iterator[dict[str, Any]]:
    head, usage, choices = body.head("cmpl", "text_completion"), Usage(), _Choices(body)
    for index, stretch in _stretches(body, bundle, client, usage):
        if stretch != _Stretch():
            yield head | {"choices": [choices.of(index, [stretch])]}
    if body.streams_usage:
        yield usage.closing(head)


def _answer(body: CompletionRequest, bundle: Bundle, client: Client) -> Result:
    body.refuse("suffix")
    if body.stream:
        return _chunks(body, bundle, client)
    by_choice, usage, choices = defaultdict[int, list[_Stretch]](list), Usage(), _Choices(body)
    for index, stretch in _stretches(body, bundle, client, usage):
        by_choice[index].append(stretch)
    return usage.closing(
        body.head("cmpl", "text_completion"), [choices.of(*each) for each in by_choice.items()]
    )


ROUTES = [queued_route("/v1/completions", json_body(CompletionRequest), _answer, "prompt")]
