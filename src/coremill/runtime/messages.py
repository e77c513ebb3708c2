"""Check messages and tools in OpenAI's shape, and put them in the form that chat templates read."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from coremill.errors import OptionError
from coremill.runtime.chat_template import Message
from coremill.utils.keywords import json_value, option_error

Tool = Mapping[str, Any]

MAX_MESSAGES = 1 << 14
_ROLES = ("system", "developer", "user", "assistant", "tool")


def text_part(text: str) -> dict[str, Any]:
    """Return `text` as a part of a message's content."""
    return {"type": "text", "text": text}


def join_texts(parts: Iterable[dict[str, Any]], separator: str = "") -> list[dict[str, Any]]:
    """Join neighbouring text parts, so that no special token can be spelled across them."""
    joined: list[dict[str, Any]] = []
    for is_text, group in groupby(parts, lambda part: part["type"] == "text"):
        run = list(group)
        joined += (
            [text_part(separator.join(part["text"] for part in run if part["text"]))] if is_text else run
        )
    return joined


def opening(system: str | None) -> list[Message]:
    """Return the start of a conversation: the system message, if there is one."""
    if not isinstance(system, str | None):
        raise option_error("system", "text", system)
    return [] if system is None else [{"role": "system", "content": system}]


def _typed(field: str, value: Any, kind: Any, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise option_error(field, wanted, value)
    return value


def _part(field: str, part: Any) -> dict[str, Any]:
    kind = _typed(field, part, Mapping, "an object with a type").get("type")
    if kind == "text":
        return text_part(_typed(f"{field}.text", part.get("text"), str, "text"))
    if kind == "image" and "image" in part:
        return {"type": "image", "field": f"{field}.image", "image": part["image"]}
    if kind != "image_url":
        raise option_error(f"{field}.type", '"text" or "image_url"', kind)
    url, field = part.get("image_url"), f"{field}.image_url.url"
    url = url.get("url") if isinstance(url, Mapping) else url
    if not (isinstance(url, str) and re.match(r"data:[^,]*;base64,", url, re.IGNORECASE)):
        raise option_error(field, "the image itself, as data:image/png;base64,... (nothing is fetched)", url)
    return {"type": "image", "field": field, "base64": url.partition(",")[2]}


def _parts(field: str, content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = _typed(field, content, list | tuple, "text or a list of parts")
    return join_texts(_part(f"{field}[{index}]", part) for index, part in enumerate(parts))


def _tool_call(field: str, call: Any) -> dict[str, Any]:
    """Check a tool call, and parse its arguments: OpenAI gives JSON text, and templates want the object."""
    function = _typed(field, call, Mapping, "an object").get("function")
    field = f"{field}.function"
    name = _typed(f"{field}.name", _typed(field, function, Mapping, "an object").get("name"), str, "text")
    arguments = function.get("arguments")
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except (ValueError, RecursionError):
        raise option_error(f"{field}.arguments", "a JSON object", arguments) from None
    _typed(f"{field}.arguments", arguments, Mapping, "a JSON object")
    return {**call, "function": {"name": name, "arguments": arguments}}


def _message(field: str, given: Any) -> dict[str, Any]:
    _typed(field, given, Mapping, "an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None and key != "content"}
    role = message.get("role")
    if role not in _ROLES:
        raise option_error(f"{field}.role", f"one of {', '.join(_ROLES)}", role)
    calls = _typed(f"{field}.tool_calls", message.pop("tool_calls", []), list | tuple, "a list")
    if calls:
        message["tool_calls"] = [_tool_call(f"{field}.tool_calls[{n}]", c) for n, c in enumerate(calls)]
    if calls and role != "assistant":
        raise OptionError(f"`{field}` has tool_calls, which only the assistant makes.", f"{field}.tool_calls")
    if "function_call" in message:
        raise OptionError(
            f"`{field}.function_call` is not supported. Use tool_calls.", f"{field}.function_call"
        )
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    content = given.get("content")
    if role == "assistant" and content is None:
        content = message.pop("refusal", "")
    return {"role": role, "content": _parts(f"{field}.content", content), **json_value(field, message)}


def read_messages(messages: Any) -> list[dict[str, Any]]:
    """Check messages, and return them with each one's content as a list of text and image parts."""
    if not (isinstance(messages, list | tuple) and messages):
        raise option_error("messages", "a list of at least one message", messages)
    if len(messages) > MAX_MESSAGES:
        raise OptionError(
            f"There are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}.", "messages"
        )
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def tool_schemas(tools: Any) -> dict[str, dict[str, Any]]:
    """Check tool definitions, and return the JSON schema of each tool's parameters by its name."""
    schemas: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(_typed("tools", json_value("tools", tools), list, "a list")):
        field = f"tools[{index}]"
        if _typed(field, tool, dict, "an object").get("type", "function") != "function":
            raise option_error(f"{field}.type", '"function"', tool["type"])
        field = f"{field}.function"
        function = _typed(field, tool.get("function"), dict, "an object")
        name = function.get("name")
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            raise option_error(f"{field}.name", "made of letters, digits, _, . and -", name)
        _typed(f"{field}.description", function.get("description"), str | None, "text")
        if name in schemas:
            raise OptionError(f"Two tools are named {name}. Rename one.", f"{field}.name")
        parameters = function.get("parameters")
        parameters = {"properties": {}} if parameters in (None, {}) else parameters
        schemas[name] = {"type": "object", **_typed(f"{field}.parameters", parameters, dict, "a JSON schema")}
    return schemas
