"""How a model writes its thinking and its tool calls, told from the marks in its chat template."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name
Calls = list[tuple[str, Any]]  # names and arguments


def _json_calls(text: str, schemas: Schemas) -> Calls:
    """{"name": ..., "arguments": ...}, or a list of those."""
    value = json.loads(text, strict=False)
    calls = value if isinstance(value, list) else [value]
    given = [(call["name"], call.get("arguments", call.get("parameters", {}))) for call in calls]
    return [(name, json.loads(value) if isinstance(value, str) else value) for name, value in given]


def _tagged_value(text: str, schema: Any) -> Any:
    """Text has no quotes in this form, so only the schema tells 7 from "7"."""
    options = [schema, *schema.get("anyOf", [])] if isinstance(schema, Mapping) else []
    if any("string" in option.get("type", "") or text in option.get("enum", []) for option in options):
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text


def _tagged_calls(text: str, schemas: Schemas) -> Calls:
    """<function=name> <parameter=key> value </parameter> </function>"""
    if not (call := re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", text, re.DOTALL)):
        return []
    known = schemas.get(call[1], {}).get("properties", {})
    pairs = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL)
    return [(call[1], {key: _tagged_value(value, known.get(key)) for key, value in pairs})]


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _python_calls(text: str, schemas: Schemas) -> Calls:
    """[name(key=value), ...]. It is parsed, and never run."""
    value = ast.parse(text, mode="eval").body
    calls = value.elts if isinstance(value, ast.List) else [value]
    named = [call for call in calls if isinstance(call, ast.Call) and not call.args]
    return [
        (ast.unparse(c.func), {k.arg: ast.literal_eval(_JsonNames().visit(k.value)) for k in c.keywords})
        for c in (named if named == calls else [])
    ]


def _braced_calls(text: str, schemas: Schemas) -> Calls:
    """call:name{key:<|"|>text<|"|>,other:1}"""
    if not (call := re.fullmatch(r"call:([^{\s]+)\s*(\{.*)", text, re.DOTALL)):
        return []
    pieces = [
        json.dumps(piece) if index % 2 else re.sub(r'([{,]\s*)([^\s{}\[\],:"]+)\s*:', r'\1"\2":', piece)
        for index, piece in enumerate(call[2].split('<|"|>'))
    ]
    return [(call[1], json.loads("".join(pieces)))]


def _named_calls(text: str, schemas: Schemas) -> Calls:
    """name[ARGS]{...}, with [TOOL_CALLS] between calls."""
    calls = (call.partition("[ARGS]") for call in text.split("[TOOL_CALLS]"))
    return [(head.partition("[CALL_ID]")[0].strip(), json.loads(arguments)) for head, _, arguments in calls]


@dataclass(frozen=True)
class CallFormat:
    """With no `opening`, a call is the whole reply. With no `closing`, it runs to the reply's end."""

    signs: tuple[str, ...]  # a template that has any of these uses this format
    opening: str
    closing: str
    native: Callable[[str, Schemas], Calls] = _json_calls
    inner_marks: tuple[str, ...] = ()
    # A required call is written in JSON, whatever the native form.
    json_form: str = '{"name": NAME, "arguments": ARGUMENTS}'

    def parse(self, text: str, schemas: Schemas) -> Calls:
        """Empty if `text` is not a whole call."""
        for form in (_json_calls, self.native):
            try:
                calls = form(text.strip(), schemas)
                json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()
            except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError):
                continue
            sound = all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls)
            if calls and sound and (self.opening or all(name in schemas for name, _ in calls)):
                return calls
        return []


BARE_CALL = CallFormat(('"parameters": ',), "", "", json_form='{"name": NAME, "parameters": ARGUMENTS}')
_CALL_FORMATS = (
    CallFormat(("<|tool_call>",), "<|tool_call>", "<tool_call|>", _braced_calls, ('<|"|>',)),
    CallFormat(
        ("<tool_call>",),
        "<tool_call>",
        "</tool_call>",
        _tagged_calls,
        json_form='\n{"name": NAME, "arguments": ARGUMENTS}',
    ),
    CallFormat(
        ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: "),
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        _python_calls,
    ),
    CallFormat(
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS]",
        "",
        _named_calls,
        ("[ARGS]", "[CALL_ID]"),
        '[{"name": NAME, "arguments": ARGUMENTS}]',
    ),
    BARE_CALL,
)


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    label: str = ""  # follows the opening

    def is_open_after(self, rendered: str) -> bool:
        return rendered.rstrip().endswith((self.opening + self.label).rstrip())


_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("<|channel>", "<channel|>", "thought"),
    Thinking("[THINK]", "[/THINK]"),
)


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking | None = None
    calls: CallFormat | None = None

    @staticmethod
    def of(template: str) -> "Dialect":
        thinking = (form for form in _THINKING if form.opening in template or form.closing in template)
        calls = (form for form in _CALL_FORMATS if any(sign in template for sign in form.signs))
        return Dialect(next(thinking, None), next(calls, None))

    @property
    def marks(self) -> list[str]:
        thinking = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        calls = [self.calls.opening, self.calls.closing, *self.calls.inner_marks] if self.calls else []
        return [mark for mark in thinking + calls if mark]
