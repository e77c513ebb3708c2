"""Reshape a conversation so that a chat template shows all of it.

Templates drop or refuse what their model's makers did not plan for: a second system message, two calls at once, text
beside a call, or calls at all. So the template is first tried on an outline, in which each text is a short label.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from coremill.errors import CoremillError, OptionError
from coremill.pipelines.text.run.dialects import CallFormat, FunctionCall
from coremill.runtime.messages import join_texts, text_part

Turn = dict[str, Any]  # a message whose content is a list of parts
Repair = Callable[[list[Turn]], list[Turn]]

_SYSTEM_ROLES = ("system", "developer")
_LABEL = re.compile(r"Qz\w+?zQ")


def _has_content(turn: Turn) -> bool:
    return any(part.get("text", True) for part in turn["content"])


def _merge(turns: Sequence[Turn]) -> Turn:
    return turns[-1] | {"content": join_texts((part for turn in turns for part in turn["content"]), "\n\n")}


def _opening_length(turns: list[Turn]) -> int:
    return next((index for index, turn in enumerate(turns) if turn["role"] not in _SYSTEM_ROLES), len(turns))


def _join_opening_systems(turns: list[Turn]) -> list[Turn]:
    count = _opening_length(turns)
    return [_merge(turns[:count]) | {"role": turns[0]["role"]}, *turns[count:]] if count else turns


def _shorten_ids(turns: list[Turn]) -> list[Turn]:
    """Give calls ids of nine letters and digits, which Mistral's templates insist on."""

    def short(id: Any) -> str:
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    def shortened(turn: Turn) -> Turn:
        if "tool_calls" in turn:
            calls = [call | {"id": short(call.get("id"))} for call in turn["tool_calls"]]
            return turn | {"tool_calls": calls}
        return turn | {"tool_call_id": short(turn.get("tool_call_id"))} if turn["role"] == "tool" else turn

    return list(map(shortened, turns))


