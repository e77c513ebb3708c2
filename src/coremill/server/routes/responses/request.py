"""Read a request of the Responses API as a chat request."""

from typing import Any, Literal, NoReturn

import msgspec

from coremill.server.bodies import converted
from coremill.server.chatting import ChatRequest, NamedSchema, ResponseFormat, TokenLimit
from coremill.server.generating import Alternatives, TextRequest
from coremill.server.responses import ApiError

_NEEDING_STATE = ("previous_response_id", "conversation", "prompt", "background")
_NO_STATE = "this server keeps no state. Send the whole conversation as `input`"
_LOGPROBS = "message.output_text.logprobs"

Parts = str | list[dict[str, Any]]


class _Format(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _TextOptions(msgspec.Struct):
    format: _Format | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponseRequest(TextRequest, kw_only=True):
    """The body of a request for a response."""

    input: Parts = ""
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    text: _TextOptions | None = None
    reasoning: _Reasoning | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None


class _MessageItem(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class _CallItem(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _OutputItem(msgspec.Struct):
    call_id: str
    output: Parts


class _TextPart(msgspec.Struct):
    text: str


class _ReasoningItem(msgspec.Struct):
    content: list[_TextPart] | None = None
    summary: list[_TextPart] | None = None


class _ToolChoice(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


def _refuse(field: str, value: Any, reason: str) -> NoReturn:
    raise ApiError(400, f"`{field}` is {value!r:.80}, but {reason}.", field, "unsupported_value")


class _Transcript:
    """Gathers input items into messages. `fields` has the item's field for each of the messages'."""

    def __init__(self, instructions: str | None) -> None:
        self.messages: list[dict[str, Any]] = []
        self.fields: dict[str, str] = {}
        self._called: dict[str, str] = {}  # each tool's name, by the call's id
        if instructions:
            self._add("instructions", {"role": "system", "content": instructions})

    @property
    def _last(self) -> str:
        return f"messages[{len(self.messages) - 1}]"

    def _add(self, field: str, message: dict[str, Any]) -> dict[str, Any]:
        self.messages.append(message)
        self.fields[self._last] = field
        return message

    def _reply(self, field: str, is_text: bool = False) -> dict[str, Any]:
        """Return the assistant's current message. One turn's reasoning, text and calls are items of their own."""
        last = self.messages[-1] if self.messages else {}
        is_open = last.get("role") == "assistant" and not (
            is_text and last["content"] and not last["tool_calls"]
        )
        return last if is_open else self._add(field, {"role": "assistant", "content": [], "tool_calls": []})

    def _add_parts(self, message: dict[str, Any], field: str, parts: Parts) -> None:
        content = message["content"]
        for index, part in enumerate(
            [{"type": "input_text", "text": parts}] if isinstance(parts, str) else parts
        ):
            own, kind = f"{field}[{index}]", part.get("type")
            place = f"{self._last}.content[{len(content)}]"
            if kind in ("input_text", "output_text", "refusal"):
                key = "refusal" if kind == "refusal" else "text"
                self.fields[f"{place}.text"] = f"{own}.{key}"
                content.append({"type": "text", "text": part.get(key)})
            elif kind != "input_image":
                _refuse(f"{own}.type", kind, "only texts and images are read")
            elif part.get("file_id"):
                _refuse(f"{own}.file_id", part["file_id"], "this server keeps no files. Give `image_url`")
            else:
                self.fields[f"{place}.image_url.url"] = f"{own}.image_url"
                content.append({"type": "image_url", "image_url": part.get("image_url")})

    def add(self, field: str, item: dict[str, Any]) -> None:
        """Add one item of `input`."""
        match kind := item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                said = converted(item, _MessageItem, field)
                if said.role == "assistant":
                    message = self._reply(field, is_text=True)
                else:
                    message = self._add(field, {"role": said.role, "content": []})
                self._add_parts(message, f"{field}.content", said.content)
            case "reasoning":
                thought = converted(item, _ReasoningItem, field)
                if text := "\n\n".join(part.text for part in thought.content or thought.summary or ()):
                    message = self._reply(field, is_text=True)
                    message["reasoning_content"] = message.get("reasoning_content", "") + text
            case "function_call":
                call = converted(item, _CallItem, field)
                calls = self._reply(field)["tool_calls"]
                self.fields[f"{self._last}.tool_calls[{len(calls)}].function.arguments"] = (
                    f"{field}.arguments"
                )
                function = {"name": call.name, "arguments": call.arguments}
                calls.append({"id": call.call_id, "type": "function", "function": function})
                self._called[call.call_id] = call.name
            case "function_call_output":
                result = converted(item, _OutputItem, field)
                if result.call_id not in self._called:
                    _refuse(
                        f"{field}.call_id", result.call_id, f"no earlier item is that call, and {_NO_STATE}"
                    )
                message = {
                    "role": "tool",
                    "tool_call_id": result.call_id,
                    "name": self._called[result.call_id],
                }
                self._add_parts(self._add(field, message | {"content": []}), f"{field}.output", result.output)
            case "item_reference":
                _refuse(f"{field}.type", kind, _NO_STATE)
            case _:
                _refuse(
                    f"{field}.type",
                    kind,
                    "only messages, reasoning, and functions' calls and outputs are read",
                )


def _function(field: str, tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool, or a choice of one, as chat completions nest it."""
    if tool.get("type") != "function":
        _refuse(f"{field}.type", tool.get("type"), "this server hosts no tools, and takes only functions")
    given = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": "function", "function": given}


def _tool_choice(choice: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _function("tool_choice", choice)
    allowed = converted(choice, _ToolChoice, "tool_choice")
    tools = [_function(f"tool_choice.tools[{index}]", tool) for index, tool in enumerate(allowed.tools)]
    return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}


def as_chat(body: ResponseRequest) -> tuple[ChatRequest, dict[str, str]]:
    """Return the chat request that asks the same, and this request's names for that one's options."""
    for field in _NEEDING_STATE:
        if getattr(body, field):
            raise ApiError(
                400, f"`{field}` is not supported, as {_NO_STATE}.", field, "unsupported_parameter"
            )
    if (body.n or 1) > 1:
        _refuse("n", body.n, "a response has one reply")
    if not (body.input or body.instructions):
        raise ApiError(400, "`input` is missing or empty.", "input")
    transcript = _Transcript(body.instructions)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items if body.input else ()):
        transcript.add(f"input[{index}]", item)
    fields = {"messages": "input", "json_schema": "text.format", "template_vars": "chat_template_kwargs"}
    tools = []
    for index, tool in enumerate(body.tools or ()):
        field = f"tools[{index}]"
        tools.append(_function(field, tool))
        fields |= {
            f"{field}.function.{key}": f"{field}.{key}" for key in ("name", "description", "parameters")
        }
    asked = body.text.format if body.text else None
    if asked and asked.type == "json_schema" and (asked.name is None or asked.schema is None):
        raise ApiError(400, "`text.format` needs a name and a schema.", "text.format")
    chat = ChatRequest(
        **{name: getattr(body, name) for name in TextRequest.__struct_fields__},
        messages=transcript.messages,
        max_tokens=body.max_output_tokens,
        logprobs=bool(body.top_logprobs) or _LOGPROBS in (body.include or ()),
        top_logprobs=body.top_logprobs,
        response_format=ResponseFormat(asked.type, NamedSchema(asked.schema)) if asked else None,
        tools=tools or None,
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    return chat, fields | transcript.fields
