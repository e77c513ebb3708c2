"""A file of requests: one JSON value, or JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from coremill import CoremillError
from coremill.utils.files import parse_json

_LINES_SUFFIXES = (".jsonl", ".ndjson")


def parse_request(text: str, name: str) -> Any:
    """A repeated key is refused, as JSON readers would drop a question or an option without a word."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise CoremillError(f"{name} has the key {key!r} twice in one object. Rename or remove one.")

    if re.search("[\udc80-\udcff]", text):
        raise CoremillError(f"{name} is not valid UTF-8 text. Save it as UTF-8.")
    value = parse_json(text, name)
    json.loads(text, object_pairs_hook=refuse_repeats)
    return value


def _is_object(text: str) -> bool:
    try:
        return isinstance(parse_json(text, ""), dict)
    except CoremillError:
        return False


def request_lines(data: str, name: str) -> dict[int, Callable[[], Any]] | None:
    """A parser for each line of JSON Lines, by number, or None for a file that is one request."""
    if not data.strip():
        raise CoremillError(f"{name} is empty. Give a request as JSON, or one on each line.")
    lines = {number: line for number, line in enumerate(data.split("\n"), 1) if line.strip()}
    if not name.lower().endswith(_LINES_SUFFIXES):
        has_whole_line = any(_is_object(line) and '"questions"' in line for line in lines.values())
        if _is_object(data) or not has_whole_line:
            return None
    return {
        number: partial(parse_request, line, f"Line {number} of {name}") for number, line in lines.items()
    }
