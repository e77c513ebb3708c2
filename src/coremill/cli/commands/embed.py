"""`coremill embed`"""

import io
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from coremill import CoremillError
from coremill.cli.console import note, say
from coremill.cli.options import COUNT, PATH, engine_options, json_option
from coremill.cli.texts import texts_or_lines
from coremill.utils.files import user_path
from coremill.utils.outputs import check_output, write_output


def _as_json(vector: Any) -> str:
    return json.dumps([float(f"{value:.9g}") for value in vector.tolist()])  # nine digits hold a float32


def _json_list(vectors: Iterable[Any]) -> Iterator[str]:
    for index, vector in enumerate(vectors):
        yield (",\n " if index else "[") + _as_json(vector)
    yield "]\n"


def _npy(vectors: Iterable[Any], count: int) -> Iterator[bytes]:
    from numpy.lib.format import write_array_header_1_0

    for index, vector in enumerate(vectors):
        if index == 0:
            header = {"descr": vector.dtype.str, "fortran_order": False, "shape": (count, len(vector))}
            start = io.BytesIO()
            write_array_header_1_0(start, header)
            yield start.getvalue()
        yield vector.tobytes()


@click.command()
@click.argument("bundle")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("--file", metavar="FILE", help="Embed each line of a file, or with - of standard input.")
@click.option("-o", "--output", type=PATH, help="Write the vectors to a .npy or .json file.")
@click.option("--prompt-name", help="One of the model's own prompts, such as query.")
@click.option("--prompt", help='Text to put before each text, such as "query: ".')
@click.option("--dimensions", type=COUNT, help="Keep only the first so many numbers of each vector.")
@click.option(
    "--normalize/--no-normalize", default=None, help="Scale to length 1.  [default: as the model says]"
)
@click.option(
    "--truncate", is_flag=True, help="Read only the start of a long text, as sentence-transformers does."
)
@engine_options
@json_option
def command(
    bundle: str,
    texts: tuple[str, ...],
    file: str | None,
    output: Path | None,
    engine: str,
    compute_units: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Turn texts into vectors. Each is printed as a JSON list, on a line of its own.

    \b
    Example:
      coremill convert sentence-transformers/all-MiniLM-L6-v2 -o minilm
      coremill embed minilm "The ferry leaves at noon."
      coremill embed minilm --file notes.txt -o notes.npy
    """
    from coremill import load

    if output and (output.suffix.lower() not in (".npy", ".json") or user_path(output).is_dir()):
        raise CoremillError(f"{output} cannot hold the vectors. Name a file that ends in .npy or .json.")
    if output and as_json:
        raise CoremillError("Give --output or --json, not both.")
    if output:
        check_output(output, [file])
    lines = texts_or_lines(texts, file)
    opened, started = load(bundle, engine, compute_units), time.perf_counter()
    vectors = opened.stream_embeddings(lines, **options)
    if output is None:
        for piece in _json_list(vectors) if as_json else (f"{_as_json(vector)}\n" for vector in vectors):
            say(piece, end="")
        return
    is_npy = output.suffix.lower() == ".npy"
    pieces = _npy(vectors, len(lines)) if is_npy else map(str.encode, _json_list(vectors))
    write_output(output, pieces)
    note(
        f"Wrote {len(lines):,} vector{'s' * (len(lines) > 1)} to {output} "
        f"[{opened.engine}: {time.perf_counter() - started:.1f} s]"
    )
