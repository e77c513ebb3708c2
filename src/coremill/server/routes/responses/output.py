"""Write a reply as the events of the Responses API. The last one holds the whole response."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from coremill import Delta
from coremill.server.chatting import logprob_entry
from coremill.server.generating import FINISH_REASONS, Usage
from coremill.server.responses import ApiError, Events
from coremill.server.routes.responses.request import ResponseRequest

Event = dict[str, Any]


class NamedEvents(Events):
    """Encodes events with their names and sequence numbers. No mark follows the last."""

    ending = b""

    def __init__(self) -> None:
        self._numbers = count()

    def encode(self, value: Event) -> bytes:
        """Encode the next event."""
        numbered = value | {"sequence_number": next(self._numbers)}
        return f"event: {value['type']}\n".encode() + super().encode(numbered)

    def failure(self, error: ApiError) -> bytes:
        """Encode an `error` event. It repeats its fields under `error`, as only that makes OpenAI's client raise."""
        body = error.body()
        return self.encode(body["error"] | body | {"type": "error"})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _event(name: str, /, **fields: Any) -> Event:
    return {"type": f"response.{name}", **fields}


@dataclass
class _OpenItem:
    """A message or reasoning item that is being written. `kind` is the type of its one part."""

    kind: str
    id: str
    index: int
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)

    @property
    def is_message(self) -> bool:
        return self.kind == "output_text"

    def event(self, name: str, **fields: Any) -> Event:
        return _event(name, item_id=self.id, output_index=self.index, content_index=0, **fields)

    def scored(self, logprobs: list[Any]) -> dict[str, Any]:
        return {"logprobs": list(logprobs)} if self.is_message else {}

    def part(self) -> dict[str, Any]:
        notes: dict[str, Any] = {"annotations": []} if self.is_message else {}
        return {"type": self.kind, "text": "".join(self.pieces), **notes, **self.scored(self.logprobs)}

    def item(self, status: str, content: list[Any]) -> dict[str, Any]:
        own = (
            {"type": "message", "role": "assistant"}
            if self.is_message
            else {"type": "reasoning", "summary": []}
        )
        return {"id": self.id, **own, "status": status, "content": content}


class ResponseWriter:
    """Turns the deltas of one reply into events."""

    def __init__(self, body: ResponseRequest) -> None:
        self._head = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": None,
            "reasoning": body.reasoning,
            "store": False,
            "temperature": body.temperature,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": body.top_p,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._output: list[dict[str, Any]] = []
        self._open: _OpenItem | None = None
        self._held: list[Delta] = []  # tokens that have shown nothing yet, and count with what follows them
        self._reasoning_tokens = 0
        self._is_cut = False

    def start(self) -> Iterator[Event]:
        """Yield the events that come before any output."""
        for name in ("created", "in_progress"):
            yield _event(name, response=self._head | {"status": "in_progress", "output": []})

    def _close(self, status: str = "completed") -> Iterator[Event]:
        if not (own := self._open):
            return
        self._open = None
        part = own.part()
        self._output.append(own.item(status, [part]))
        yield own.event(f"{own.kind}.done", text=part["text"], **own.scored(own.logprobs))
        yield own.event("content_part.done", part=part)
        yield _event("output_item.done", output_index=own.index, item=self._output[-1])

    def _write(self, kind: str, prefix: str, text: str) -> Iterator[Event]:
        if not (self._open and self._open.kind == kind):
            yield from self._close()
            self._open = own = _OpenItem(kind, _new_id(prefix), len(self._output))
            yield _event("output_item.added", output_index=own.index, item=own.item("in_progress", []))
            yield own.event("content_part.added", part=own.part())
        own = self._open
        tokens = (each.logprob for each in self._held if each.stop_reason not in ("eos", "tool_calls"))
        logprobs = [logprob_entry(token) for token in tokens if token and own.is_message]
        own.pieces.append(text)
        own.logprobs += logprobs
        self._held = []
        if text:
            yield own.event(f"{kind}.delta", delta=text, **own.scored(logprobs))

    def _call(self, call: dict[str, Any]) -> Iterator[Event]:
        yield from self._close()
        index, arguments = len(self._output), call["function"]["arguments"]
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], **call["function"]}
        self._output.append(item | {"status": "completed"})
        self._held = []
        place = {"item_id": item["id"], "output_index": index}
        yield _event(
            "output_item.added", output_index=index, item=item | {"status": "in_progress", "arguments": ""}
        )
        yield _event("function_call_arguments.delta", **place, delta=arguments)
        yield _event("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
        yield _event("output_item.done", output_index=index, item=self._output[-1])

    def add(self, delta: Delta) -> Iterator[Event]:
        """Yield the events for one token."""
        self._held.append(delta)
        self._is_cut = FINISH_REASONS[delta.stop_reason] == "length"
        if delta.reasoning:
            self._reasoning_tokens += len(self._held)
            yield from self._write("reasoning_text", "rs", delta.reasoning)
        if delta.text:
            yield from self._write("output_text", "msg", delta.text)
        for call in delta.tool_calls:
            yield from self._call(call)

    def finish(self, usage: Usage) -> Iterator[Event]:
        """Yield the last events. A reply that ended with no answer and no call has an empty message."""
        status = "incomplete" if self._is_cut else "completed"
        is_silent = all(item["type"] == "reasoning" for item in self._output)
        if is_silent and not (self._is_cut and self._open):
            yield from self._write("output_text", "msg", "")
        yield from self._close(status)
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt + usage.completion,
        }
        details = {"reason": "max_output_tokens"} if self._is_cut else None
        ending = {"status": status, "incomplete_details": details, "output": self._output, "usage": counts}
        yield _event(status, response=self._head | ending)
