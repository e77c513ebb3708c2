"""The tokens, types and literals of `model.mil`.

`program(1.0)` spells a scalar's type as `tensor<int32, []>`, and `program(1.3)` as `int32`.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from coremill.formats.coreml.assembly import MalformedError
from coremill.formats.mil import DataType, TensorType

Item = TypeVar("Item")

# A whole tensor type is one token: a language model has a million tokens even so.
_TOKEN = re.compile(r'tensor<\w+, ?\[[\d?,. ]*\]>|"(?:[^"\\\n]|\\.)*"|->|[\w.+@-]+|\S')
_TENSOR = re.compile(r"tensor<(\w+), ?\[(.*)\]>")
_DTYPES = {dtype.text: dtype for dtype in DataType}
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_CONTAINERS = ("state", "list", "dict", "tuple")
_MAX_NESTING = 32


class BlobName(NamedTuple):
    """A reference to a blob: its weight file and the offset of its record."""

    path: str
    offset: int


@lru_cache(maxsize=4096)
def _tensor_type(token: str) -> TensorType | None:
    if token in _DTYPES:
        return TensorType(_DTYPES[token], ())
    match = _TENSOR.fullmatch(token)
    if match is None or match[1] not in _DTYPES:
        return None
    sizes = match[2].replace(",", " ").split()
    if not all(size == "?" or (size.isdecimal() and len(size) < 20) for size in sizes):
        return TensorType(_DTYPES[match[1]], None)
    return TensorType(_DTYPES[match[1]], tuple(None if size == "?" else int(size) for size in sizes))


def _scalar(token: str) -> str | bool | int | float:
    if token[0] == '"':
        return str(json.loads(token, strict=False)) if "\\" in token else token[1:-1]
    if token in ("true", "false"):
        return token == "true"
    if token.lstrip("-").isdecimal():
        return int(token)
    return float.fromhex(token) if "x" in token else float(token)


class TokenReader:
    """A cursor over the tokens of `model.mil`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._tokens: list[str] = [*_TOKEN.findall(text), "", ""]

    def peek(self, ahead: int = 0) -> str:
        """Return an upcoming token without consuming it. It is empty at the end of the text."""
        return self._tokens[self._position + ahead]

    def unexpected(self, wanted: str) -> MalformedError:
        """Return the error for finding the current token where `wanted` should be."""
        if not self.peek():
            return MalformedError(f"it ends where {wanted} should follow")
        start = next(islice(_TOKEN.finditer(self._text), self._position, None)).start()
        line = self._text.count("\n", 0, start) + 1
        return MalformedError(f"line {line} has {self.peek()[:60]!r} where {wanted} should be")

    def accept(self, token: str) -> bool:
        """Consume `token` if it is next, and return whether it was."""
        found = self._tokens[self._position] == token
        self._position += found
        return found

    def expect(self, *tokens: str) -> None:
        """Consume these tokens, or raise."""
        for token in tokens:
            if self._tokens[self._position] != token:
                raise self.unexpected(repr(token))
            self._position += 1

    def name(self) -> str:
        """Consume an identifier."""
        token = self._tokens[self._position]
        if not (token[:1].isalnum() or token[:1] == "_"):
            raise self.unexpected("a name")
        self._position += 1
        return token

    def items(self, opener: str, item: Callable[[], Item]) -> list[Item]:
        """Consume a bracketed, comma-separated list, reading each element with `item`."""
        self.expect(opener)
        found: list[Item] = []
        while not self.accept(_CLOSERS[opener]):
            if found:
                self.expect(",")
            found.append(item())
        return found

    def type(self, depth: int = 0) -> TensorType:
        """Consume a type. A state gives its wrapped type; other containers give their elements', with no shape."""
        token = self.peek()
        if (type := _tensor_type(token)) is not None:
            self._position += 1
            return type
        if token not in _CONTAINERS or depth > _MAX_NESTING:
            raise self.unexpected("a type")
        self._position += 1

        def parameter() -> TensorType | None:
            is_length = self.peek() == "?" or self.peek().isdecimal()
            return None if is_length and self.accept(self.peek()) else self.type(depth + 1)

        *_, last = [TensorType(DataType.STRING, None), *filter(None, self.items("<", parameter))]
        return last if token == "state" else replace(last, shape=None)

    def starts_literal(self) -> bool:
        """Return whether a literal is next."""
        return self.peek(1) in ("(", "<") if self.peek() else False

    def literal(self, depth: int = 0) -> tuple[TensorType, Any]:
        """Consume a literal, and return its type and content."""
        type = self.type()
        self.expect("(")
        content = self._content(depth + 1)
        self.expect(")")
        return type, content

    def _content(self, depth: int) -> Any:
        """Consume a scalar, a `BlobName`, or nested lists of them. A dictionary is a list of pairs."""
        token = self.peek()
        if depth > _MAX_NESTING:
            raise self.unexpected("the end of a value")
        if token in _CLOSERS:
            return self.items(token, lambda: self._content(depth + 1))
        if self.accept("BLOBFILE"):
            self.expect("(", "path", "=")
            _, path = self.literal(depth)
            self.expect(",", "offset", "=")
            _, offset = self.literal(depth)
            if not (isinstance(path, str) and isinstance(offset, int) and offset >= 0):
                raise self.unexpected("the end of a weight's path and offset")
            self.expect(")")
            return BlobName(path, offset)
        if self.starts_literal():
            return self.literal(depth)[1]
        try:
            value = _scalar(token)
        except (ValueError, IndexError, OverflowError):
            raise self.unexpected("a value") from None
        self._position += 1
        return value
