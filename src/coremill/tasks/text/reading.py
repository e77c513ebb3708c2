"""Sort a reply's text, as it comes, into thinking, answer and tool calls, and end it at a stop string."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from coremill.tasks.text.dialects import Dialect, Schemas

ToolCall = dict[str, Any]  # in OpenAI's shape


@dataclass
class Sorted:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def _before_partial(text: str, marks: Sequence[str]) -> int:
    """The length of `text` without an ending that may grow into one of the `marks`."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))


class ReplyReader:
    """Holds back whatever may yet turn out to be a mark or a stop string.

    Thinking can only open the reply. Stop strings apply to the answer alone. `salt` makes the calls' ids.
    """

    def __init__(
        self,
        dialect: Dialect | None = None,
        schemas: Schemas | None = None,
        stop: Sequence[str] = (),
        is_thinking: bool = False,
        salt: str = "",
    ) -> None:
        self._dialect, self._schemas, self._stop = dialect or Dialect(), schemas or {}, stop
        self.marks, self.stopped = self._dialect.marks, False
        self._state: Callable[[bool], bool] = self._in_thinking if is_thinking else self._at_start
        self._waiting = self._answer = ""
        self._trims = is_thinking  # white space after a mark belongs to the mark
        self._has_answered = False
        self._sorted, self._ids = Sorted(), hashlib.sha256(salt.encode())

    def read(self, text: str, is_last: bool) -> Sorted:
        self._waiting, self._sorted = self._waiting + text, Sorted()
        while not self.stopped:
            if self._trims:
                self._waiting = self._waiting.lstrip()
                self._trims = not self._waiting
            if not self._state(is_last):
                break
        if is_last and not self.stopped:
            self._sorted.text, self._answer = self._sorted.text + self._answer, ""
        return self._sorted

    def _move(self, state: Callable[[bool], bool], rest: str, trims: bool = True) -> bool:
        self._state, self._waiting, self._trims = state, rest, trims
        return True

    def _take_until(self, mark: str, is_last: bool) -> str:
        """What surely comes before `mark`, and is not the white space that leads up to it."""
        if (end := self._waiting.find(mark)) < 0 and is_last:
            taken = self._waiting
        else:
            taken = self._waiting[: _before_partial(self._waiting, [mark]) if end < 0 else end].rstrip()
        self._waiting = self._waiting[len(taken) :]
        return taken

    def _say(self, text: str) -> None:
        self._answer += text
        self._has_answered |= bool(text)
        found = [at for stop in self._stop if (at := self._answer.find(stop)) >= 0]
        end, self.stopped = min(found) if found else _before_partial(self._answer, self._stop), bool(found)
        self._sorted.text += self._answer[:end]
        self._answer = self._answer[end:]

    # Each state reads what it can of `_waiting`, and says whether it has handed over to another.

    def _at_start(self, is_last: bool) -> bool:
        if thinking := self._dialect.thinking:
            text, opening = self._waiting.lstrip(), thinking.opening + thinking.label
            if text.startswith(opening):
                return self._move(self._in_thinking, text[len(opening) :])
            if opening.startswith(text) and not is_last:
                return False
        return self._move(self._in_answer, self._waiting, trims=False)

    def _in_thinking(self, is_last: bool) -> bool:
        assert self._dialect.thinking
        closing = self._dialect.thinking.closing
        self._sorted.reasoning += self._take_until(closing, is_last)
        _, found, rest = self._waiting.partition(closing)
        return bool(found) and self._move(self._in_answer, rest)

    def _in_answer(self, is_last: bool) -> bool:
        calls = self._dialect.calls
        if calls and calls.opening:
            self._say(self._take_until(calls.opening, is_last))
            return calls.opening in self._waiting and self._move(self._in_call, self._waiting, trims=False)
        if calls and not self._has_answered:
            if self._waiting.lstrip().startswith("{"):
                return self._move(self._in_call, self._waiting, trims=False)
            if not (self._waiting.strip() or is_last):
                return False
        self._say(self._waiting)
        self._waiting = ""
        return False

    def _in_call(self, is_last: bool) -> bool:
        form = self._dialect.calls
        assert form
        body = self._waiting.lstrip().removeprefix(form.opening)
        # An argument may spell the closing mark, so each one is tried.
        pieces = body.split(form.closing) if form.closing else [body]
        for count in range(1, len(pieces) + is_last):
            if calls := form.parse(form.closing.join(pieces[:count]), self._schemas):
                self._sorted.tool_calls += [self._tool_call(*call) for call in calls]
                return self._move(self._in_answer, form.closing.join(pieces[count:]))
        if is_last:  # it was no call after all, and nothing is lost
            self._say(self._waiting)
            self._waiting = ""
        return False

    def _tool_call(self, name: str, arguments: Any) -> ToolCall:
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        self._ids.update(repr(function).encode())
        # Some templates take only ids of nine letters and digits.
        return {"id": self._ids.hexdigest()[:9], "type": "function", "function": function}
