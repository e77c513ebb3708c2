"""Parse the values in a tool call, in JSON's, Python's or Gemma's notation, and type them by a JSON schema."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from coremill.pipelines.text.run.schemas import SchemaView, json_type
from coremill.utils.keywords import MAX_DEPTH

Item = TypeVar("Item")

GEMMA_QUOTE = '<|"|>'
_SPACE = re.compile(r"\s*", re.ASCII)
_WORD = re.compile(r"""[^\s,:=()\[\]{}"'<]+""")
_KEY = re.compile(r"""([^,:()\[\]{}"'<]+):""")
_QUOTE = re.compile(r"""([rfu]?)('''|\"\"\"|'|")""")
_NUMBER = re.compile(r"[+-]?(?:\d+(\.\d*)?|(\.\d+))([eE][+-]?\d+)?", re.ASCII)
_NOT_CANONICAL = re.compile(r"\s*(?:\+|-?0\d|-?\.)")  # such as a postcode or a telephone number
_CONSTANTS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("null", "None", "NULL")),
}
_JSON_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_PYTHON_ESCAPES = dict(zip("\"'\\abfnrtv", "\"'\\\a\b\f\n\r\t\v", strict=True))
_JSON_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_PYTHON_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)


class NotACallError(Exception):
    """The text is not a whole tool call."""


@dataclass(frozen=True)
class BareWord:
    """A value without quotes, such as `7` or `None`. It keeps its spelling, as the schema may ask for text."""

    text: str


@dataclass(frozen=True)
class TagBody:
    """The text between two tags. Only the schema tells 7 from "7" there."""

    text: str


def unescape(text: str, is_python: bool) -> str:
    """Resolve the backslash escapes of a string literal. An unknown one stays as it is, as in Python."""
    pattern = _PYTHON_ESCAPE if is_python else _JSON_ESCAPE
    escapes = _PYTHON_ESCAPES if is_python else _JSON_ESCAPES

    def resolve(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else escapes.get(escape[1], escape[0])

    try:  # going through UTF-16 joins surrogate pairs
        return pattern.sub(resolve, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except (ValueError, OverflowError):
        raise NotACallError from None


def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict, unless a key has two different values, as one would be lost."""
    members = dict(pairs)
    if any(members[key] != value for key, value in pairs):
        raise NotACallError
    return members


class Scanner:
    """Reads `text` from `position` on. Nothing is evaluated. A mismatch raises `NotACallError`."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.is_python = False  # decides the escapes between double quotes

    def match(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        """Skip white space, and consume `pattern` if it comes next."""
        space = _SPACE.match(self.text, self.position)
        assert space
        found = re.compile(pattern).match(self.text, space.end())
        self.position = (found or space).end()
        return found

    def expect(self, pattern: str | re.Pattern[str]) -> re.Match[str]:
        """Skip white space, and consume `pattern`, which must come next."""
        if found := self.match(pattern):
            return found
        raise NotACallError

    def skip(self, sign: str) -> bool:
        """Skip white space, and consume the literal `sign` if it comes next."""
        return bool(self.match(re.escape(sign)))

    def items(self, closing: str, read: Callable[[], Item]) -> list[Item]:
        """Read items with commas between them, through `closing`."""
        items = []
        while not self.skip(closing):
            items.append(read())
            self.expect(f",|(?={re.escape(closing)})")
        return items

    def _string(self) -> str | None:
        if self.skip(GEMMA_QUOTE):
            start = self.position
            end = self.text.find(GEMMA_QUOTE, start)
            if end < 0:
                raise NotACallError
            self.position = end + len(GEMMA_QUOTE)
            return self.text[start:end]
        opening = self.match(_QUOTE)
        if not opening:
            return None
        prefix, quote = opening.groups()
        body = re.compile(rf"((?:(?!{quote})[^\\]|\\.)*+){quote}", re.DOTALL).match(self.text, self.position)
        if not body or (prefix == "f" and "{" in body[1]):
            raise NotACallError
        self.position = body.end()
        return body[1] if prefix == "r" else unescape(body[1], self.is_python or quote != '"')

    def _member(self, depth: int) -> tuple[str | None, Any]:
        """Read a key and its value. A member of a Python set has no key."""
        if (string := self._string()) is not None:
            return (string, self.value(depth)) if self.skip(":") else (None, string)
        key = self.match(_KEY)
        return key and key[1].strip(), self.value(depth)

    def value(self, depth: int = 0) -> Any:
        """Read a string, a `BareWord`, or a list or dict of those. Tuples and sets become lists."""
        if depth > MAX_DEPTH:
            raise NotACallError
        if (string := self._string()) is not None:
            return string
        if bracket := self.match(r"[\[(]"):
            return self.items("]" if bracket[0] == "[" else ")", lambda: self.value(depth + 1))
        if not self.skip("{"):
            return BareWord(self.expect(_WORD)[0])
        members = self.items("}", lambda: self._member(depth + 1))
        pairs = [(key, value) for key, value in members if key is not None]
        if len(pairs) == len(members):
            return to_dict(pairs)
        if pairs:
            raise NotACallError
        return [value for _, value in members]


def parse_value(text: str) -> Any:
    """Parse a text that is one value, as `Scanner.value` does."""
    scanner = Scanner(text)
    value = scanner.value()
    scanner.expect(r"\Z")
    return value


def _constant(word: str) -> bool | int | float | None:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    number = _NUMBER.fullmatch(word)
    if not number or not math.isfinite(float(word)) or len(word) > 1000:
        raise NotACallError
    return float(word) if any(number.groups()) else int(word)


def _type_word(word: str, schema: SchemaView) -> Any:
    types = schema.types
    try:
        value = _constant(word)
    except NotACallError:
        if "string" in types and not schema.takes_anything:
            return word
        raise
    if isinstance(value, float) and value.is_integer() and "number" not in types and "integer" in types:
        return int(value)
    if value is None or json_type(value) in types:
        return value
    if "string" in types:
        return word
    return bool(value) if "boolean" in types and value in (0, 1) else value


def _type_text(text: str, schema: SchemaView) -> Any:
    """Return the value that `text` spells, if the schema takes that, or else the text itself."""
    takes_text = "string" in schema.types
    if text in schema.constants or (takes_text and (_NOT_CANONICAL.match(text) or text.startswith("("))):
        return text
    with suppress(NotACallError):
        value = apply_schema(parse_value(text), schema)
        if value in schema.constants if isinstance(value, str) else json_type(value) in schema.types:
            return value
    return text


def apply_schema(value: Any, schema: SchemaView) -> Any:
    """Turn a parsed value into JSON, with the types that `schema` gives.

    A value that cannot be read as such a type stays as the model wrote it, for the tool to refuse.
    """
    if isinstance(value, BareWord):
        return _type_word(value.text, schema)
    if isinstance(value, TagBody):
        return _type_text(value.text, schema)
    if isinstance(value, str):
        return value if "string" in schema.types else _type_text(value, schema)
    if isinstance(value, dict):
        value = {key: apply_schema(item, schema.member(key)) for key, item in value.items()}
    else:
        value = [apply_schema(item, schema.item(index)) for index, item in enumerate(value)]
    if json_type(value) not in schema.types and "string" in schema.types:
        return json.dumps(value, ensure_ascii=False)
    return value
