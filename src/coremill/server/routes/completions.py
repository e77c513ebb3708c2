"""POST /v1/completions"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Annotated, Any

import msgspec

from coremill import Bundle, ContextFullError, Logprob
from coremill.server.bodies import json_body
from coremill.server.generating import (
    FINISH_REASONS,
    MOST_CHOICES,
    Alternatives,
    TextRequest,
    Usage,
    check_answer_size,
    follow,
    started,
)
from coremill.server.queueing import Result, queued_route
from coremill.server.responses import ApiError, encoded
from coremill.server.service import Client

_Id = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class CompletionRequest(TextRequest, kw_only=True):
    """The body of a completion request."""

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


def _prompts(body: CompletionRequest, bundle: Bundle) -> list[tuple[Any, list[int]]]:
    """Return each prompt with its ids, once all of them are known to fit."""
    is_one = isinstance(body.prompt, str) or all(isinstance(item, int) for item in body.prompt)
    prompts: list[Any] = [body.prompt] if is_one else list(body.prompt)
    count = body.n or 1
    if len(prompts) * count > MOST_CHOICES:
        raise ApiError(400, f"`prompt` and `n` ask for more than {MOST_CHOICES} choices.", "prompt")
    checked, tokens = [], 0
    for prompt in prompts:
        is_too_long = isinstance(prompt, list) and len(prompt) > bundle.context
        ids = prompt if is_too_long else bundle.encode(prompt, raw=True)
        if not ids:
            raise ApiError(400, "`prompt` is empty.", "prompt")
        if len(ids) > bundle.context:
            raise ContextFullError(f"The prompt has {len(ids)} tokens, but the context is {bundle.context}.")
        room = bundle.context - len(ids) + 1
        tokens += len(ids) if body.echo else 0
        tokens += room if body.max_tokens is None else min(body.max_tokens, room)
        checked.append((prompt, ids))
    check_answer_size(count * tokens, body.logprobs, "logprobs")
    return checked


def _stretches(
    body: CompletionRequest, bundle: Bundle, client: Client, usage: Usage
) -> Iterator[tuple[int, _Stretch]]:
    count = body.n or 1
    for number, (prompt, ids) in enumerate(_prompts(body, bundle)):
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
                index = number * count + choice
                yield index, echo
                for delta in follow(reply, client, {}):
                    tokens: list[Logprob | str] = [delta.logprob] if delta.logprob else []
                    yield index, _Stretch(delta.text, tokens, FINISH_REASONS[delta.stop_reason])
            usage.add(reply.result(), choice)


def _name(token: Logprob | str) -> str:
    """Return a token's text. Part of a character is spelled in bytes, as OpenAI does, to tell such tokens apart."""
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
    """Formats choices, and tracks each one's text offset across chunks."""

    def __init__(self, body: CompletionRequest) -> None:
        self._has_logprobs = body.logprobs is not None
        self._offsets: dict[int, int] = defaultdict(int)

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
    usage, choices = Usage(), _Choices(body)
    by_choice = groupby(_stretches(body, bundle, client, usage), itemgetter(0))
    written = [encoded(choices.of(index, [stretch for _, stretch in run])) for index, run in by_choice]
    return usage.closing(body.head("cmpl", "text_completion"), written)


ROUTES = [queued_route("/v1/completions", json_body(CompletionRequest), _answer, "prompt")]
