"""Read and write tool calls, and find thinking, in the forms that model families use."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

from coremill.formats.manifest import TextSettings
from coremill.pipelines.text.run.literals import (
    GEMMA_QUOTE,
    NotACallError,
    Scanner,
    TagBody,
    apply_schema,
    parse_value,
    to_dict,
    unescape,
)
from coremill.pipelines.text.run.schemas import SchemaView

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name

_NAME = r"[\w.-]+"
_PYTHON_KEY = r"""([^\s,=()\[\]{}"']+)\s*="""
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_FUNCTION_TAG = "<function="
_TAG = re.compile(r"<parameter=([^<>\n]+)>|</parameter>|</function>|</tool_call>")
_AFTER_PARAMETER = re.compile(r"\s*(?:<parameter=|</function>|</tool_call>)")
_XML_NAME = r"""\s*name\s*=\s*["']([^"'<>]+)["']\s*>"""
_XML_ENTITIES = {
    "&lt;": "<",
    "&gt;": ">",
    "&quot;": '"',
    "&apos;": "'",
    "&amp;": "&",
}  # in the order to replace
_CDATA = re.compile(r"(?s)<!\[CDATA\[(.*?)\]\]>\s*</param>")
_XML_VALUE_END = re.compile(rf"</param>|(?=<param{_XML_NAME}|</function>)")
# What follows the quote that ends a Python argument: another argument, another call, or the end.
_AFTER_ARGUMENT = rf"\s*,\s*{_NAME}\s*=|\s*\)\s*(?:,\s*{_NAME}\(|\]?\s*(?:<\|tool_call_end\|>|\Z))"


class FunctionCall(NamedTuple):
    """A tool's name, and the arguments that it is called with."""

    name: str
    arguments: dict[str, Any]


class CallSpan(NamedTuple):
    """Calls, and where they stand in a text."""

    start: int
    end: int
    calls: list[FunctionCall]


class _CallScanner(Scanner):
    """Reads calls in each notation. With `lenient`, it also mends the slips that models are known to make."""

    def __init__(self, text: str, position: int, schemas: Schemas, lenient: bool) -> None:
        super().__init__(text, position)
        self._schemas = schemas
        self._lenient = lenient

    def _schema(self, name: str) -> SchemaView:
        return SchemaView.of(self._schemas.get(name, {}))

    def _call(self, name: Any, arguments: Any) -> FunctionCall:
        if isinstance(arguments, str):  # JSON text, as in OpenAI's shape
            arguments = parse_value(arguments or "{}")
        if not (isinstance(name, str) and name and isinstance(arguments, dict)):
            raise NotACallError
        schema = self._schema(name)
        return FunctionCall(name, {key: apply_schema(v, schema.member(key)) for key, v in arguments.items()})

    def _json_call(self, call: Any) -> FunctionCall:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call = call["function"]
        if not isinstance(call, dict):
            raise NotACallError
        # Any other key may be an argument that has strayed, and would be lost.
        others = [key for key in call if key not in ("name", "function", "id", "type", "description")]
        is_described_only = "description" in call and not others
        if len(others) > 1 or not set(others) <= set(_ARGUMENT_KEYS) or is_described_only:
            raise NotACallError
        return self._call(call.get("name", call.get("function")), call[others[0]] if others else {})

    def json_calls(self) -> list[FunctionCall]:
        """Read `{"name": ..., "arguments": ...}`: one, a list, or several in a row."""
        value = self.value()
        calls = [self._json_call(call) for call in (value if isinstance(value, list) else [value])]
        end = self.position
        with suppress(NotACallError):
            while self.match(r"[;,]?\s*(?=\{)"):
                calls.append(self._json_call(self.value()))
                end = self.position
        self.position = end
        self.expect(r"""(?!,\s*["']);?""")  # a key here is an argument after one brace too many
        return calls

    def _tag_body(self, unread: set[str]) -> str:
        """Read a parameter's value, through its closing tag. `unread` has the keys that may still come."""
        start = self.position
        depth = 0  # a value may itself be about tool calls
        guess = None  # where the value ends if its closing tag is missing
        for tag in _TAG.finditer(self.text, start):
            closes = tag[0] == "</parameter>" and _AFTER_PARAMETER.match(self.text, tag.end())
            if closes and not depth:
                self.position = tag.end()
                return self.text[start : tag.start()]
            if tag[1]:
                is_boundary = self.text[tag.start() - 1] in "\n>" or tag[1] in unread
                depth += is_boundary  # the others are only mentioned
            else:
                depth -= tag[0] == "</parameter>" and depth > 0
                is_boundary = bool(closes) or tag[0] != "</parameter>"
            guess = guess or (tag if is_boundary else None)
        if not (self._lenient and guess):
            raise NotACallError
        self.position = guess.end() if guess[0] == "</parameter>" else guess.start()
        return self.text[start : guess.start()]

    def tagged_calls(self) -> list[FunctionCall]:
        """Read `<function=name> <parameter=key> value </parameter> </function>`, or JSON."""
        calls = []
        while function := self.match(rf"{_FUNCTION_TAG}\s*({_NAME})\s*>"):
            unread = self._schema(function[1]).keys
            pairs = []
            while parameter := self.match(r"<parameter=([^<>\n]+)>"):
                key = parameter[1].strip()
                unread.discard(key)
                pairs.append((key, TagBody(self._tag_body(unread).removeprefix("\n").removesuffix("\n"))))
            self.expect("</function>|(?=</tool_call>)")
            calls.append(self._call(function[1], to_dict(pairs)))
        return calls or self.json_calls()

    def _xml_value(self) -> str:
        start = self.position
        if self.match(r"(?=<!\[CDATA\[)"):
            return self.expect(_CDATA)[1]
        end = _XML_VALUE_END.search(self.text, start)
        if not (end and (end[0] or self._lenient)):
            raise NotACallError
        self.position = end.end()
        text = self.text[start : end.start()]
        for entity, character in _XML_ENTITIES.items():
            text = text.replace(entity, character)
        return text if end[0] else text.strip()

    def xml_calls(self) -> list[FunctionCall]:
        """Read what follows `<function`: `name="f">`, and then each `<param name="key">value</param>`, or JSON."""
        name = self.expect(_XML_NAME)[1]
        if self.match(r"(?=\{)"):
            return [self._call(name, self.value())]
        pairs = []
        while key := self.match(f"<param{_XML_NAME}"):
            pairs.append((key[1], TagBody(self._xml_value())))
        if not self._lenient:  # or more arguments may have been coming
            self.expect("(?=</function>)")
        return [self._call(name, to_dict(pairs))]

    def _python_argument(self) -> tuple[str, Any]:
        key = self.expect(_PYTHON_KEY)[1]
        # LFM2.5's template does not escape the quotes in a text, so the model does not either.
        if self._lenient and (text := self.match(rf"""(?s)(["'])((?:[^\\]|\\.)*?)\1(?={_AFTER_ARGUMENT})""")):
            return key, unescape(text[2], is_python=True)
        return key, self.value()

    def _python_call(self) -> FunctionCall:
        name = self.expect(rf"({_NAME})\s*\(")[1]
        return self._call(name, to_dict(self.items(")", self._python_argument)))

    def python_calls(self) -> list[FunctionCall]:
        """Read `[name(key=value), ...]`, or JSON."""
        if self.match(r"(?=\[?\s*\{)"):
            return self.json_calls()
        self.is_python = True
        return self.items("]", self._python_call) if self.skip("[") else [self._python_call()]

    def gemma_calls(self) -> list[FunctionCall]:
        """Read `call:name{key:<|"|>text<|"|>,other:1}`, or JSON."""
        name = self.match(rf"(?:call)?:({_NAME})")
        return [self._call(name[1], self.value())] if name else self.json_calls()

    def mistral_calls(self) -> list[FunctionCall]:
        """Read `name[ARGS]{...}`, or JSON."""
        name = self.match(rf"({_NAME})\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?")
        return [self._call(name[1], self.value())] if name else self.json_calls()


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_hermes(calls: list[FunctionCall]) -> str:
    return "\n".join(f"<tool_call>\n{_to_json(call._asdict())}\n</tool_call>" for call in calls)


def _write_tagged(calls: list[FunctionCall]) -> str:
    lines = []
    for name, arguments in calls:
        lines += ["<tool_call>", f"<function={name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else _to_json(value)
            lines += [f"<parameter={key}>", text, "</parameter>"]
        lines += ["</function>", "</tool_call>"]
    return "\n".join(lines)


def _write_xml(calls: list[FunctionCall]) -> str:
    def parameter(key: str, value: Any) -> str:
        text = value if isinstance(value, str) else _to_json(value)
        text = f"<![CDATA[{text}]]>" if re.search(r"[<&\n]", text) else text
        return f'<param name="{key}">{text}</param>'

    return "\n".join(
        f'<function name="{name}">{"".join(starmap(parameter, arguments.items()))}</function>'
        for name, arguments in calls
    )


def _write_python(calls: list[FunctionCall]) -> str:
    def literal(value: Any) -> str:
        return str(value) if isinstance(value, bool | None) else _to_json(value)

    written = []
    for name, arguments in calls:
        listed = ", ".join(f"{key}={literal(value)}" for key, value in arguments.items())
        written.append(f"{name}({listed})")
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


def _write_gemma(calls: list[FunctionCall]) -> str:
    def literal(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{literal(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(literal, value)) + "]"
        return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _to_json(value)

    return "".join(f"<|tool_call>call:{name}{literal(arguments)}<tool_call|>" for name, arguments in calls)


def _write_list(opening: str, calls: list[FunctionCall]) -> str:
    return opening + _to_json([call._asdict() for call in calls])


def _write_bare(calls: list[FunctionCall]) -> str:
    return "; ".join(_to_json({"name": name, "parameters": arguments}) for name, arguments in calls)


@dataclass(frozen=True)
class CallFormat:
    """One family's form of tool call. With no `opening`, calls can only start the reply."""

    opening: str
    closing: str
    read: Callable[[_CallScanner], list[FunctionCall]]
    write: Callable[[list[FunctionCall]], str]
    inner_marks: tuple[str, ...] = ()
    # A required call is written in JSON, whatever the form, as that is what the grammar can hold to a schema.
    json_form: str = '{"name": NAME, "arguments": ARGUMENTS}'

    @property
    def starts(self) -> list[str]:
        """The texts that a call can start with. Qwen3.5 sometimes leaves out its opening mark."""
        return [self.opening, _FUNCTION_TAG] if self.write is _write_tagged else [self.opening]

    def read_at(self, text: str, start: int, schemas: Schemas, lenient: bool = False) -> CallSpan | None:
        """Read the calls at `start`. Return None if there is no whole call."""
        scanner = _CallScanner(text, start, schemas, lenient)
        is_marked = scanner.skip(self.opening) and bool(self.opening)
        try:
            calls = self.read(scanner)
            if self.closing:
                scanner.expect(rf"\}}?\s*{re.escape(self.closing)}|(?={re.escape(self.opening)})|\Z")
        except NotACallError:
            return None
        # Without a mark, only the name of a tool tells a call from other text.
        is_call = calls and (is_marked or all(call.name in schemas for call in calls))
        return CallSpan(start, scanner.position, calls) if is_call else None

    def find_all(self, text: str, schemas: Schemas, is_cut: bool) -> list[CallSpan]:
        """Find the calls in the end of a reply.

        Nothing is mended in a reply that `is_cut`, as what looks like a slip may be an unfinished argument.
        """
        spans: list[CallSpan] = []
        for start in re.finditer("|".join(map(re.escape, self.starts)) or r"\A", text):
            if spans and start.start() < spans[-1].end:
                continue
            span = self.read_at(text, start.start(), schemas)
            if not span and is_cut:
                break
            span = span or self.read_at(text, start.start(), schemas, lenient=True)
            if span:
                spans.append(span)
        return spans


_LIST_JSON = '[{"name": NAME, "arguments": ARGUMENTS}]'
_HERMES_JSON = '\n{"name": NAME, "arguments": ARGUMENTS}'
_HERMES = CallFormat(
    "<tool_call>", "</tool_call>", _CallScanner.tagged_calls, _write_hermes, json_form=_HERMES_JSON
)
# By the name that a manifest gives as `call_format`.
CALL_FORMATS = {
    "gemma": CallFormat(
        "<|tool_call>", "<tool_call|>", _CallScanner.gemma_calls, _write_gemma, (GEMMA_QUOTE,)
    ),
    "tagged": replace(_HERMES, write=_write_tagged),
    "hermes": _HERMES,
    "pythonic": CallFormat(
        "<|tool_call_start|>", "<|tool_call_end|>", _CallScanner.python_calls, _write_python
    ),
    "mistral": CallFormat(
        "[TOOL_CALLS]",
        "",
        _CallScanner.mistral_calls,
        partial(_write_list, "[TOOL_CALLS]"),
        ("[ARGS]", "[CALL_ID]"),
        _LIST_JSON,
    ),
    "granite": CallFormat(
        "<|tool_call|>",
        "",
        _CallScanner.json_calls,
        partial(_write_list, "<|tool_call|>"),
        json_form=_LIST_JSON,
    ),
    "minicpm": CallFormat(
        "<function",
        "</function>",
        _CallScanner.xml_calls,
        _write_xml,
        ("<param", "</param>"),
        " name=NAME>ARGUMENTS",
    ),
    "llama": CallFormat(
        "",
        "",
        _CallScanner.python_calls,
        _write_bare,
        json_form='{"name": NAME, "parameters": ARGUMENTS}',
    ),
}
BARE_CALL = CALL_FORMATS["llama"]


@dataclass(frozen=True)
class Thinking:
    """The markers around a model's thinking."""

    opening: str
    closing: str
    label: str = ""  # follows the opening
    recurs: bool = False  # whether the model also writes the marks within its answer

    def is_open_after(self, rendered: str) -> bool:
        """Whether a rendered prompt ends with the opening, so that the reply starts as thinking."""
        return rendered.rstrip().endswith((self.opening + self.label).rstrip())


THINKING_FORMATS = {
    "think": Thinking("<think>", "</think>"),
    "gemma": Thinking("<|channel>", "<channel|>", "thought", recurs=True),
    "mistral": Thinking("[THINK]", "[/THINK]"),
}


@dataclass(frozen=True)
class Dialect:
    """How one model writes its thinking and its tool calls."""

    thinking: Thinking | None = None
    calls: CallFormat | None = None

    @staticmethod
    def of(text: TextSettings) -> "Dialect":
        """Return the dialect that a manifest names. A format that this release does not know counts as none."""
        return Dialect(
            THINKING_FORMATS.get(text.thinking_format or ""), CALL_FORMATS.get(text.call_format or "")
        )

    @property
    def marks(self) -> list[str]:
        """The marks that a reply may hold. They are shown even where they are special tokens."""
        thinking = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        calls = [self.calls.opening, self.calls.closing, *self.calls.inner_marks] if self.calls else []
        return [mark for mark in thinking + calls if mark]