def _separate_calls(turns: list[Turn]) -> list[Turn]:
    """Give each call a message of its own, with its result after it."""
    separate: list[Turn] = []
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            separate.append(turn)
            continue
        results = []
        while index < len(turns) and turns[index]["role"] == "tool":
            results.append(turns[index])
            index += 1
        order = {str(call.get("id")): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        for place, call in enumerate(calls):
            message = turn | {"content": []} if place else turn
            separate += [message | {"tool_calls": [call]}, *results[place : place + 1]]
        separate += results[len(calls) :]
    return separate


def _separate_text_from_calls(turns: list[Turn]) -> list[Turn]:
    separate = []
    for turn in turns:
        if "tool_calls" in turn and _has_content(turn):
            separate.append({"role": "assistant", "content": turn["content"]})
            turn = turn | {"content": []}
        separate.append(turn)
    return separate


def _write_calls_as_text(form: CallFormat, turns: list[Turn]) -> list[Turn]:
    def written(turn: Turn) -> Turn:
        calls = [FunctionCall(**call["function"]) for call in turn["tool_calls"]]
        content = join_texts([*turn["content"], text_part(form.write(calls))], "\n")
        return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": content}

    return [written(turn) if "tool_calls" in turn else turn for turn in turns]


def _as_users(roles: Sequence[str], keeps_opening: bool, turns: list[Turn]) -> list[Turn]:
    """Turn the messages of `roles` into the user's. With `keeps_opening`, the first system messages stay."""
    start = _opening_length(turns) if keeps_opening else 0
    return [
        {"role": "user", "content": turn["content"]} if index >= start and turn["role"] in roles else turn
        for index, turn in enumerate(turns)
    ]


def _join_neighbours(turns: list[Turn]) -> list[Turn]:
    """Join messages of one role that follow each other, for a template that wants the roles to alternate."""
    joined: list[Turn] = []
    for (role, has_calls), group in groupby(turns, lambda turn: (turn["role"], "tool_calls" in turn)):
        run = list(group)
        joined += run if has_calls or role not in ("user", "assistant") else [_merge(run)]
    return joined


def _open_with_user(turns: list[Turn]) -> list[Turn]:
    """Put an empty message from the user before an assistant's greeting."""
    start = _opening_length(turns)
    is_greeting = start < len(turns) and turns[start]["role"] == "assistant"
    return [*turns[:start], {"role": "user", "content": []}, *turns[start:]] if is_greeting else turns


def _label(number: int, suffix: str = "") -> str:
    return f"Qz{number}{suffix}zQ"


def _outline(turns: list[Turn]) -> tuple[list[Turn], dict[str, str]]:
    """Return the conversation with a label for each text and call, and the field that each label stands for."""
    outline, fields = [], {}
    for number, turn in enumerate(turns):
        kept: Turn = {key: turn[key] for key in ("role", "tool_call_id", "name") if key in turn}
        kept["content"] = []
        if _has_content(turn):
            fields[_label(number)] = f"[{number}]"
            kept["content"] = [text_part(_label(number))]
        for index, call in enumerate(turn.get("tool_calls", ())):
            label = _label(number, f"c{index}")
            fields[label] = f"[{number}].tool_calls[{index}]"
            function = {"name": call["function"]["name"], "arguments": {"label": label}}
            kept.setdefault("tool_calls", []).append(call | {"function": function})
        outline.append(kept)
    return outline, fields


def _apply(repairs: Iterable[Repair], turns: list[Turn]) -> list[Turn]:
    for repair in repairs:
        turns = repair(turns)
    return turns


def fit_to_template(turns: list[Turn], form: CallFormat, render: Callable[[list[Turn]], str]) -> list[Turn]:
    """Return the conversation with the fewest changes that make `render` show every message, call and result.

    Raises:
        OptionError: The template leaves something out however it is put.
    """
    outline, fields = _outline(turns)

    def missing(repairs: Iterable[Repair]) -> list[str | None]:
        """Return the field of each text that is left out, or [None] if the template raises."""
        try:
            shown = set(_LABEL.findall(render(_apply(repairs, outline))))
        except CoremillError:
            return [None]
        return [field for label, field in fields.items() if label not in shown]

    left_out = missing([])
    if not left_out:
        return turns
    # With every repair applied, the conversation is plain text in alternating turns.
    calls_as_text = partial(_write_calls_as_text, form)
    results_as_text = partial(_as_users, ["tool"], True)
    repairs: list[Repair] = [
        _join_opening_systems,
        _shorten_ids,
        _separate_calls,
        _separate_text_from_calls,
        partial(_as_users, _SYSTEM_ROLES, True),
        calls_as_text,
        results_as_text,
        partial(_as_users, _SYSTEM_ROLES, False),
        _open_with_user,
        _join_neighbours,
    ]
    if missing(repairs):
        if left_out == [None]:
            return turns  # rendering them raises the template's own error
        field = f"messages{left_out[0]}"
        raise OptionError(
            f"This model's chat template leaves `{field}` out, so the model would not see it.", field
        )
    # The harshest are undone first. A template may take a result only after a real call, so those go together.
    together: list[list[Repair]] = [
        [calls_as_text, results_as_text, _separate_text_from_calls],
        [calls_as_text, results_as_text],
    ]
    for undone in [*together, *([repair] for repair in [*reversed(repairs[:-2]), *repairs[-2:]])]:
        fewer = [repair for repair in repairs if repair not in undone]
        if fewer != repairs and not missing(fewer):
            repairs = fewer
    return _apply(repairs, turns)


def describe_tools(turns: list[Turn], tools: Sequence[Any]) -> list[Turn]:
    """Add the tools to the system message, for a template that has no place for them."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    described = {"role": "system", "content": [text_part("\n".join(["You can call these tools:", *lines]))]}
    count = _opening_length(turns)
    return [_merge([*turns[:count], described]), *turns[count:]]
