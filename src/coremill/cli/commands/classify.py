"""`coremill classify`"""

import json

import click

from coremill.cli.console import say
from coremill.cli.options import engine_options, json_option
from coremill.cli.texts import texts_or_lines


@click.command()
@click.argument("bundle")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("--file", metavar="FILE", help="Classify each line of a file, or with - of standard input.")
@click.option("--truncate", is_flag=True, help="Read only the start of a long text.")
@engine_options
@json_option
def command(
    bundle: str,
    texts: tuple[str, ...],
    file: str | None,
    truncate: bool,
    engine: str,
    compute_units: str | None,
    as_json: bool,
) -> None:
    """Print each text's likeliest label and its probability. With --json, every label's.

    \b
    Example:
      coremill convert distilbert/distilbert-base-uncased-finetuned-sst-2-english -o sentiment
      coremill classify sentiment "The ferry was late again."
    """
    from coremill import load

    lines = texts_or_lines(texts, file)
    results = load(bundle, engine, compute_units).classify(lines, truncate=truncate)
    if as_json:
        return say(json.dumps(results))
    for probabilities in results:
        label = max(probabilities, key=probabilities.get)
        say(f"{label}\t{probabilities[label]:.4f}")
