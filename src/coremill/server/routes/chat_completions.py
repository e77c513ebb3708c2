"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Any

from coremill import Bundle, Delta
from coremill.server.bodies import json_body
from coremill.server.chatting import ChatRequest, chat_replies, logprob_entry
from coremill.server.generating import (
    FINISH_REASONS,
    Usage,
)
from coremill.server.queueing import Result, queued_route
from coremill.server.responses import ApiError, encoded
from coremill.server.service import Client

_FIELDS = {"json_schema": "response_format", "template_vars": "chat_template_kwargs"}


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


def _logprobs(deltas: list[Delta]) -> dict[str, Any]:
    tokens = (d.logprob for d in deltas if d.logprob and d.stop_reason not in ("eos", "tool_calls"))
    return {"content": list(map(logprob_entry, tokens)), "refusal": None}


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


def _chunks(body: ChatRequest, bundle: Bundle, client: Client) -> Iterator[dict[str, Any]]:
    head, usage = body.head("chatcmpl", "chat.completion.chunk"), Usage()
    for index, reply in enumerate(chat_replies(body, bundle, client, usage, _FIELDS)):
        yield head | {"choices": [_choice(body, index, [], delta={"role": "assistant", "content": ""})]}
        calls = 0
        for delta in reply:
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
    if body.stream:
        return _chunks(body, bundle, client)
    choices, usage = [], Usage()
    for index, reply in enumerate(chat_replies(body, bundle, client, usage, _FIELDS)):
        deltas = list(reply)
        said = _said(deltas)
        message = {"role": "assistant", "content": None if "tool_calls" in said else "", "refusal": None}
        choices.append(encoded(_choice(body, index, deltas, message=message | said)))
    return usage.closing(body.head("chatcmpl", "chat.completion"), choices)


ROUTES = [
    queued_route(
        "/v1/chat/completions", json_body(ChatRequest), _answer, "messages", lambda body: body.stream
    )
]
