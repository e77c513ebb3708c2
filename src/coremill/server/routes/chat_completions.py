"""POST /v1/chat/completions"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from coremill import Bundle, Delta, Logprob, TextStream
from coremill.server.bodies import json_body
from coremill.server.generating import (
    FINISH_REASONS,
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

_Limit = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
_FIELDS = {"json_schema": "response_format", "template_vars": "chat_template_kwargs"}


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _Function(msgspec.Struct):
    name: str


class _NamedTool(msgspec.Struct):
    function: _Function


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class ChatRequest(TextRequest, kw_only=True):
    """The body of a chat completion request."""

    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    response_format: _ResponseFormat | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None


def _read_parts(messages: list[dict[str, Any]]) -> None:
    """Turn an assistant's refusals into text. Refuse parts of the type "image", which may name a server's file."""
    for number, message in enumerate(messages):
        content = message.get("content")
        for index, part in enumerate(content if isinstance(content, list) else ()):
            if not isinstance(part, dict):
                continue
            if part.get("type") == "refusal" and message.get("role") == "assistant":
                part.update(type="text", text=part.pop("refusal", None))
            if part.get("type") not in ("text", "image_url"):
                field = f"messages[{number}].content[{index}].type"
                raise ApiError(400, f'`{field}` must be "text" or "image_url".', field)


def _schema(asked: _ResponseFormat | None) -> dict[str, Any] | None:
    if asked is None or asked.type == "text":
        return None
    if asked.type == "json_object":
        return {"type": "object"}
    if asked.json_schema is None:
        raise ApiError(400, "`response_format` lacks its json_schema.", "response_format.json_schema")
    return {"type": "object"} if asked.json_schema.schema is None else asked.json_schema.schema


def _tools(body: ChatRequest) -> dict[str, Any]:
    """Return the options `tools` and `tool_choice`. With `allowed_tools`, the model is shown only those."""
    choice = body.tool_choice
    if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
        return {"tools": body.tools, "tool_choice": choice}
    field = "tool_choice.allowed_tools"
    try:
        allowed = msgspec.convert(choice.get("allowed_tools"), _AllowedTools)
        offered = [tool.function.name for tool in msgspec.convert(body.tools or [], list[_NamedTool])]
    except msgspec.ValidationError as error:
        raise ApiError(400, f"`{field}` needs a mode, and functions of `tools`: {error}.", field) from None
    names = {tool.function.name for tool in allowed.tools}
    if unknown := names - {*offered}:
        raise ApiError(400, f"`{field}` names {min(unknown)[:200]!r}, which is not in `tools`.", field)
    kept = [tool for tool, name in zip(body.tools or [], offered, strict=True) if name in names]
    return {"tools": kept or None, "tool_choice": allowed.mode}


def _options(body: ChatRequest) -> dict[str, Any]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    thinking = {"enable_thinking": body.reasoning_effort != "none"} if body.reasoning_effort else {}
    return {
        "max_tokens": body.max_completion_tokens or body.max_tokens,
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        "json_schema": _schema(body.response_format),
        **_tools(body),
        "template_vars": thinking | (body.chat_template_kwargs or {}),
    }


def _logprobs(deltas: list[Delta]) -> dict[str, Any]:
    def entry(token: Logprob) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": token.bytes}

    tokens = (d.logprob for d in deltas if d.logprob and d.stop_reason not in ("eos", "tool_calls"))
    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def _deltas(body: ChatRequest, reply: TextStream, client: Client) -> Iterator[Delta]:
    for delta in follow(reply, client, _FIELDS):
        if delta.tool_calls and body.parallel_tool_calls is False:
            reply.cancel()
            delta = replace(delta, tool_calls=delta.tool_calls[:1], stop_reason="tool_calls")
        yield delta


def _said(deltas: list[Delta]) -> dict[str, Any]:
    said = {
        "content": "".join(delta.text for delta in deltas),
        "reasoning_content": "".join(delta.reasoning for delta in deltas),
        "tool_calls": [call for delta in deltas for call in delta.tool_calls],
    }
    return {key: value for key, value in said.items() if value}


def _choice(body: ChatRequest, index: int, deltas: list[Delta], **said: Any) -> dict[str, Any]:
    logprobs = _logprobs(deltas) if body.logprobs and deltas else None
    reason = FINISH_REASONS[deltas[-1].stop_reason if deltas else None]
    return {"index": index, **said, "logprobs": logprobs, "finish_reason": reason}


def _replies(body: ChatRequest, bundle: Bundle, usage: Usage) -> Iterator[tuple[int, TextStream]]:
    for index in range(body.n or 1):
        with started(bundle, body.messages, _options(body) | body.sampling(index), _FIELDS) as reply:
            yield index, reply
        usage.add(reply.result(), index)


def _chunks(body: ChatRequest, bundle: Bundle, client: Client) -> Iterator[dict[str, Any]]:
    head, usage = body.head("chatcmpl", "chat.completion.chunk"), Usage()
    for index, reply in _replies(body, bundle, usage):
        yield head | {"choices": [_choice(body, index, [], delta={"role": "assistant", "content": ""})]}
        calls = 0
        for delta in _deltas(body, reply, client):
            said = _said([delta])
            if said or delta.logprob or delta.stop_reason:
                if delta.tool_calls:
                    said["tool_calls"] = [{"index": n, **c} for n, c in enumerate(delta.tool_calls, calls)]
                    calls += len(delta.tool_calls)
                yield head | {"choices": [_choice(body, index, [delta], delta=said)]}
    if body.streams_usage:
        yield usage.closing(head)


def _answer(body: ChatRequest, bundle: Bundle, client: Client) -> Result:
    body.refuse("functions", "audio", "web_search_options")
    _read_parts(body.messages)
    longest = min(body.max_completion_tokens or body.max_tokens or bundle.context, bundle.context)
    check_answer_size((body.n or 1) * longest, _options(body)["logprobs"], "top_logprobs")
    if body.stream:
        return _chunks(body, bundle, client)
    choices, usage = [], Usage()
    for index, reply in _replies(body, bundle, usage):
        deltas = list(_deltas(body, reply, client))
        said = _said(deltas)
        message = {"role": "assistant", "content": None if "tool_calls" in said else "", "refusal": None}
        choices.append(encoded(_choice(body, index, deltas, message=message | said)))
    return usage.closing(body.head("chatcmpl", "chat.completion"), choices)


ROUTES = [
    queued_route(
        "/v1/chat/completions", json_body(ChatRequest), _answer, "messages", lambda body: body.stream
    )
]
