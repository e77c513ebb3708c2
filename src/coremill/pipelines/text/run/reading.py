"""Sort a reply's text, as it comes, into thinking, answer and tool calls, and end it at a stop string."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from coremill.pipelines.text.run.dialects import Dialect, FunctionCall, Schemas

ToolCall = dict[str, Any]  # in OpenAI's shape


@dataclass
class ReplyParts:
    """What some more text adds to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def _before_partial(text: str, marks: Sequence[str]) -> int:
    """Return the length of `text` without an ending that may grow into one of the `marks`."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))


class ReplyReader:
    """Parses one reply. It holds back whatever may yet turn out to be a mark or a stop string.

    The result does not depend on how the text is cut into pieces. Stop strings apply to the answer alone.
    `salt` goes into the calls' ids.
    """

    def __init__(
        self,
        dialect: Dialect | None = None,
        schemas: Schemas | None = None,
        stop: Sequence[str] = (),
        is_thinking: bool = False,
        salt: str = "",
    ) -> None:
        self._dialect = dialect or Dialect()
        self._schemas = schemas or {}
        self._stop = stop
        self._ids = hashlib.sha256(salt.encode())
        self.marks = self._dialect.marks
        self.stopped = False
        self._call_starts = list(filter(None, self._dialect.calls.starts)) if self._dialect.calls else []
        self._state: Callable[[], bool] = self._in_thinking if is_thinking else self._at_start
        self._unread = ""
        self._unsent = ""  # of the answer, as it may start a stop string
        self._searched = 0  # how much of an unread call holds no closing mark that ends it
        self._follows_mark = is_thinking  # white space after a mark belongs to the mark
        self._has_answered = self._follows_call = self._is_last = self._is_cut = False
        self._parts = ReplyParts()

    def read(self, text: str, is_last: bool, is_cut: bool = False) -> ReplyParts:
        """Take the next piece. `is_cut` says that the reply ends here without the model having ended it."""
        self._unread += text
        self._is_last = is_last
        self._is_cut = is_cut
        self._parts = ReplyParts()
        while not self.stopped:
            if self._follows_mark:
                self._unread = self._unread.lstrip()
                self._follows_mark = not self._unread
            if not self._state():
                break
        if is_last and not self.stopped:
            self._parts.text += self._unsent
            self._unsent = ""
        return self._parts

    def _move(self, state: Callable[[], bool], mark: str = "") -> bool:
        """Go to `state`, past the `mark` that comes next."""
        self._state = state
        if mark:
            self._unread = self._unread.lstrip().removeprefix(mark)
            self._follows_mark = True
        return True

    def _take_until(self, marks: Sequence[str]) -> tuple[str, str | None]:
        """Return the text that surely comes before any of the `marks`, and the mark if one has come.

        White space that leads up to a mark stays unread.
        """
        found = [(at, mark) for mark in marks if (at := self._unread.find(mark)) >= 0]
        end, mark = min(found) if found else (_before_partial(self._unread, marks), None)
        taken = self._unread[:end].rstrip() if mark or (marks and not self._is_last) else self._unread
        self._unread = self._unread[len(taken) :]
        return taken, mark

    def _say(self, text: str) -> None:
        if not text or self.stopped:
            return
        self._unsent += "\n" * (self._has_answered and self._follows_call) + text
        self._has_answered = True
        self._follows_call = False
        found = [at for stop in self._stop if (at := self._unsent.find(stop)) >= 0]
        self.stopped = bool(found)
        end = min(found) if found else _before_partial(self._unsent, self._stop)
        self._parts.text += self._unsent[:end]
        self._unsent = self._unsent[end:]

    def _add_calls(self, calls: list[FunctionCall]) -> None:
        for call in () if self.stopped else calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            self._ids.update(repr(function).encode())
            id = self._ids.hexdigest()[:9]  # Mistral's templates take only nine letters and digits
            self._parts.tool_calls.append({"id": id, "type": "function", "function": function})
            self._follows_call = True

    # Each state reads what it can of the unread text, and says whether it has handed over to another.

    def _at_start(self) -> bool:
        if thinking := self._dialect.thinking:
            text = self._unread.lstrip()
            opening = thinking.opening + thinking.label
            if text.startswith(opening):
                return self._move(self._in_thinking, opening)
            if opening.startswith(text) and not self._is_last:
                return False
        return self._move(self._in_answer)

    def _in_thinking(self) -> bool:
        assert self._dialect.thinking
        closing = self._dialect.thinking.closing
        # A call that the thinking goes on past was only thought about, so it waits for the reply's end.
        is_closed = closing in self._unread
        thought, mark = self._take_until([closing] if is_closed else [closing, *self._call_starts])
        self._parts.reasoning += thought
        if is_closed:
            return self._move(self._in_answer, closing)
        if mark and self._is_last:
            self._end_thinking_with_calls()
        return False

    def _end_thinking_with_calls(self) -> None:
        """Take the calls that end a reply whose thinking was never closed."""
        assert self._dialect.calls
        text = self._unread
        self._unread = ""
        calls: list[FunctionCall] = []
        spans = [] if self._is_cut else self._dialect.calls.find_all(text, self._schemas, False)
        for span in reversed(spans):
            if text[span.end :].strip():
                break
            text = text[: span.start].rstrip()
            calls[:0] = span.calls
        self._parts.reasoning += text
        self._add_calls(calls)

    def _in_answer(self) -> bool:
        calls, thinking = self._dialect.calls, self._dialect.thinking
        if calls and not calls.opening and not self._has_answered:
            if self._unread.lstrip().startswith(("{", "[")):
                return self._move(self._in_call)
            if not (self._unread.strip() or self._is_last):
                return False
        strays = [thinking.opening, thinking.closing] if thinking and thinking.recurs else []
        text, mark = self._take_until([*self._call_starts, *strays])
        self._say(text)
        if mark is None:
            return False
        if mark not in strays:
            return self._move(self._in_call)
        return self._move(self._after_stray_opening if mark == strays[0] else self._in_answer, mark)

    def _after_stray_opening(self) -> bool:
        assert self._dialect.thinking
        label = self._dialect.thinking.label
        if self._unread.startswith(label):
            return self._move(self._in_thinking, label)
        return (self._is_last or not label.startswith(self._unread)) and self._move(self._in_answer)

    def _in_call(self) -> bool:
        form = self._dialect.calls
        assert form
        # An argument may spell the closing mark, so each one is tried.
        while form.closing and (at := self._unread.find(form.closing, self._searched)) >= 0:
            self._searched = end = at + len(form.closing)
            span = form.read_at(self._unread[:end], 0, self._schemas)
            if span and span.end == end:
                self._add_calls(span.calls)
                self._unread = self._unread[end:]
                self._searched = 0
                self._follows_mark = True
                return self._move(self._in_answer)
        if self._is_last:  # what is no call stays text
            text = self._unread
            self._unread = ""
            done = 0
            for span in form.find_all(text, self._schemas, self._is_cut):
                self._say(text[done : span.start].rstrip())
                self._add_calls(span.calls)
                done = len(text) - len(text[span.end :].lstrip())
            self._say(text[done:])
        return False
