"""The self-test's part for prompts: hard texts and conversations, with the ids that Python gives them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from coremill.formats.manifest.schema import ConversationProbe, PromptTest, TextProbe
from coremill.runtime.tokenizer import Tokenizer

_DATE = "2025-03-09T07:05:04"  # a fixed one, so that converting again gives the same bytes
_TEXTS = {
    "spaces": " The ferry's  captain DIDN'T wait:\r\n\tif (x_1 >= 12345.67) {\n\n    go();  }  ",
    "scripts": "Tiếng Việt, می\u200cروم, বাংলা\u09df, \u095b\u0930\u093e, ภาษาไทย, 日本語のテキスト, 한국어, İß Σίσυφος",
    "marks": "e\u0301 a\u0323\u0302 \u1112\u1161\u11ab \u0301x ½①Ⅳ ﬁ Ａ 👩\u200d👩\u200d👧 \U0001f3fd 🇩🇰",
    "controls": "\ufeffsoft\u00adhyphen \u200bzero\u200f \x00\x1b\x7f\x85\u00a0\u2028\u3000 \U000e0041\ufffd",
}
_EARLY_TOKENS, _SPREAD_TOKENS = 192, 64

_QUESTION = ' Is "Århus" <far> & wet?\n'
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "A city's weather, in °C.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name.", "enum": ["Århus", "Oslo"]},
                "hourly": {"type": "boolean", "description": "By the hour.", "default": False},
            },
            "required": ["city"],
        },
    },
}
_ARGUMENTS = {
    "city": "Århus",
    "hourly": True,
    "since": None,
    "days": [1, 2.5, "it's"],
    "wind": {"max": False},
}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": _ARGUMENTS}}
_USER = {"role": "user", "content": _QUESTION}
_TURNS = [
    _USER,
    {"role": "assistant", "content": "No.\r\n", "reasoning_content": "It is near."},
    {"role": "user", "content": "Vie\u0323\u0302t?"},
]
_CONVERSATIONS: dict[str, dict[str, Any]] = {
    "question": {"messages": [_USER]},
    "turns": {"messages": _TURNS, "enable_thinking": False},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, _USER]},
    "tools": {
        "messages": [
            _USER,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": '{"rain": true}', "tool_call_id": _CALL["id"], "name": "weather"},
        ],
        "tools": [_TOOL],
    },
}


def _vocabulary_text(tokenizer: Tokenizer) -> str:
    """Return a text of the vocabulary's own tokens: the earliest, whose merges all others build on, and a spread."""
    size = tokenizer.size
    early = (id for id in range(min(size, 2048)) if id not in tokenizer.added)
    merged = [id for id in early if len(tokenizer.decode([id] * 2)) > 3][:_EARLY_TOKENS]
    spread = {size * step // _SPREAD_TOKENS for step in range(_SPREAD_TOKENS)} - tokenizer.added.keys()
    return "".join(f"{tokenizer.text_of(id)}\n" for id in sorted({*merged, *spread}))


def _texts(tokenizer: Tokenizer) -> Iterator[TextProbe]:
    added = [tokenizer.added[id] for id in sorted(tokenizer.added)]
    around_added = "".join(f"a {token} b{token}\u0301" for token in dict.fromkeys(added[:2] + added[-2:]))
    for name, text in (
        _TEXTS | {"added tokens": around_added, "vocabulary": _vocabulary_text(tokenizer)}
    ).items():
        with suppress(
            Exception
        ):  # `tokenizers` raises plain Exception if it needs an unknown token and has none
            ids = tokenizer.encode(text)
            yield TextProbe(name, text, tuple(ids), tokenizer.decode(ids, keep_special=True))


def _render(tokenizer: Tokenizer, variables: str, date: str) -> str:
    given = json.loads(variables) | {"strftime_now": datetime.fromisoformat(date).strftime}
    return tokenizer.render_unguarded(given.pop("messages"), given)


def _in_parts(variables: dict[str, Any]) -> dict[str, Any]:
    messages = [
        each | {"content": [{"type": "text", "text": each["content"]}]} for each in variables["messages"]
    ]
    return variables | {"messages": messages}


def _conversations(tokenizer: Tokenizer) -> Iterator[ConversationProbe]:
    """Yield each conversation that the template shows, with its content as a string or else as a list of parts."""
    for name, plain in _CONVERSATIONS.items():
        alone = plain | {"messages": plain["messages"][:1]}  # a template may take tools, and no calls
        for variables in map(json.dumps, (plain, _in_parts(plain), alone)):
            with suppress(Exception):  # the template refuses it, or the tokenizer does
                if "<far>" in (text := _render(tokenizer, variables, _DATE)):
                    yield ConversationProbe(name, variables, tuple(tokenizer.encode(text)))
                    break


def record_prompts(tokenizer: Tokenizer) -> PromptTest:
    """Return a test that expects the ids that `tokenizer` gives."""
    return PromptTest(_DATE, tuple(_texts(tokenizer)), tuple(_conversations(tokenizer)))


def _difference(ids: list[int], expected: tuple[int, ...]) -> str | None:
    if tuple(ids) == expected:
        return None
    same = next((n for n, (a, b) in enumerate(zip(ids, expected, strict=False)) if a != b), None)
    return f"has other ids from token {min(len(ids), len(expected)) if same is None else same} on"


def _text_fault(tokenizer: Tokenizer, probe: TextProbe) -> str | None:
    if tokenizer.decode(probe.ids, keep_special=True) != probe.decoded:
        return "is decoded differently"
    try:
        return _difference(tokenizer.encode(probe.text), probe.ids)
    except Exception as error:  # `tokenizers` raises plain Exception
        return f"is refused ({error})"


def conversation_faults(tokenizer: Tokenizer, test: PromptTest) -> Iterator[str]:
    """Yield a sentence for each of a test's conversations that gets other ids than it expects."""
    for probe in test.conversations:
        try:
            fault = _difference(tokenizer.encode(_render(tokenizer, probe.variables, test.date)), probe.ids)
        except Exception as error:  # the template's, that of `tokenizers`, or that of a damaged probe
            fault = f"is refused ({error.__cause__ or error})"
        if fault:
            yield f'The conversation "{probe.name}" {fault}.'


def prompt_faults(tokenizer: Tokenizer, test: PromptTest) -> tuple[str, ...]:
    """Return a sentence for each text or conversation that does not give what the test expects."""
    faults = ((probe.name, _text_fault(tokenizer, probe)) for probe in test.texts)
    of_texts = [f'The text "{name}" {fault}.' for name, fault in faults if fault]
    return (*of_texts, *conversation_faults(tokenizer, test))
