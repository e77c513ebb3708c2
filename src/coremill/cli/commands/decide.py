"""`coremill decide`"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import click

from coremill import CoremillError, WrongTaskError
from coremill.cli.console import say_json
from coremill.cli.flags import as_flags
from coremill.cli.options import engine_options, read_input
from coremill.utils.files import parse_json

_LINES_SUFFIXES = (".jsonl", ".ndjson")


def parse_request(text: str, name: str) -> Any:
    """Parse a request. A repeated key is refused, as it would silently drop a question or an option."""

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
    """Return a parser for each line of JSON Lines, by number, or None for a file that is one request."""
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


def _responses(
    lines: Mapping[int, Callable[[], Any]], decide: Callable[[Any], dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    for number, parse in lines.items():
        try:
            yield decide(parse())
        except WrongTaskError:
            raise
        except CoremillError as error:
            yield {"error": as_flags(str(error)), "line": number}


@click.command()
@click.argument("bundle")
@click.argument("request")
@click.option("--truncate", is_flag=True, help="Cut a document that is too long, and say so in the response.")
@engine_options
@click.option("--json", "as_json", is_flag=True, help="Print the responses to JSON Lines as one JSON list.")
def command(
    bundle: str, request: str, truncate: bool, engine: str, compute_units: str | None, as_json: bool
) -> None:
    """Answer closed questions about a document.

    REQUEST is a JSON or JSON Lines file, or - for standard input.

    \b
    Example:
      coremill decide d1a request.json
    """
    from coremill import load

    opened = load(bundle, engine, compute_units)
    name = "Standard input" if request == "-" else request
    data = read_input(request, errors="surrogateescape")  # so that a bad byte spoils only its own line
    lines = request_lines(data, name)
    if lines is None:
        value = parse_request(data, name)
        try:
            say_json(opened.decide(value, truncate=truncate))
        except WrongTaskError:
            raise
        except CoremillError as error:
            raise CoremillError(f"{name}: {error}") from error
        return
    responses = []
    for response in _responses(lines, lambda value: opened.decide(value, truncate=truncate)):
        responses.append(response)
        if not as_json:
            say_json(response)
    if as_json:
        say_json(responses)
    if failed := [response for response in responses if "error" in response]:
        raise CoremillError(
            f"{name}: {len(failed)} of {len(lines)} requests got an error in place of a response. "
            f"The first is on line {failed[0]['line']}: {failed[0]['error']}"
        )
