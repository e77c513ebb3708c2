"""`coremill decide`"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import click

from coremill import CoremillError, WrongTaskError
from coremill.cli.console import say_json
from coremill.cli.flags import as_flags
from coremill.cli.options import engine_options, read_input
from coremill.cli.request_files import parse_request, request_lines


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
    if (lines := request_lines(data, name)) is None:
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
