"""Print generated text, and its speed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from coremill.cli.console import note, note_thinking, say, say_json, say_text

if TYPE_CHECKING:
    from coremill import Generation, TextStream

_STOPS = {
    "eos": "the model ended its reply",
    "max_tokens": "stopped at the token limit",
    "stop": "stopped at a stop string",
    "tool_calls": "the model called a tool",
    "cancelled": "cancelled",
    "context": "stopped as the context is full; convert with a larger --context for more",
}


def say_streaming(pieces: Iterable[str]) -> None:
    """Print pieces of text as they come, and then a newline."""
    for piece in pieces:
        say_text(piece)
    say()


def say_reply(reply: TextStream) -> None:
    """Print a reply as it comes. Thinking goes to standard error, and each tool call is a line of JSON."""
    is_thinking = False
    for delta in reply.deltas():
        if delta.reasoning:
            note_thinking(delta.reasoning)
            is_thinking = True
        if is_thinking and (delta.text or delta.stop_reason):
            note("")
            is_thinking = False
        say_text(delta.text)
    result = reply.result()
    if result.text or not result.tool_calls:
        say()
    for call in result.tool_calls:
        say_json(call)


def note_speed(result: Generation) -> None:
    """Print a reply's token counts, speed and stop reason on standard error."""
    count = len(result.tokens)
    speed = f" at {(count - 1) / result.decode_seconds:.1f}/s" if result.decode_seconds else ""
    steps = f" in {result.steps} steps" if result.steps < count else ""
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    note(
        f"[{result.engine}: {result.prompt_tokens} prompt tokens{cached} in {result.prompt_seconds:.2f} s, "
        f"{count} new{steps}{speed}; {_STOPS[result.stop_reason]}]"
    )
