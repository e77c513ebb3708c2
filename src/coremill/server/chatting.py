"""Answer a chat request. Chat completions and responses differ only in the shapes that they give it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from coremill import Bundle, Delta, Logprob, TextStream
from coremill.server.generating import Alternatives, TextRequest, Usage, check_answer_size, follow, started
from coremill.server.responses import ApiError
from coremill.server.service import Client

TokenLimit = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


class NamedSchema(msgspec.Struct):
    """The `json_schema` of a response format."""

    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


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
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None


def _schema(asked: ResponseFormat | None) -> dict[str, Any] | None:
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


def logprob_entry(token: Logprob) -> dict[str, Any]:
    """Return a token's log-probability and its alternatives, in OpenAI's shape."""

    def entry(each: Logprob) -> dict[str, Any]:
        return {"token": each.text, "logprob": each.logprob, "bytes": each.bytes}

    return entry(token) | {"top_logprobs": list(map(entry, token.top))}


def chat_replies(
    body: ChatRequest, bundle: Bundle, client: Client, usage: Usage, fields: Mapping[str, str]
) -> Iterator[Iterator[Delta]]:
    """Yield the deltas of each choice, once its prompt is read. `fields` has the request's names for options."""
    options = _options(body)
    longest = min(options["max_tokens"] or bundle.context, bundle.context)
    check_answer_size((body.n or 1) * longest, options["logprobs"], "top_logprobs")

    def deltas(reply: TextStream) -> Iterator[Delta]:
        for delta in follow(reply, client, fields):
            if delta.tool_calls and body.parallel_tool_calls is False:
                reply.cancel()
                delta = replace(delta, tool_calls=delta.tool_calls[:1], stop_reason="tool_calls")
            yield delta

    for index in range(body.n or 1):
        with started(bundle, body.messages, options | body.sampling(index), fields) as reply:
            yield deltas(reply)
        usage.add(reply.result(), index)
