"""`coremill rerank`"""

import json
from typing import Any

import click

from coremill.cli.console import say
from coremill.cli.options import COUNT, engine_options, json_option
from coremill.cli.texts import texts_or_lines


@click.command()
@click.argument("bundle")
@click.argument("query")
@click.argument("documents", metavar="[DOCUMENT]...", nargs=-1)
@click.option(
    "--file", metavar="FILE", help="Read a document from each line of a file, or with - of standard input."
)
@click.option("--top", type=COUNT, help="Print only the best so many.")
@click.option("--prompt-name", help="One of the model's own instructions.")
@click.option("--prompt", help="The instruction, for a model that takes one.")
@click.option("--truncate", is_flag=True, help="Cut a long pair, as sentence-transformers does.")
@engine_options
@json_option
def command(
    bundle: str,
    query: str,
    documents: tuple[str, ...],
    file: str | None,
    top: int | None,
    engine: str,
    compute_units: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Sort documents by how well they answer a query. Each line has a score, the document's index and its text.

    \b
    Example:
      coremill convert cross-encoder/ms-marco-MiniLM-L6-v2 -o reranker
      coremill rerank reranker "When does the boat depart?" "Buy lemons." "The ferry leaves at noon."
    """
    from coremill import load

    texts = texts_or_lines(documents, file)
    scores = load(bundle, engine, compute_units).rerank(query, texts, **options).tolist()
    order = sorted(range(len(texts)), key=lambda index: -scores[index])[:top]
    if as_json:
        return say(json.dumps([{"index": index, "score": scores[index]} for index in order]))
    for index in order:
        say(f"{scores[index]:.4f}\t{index}\t{' '.join(texts[index].split())}")
