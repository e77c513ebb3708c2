"""`coremill eval`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from coremill.cli.console import say, say_json, table
from coremill.cli.options import PATH, engine_options, json_option, text_or_file


@click.command()
@click.argument("bundles", nargs=-1, required=True)
@click.option("--text", help="Score this text.  [default: two chapters of Python's reference]")
@click.option("--text-file", type=PATH, help="Score the text in a file, of any length.")
@click.option("--against", metavar="MODEL_OR_BUNDLE", help="Also give KL and top-1 agreement with this.")
@click.option("--max-tokens", type=int, help="Use only the start of the text.")
@engine_options
@json_option
def command(
    bundles: tuple[str, ...], text: str | None, text_file: Path | None, as_json: bool, **options: Any
) -> None:
    """Give the size, perplexity and loss of bundles, side by side.

    \b
    Example:
      coremill eval smollm2-92mb smollm2-6bit --against smollm2 --text-file book.txt
    """
    from coremill import evaluate

    results = evaluate(list(bundles), text=text_or_file("--text", text, text_file), **options)
    if as_json:
        say_json(
            [{key: value for key, value in asdict(each).items() if value is not None} for each in results]
        )
        return
    first = results[0]
    rows = [("Bundle", "MB", "Perplexity", "KL", "Top-1")]
    for each in results:
        figures = (
            f"{each.bytes / 1e6:.1f}",
            f"{each.perplexity:.2f}",
            f"{each.kl or 0:.4f}",
            f"{each.top1 or 0:.1%}",
        )
        rows.append((each.bundle, *figures))
    if first.against:
        rows.append((first.against, "", f"{first.reference_perplexity:.2f}", "", ""))
    say(table((row if first.against else row[:3] for row in rows), indent=0))
    say(f"Over {first.tokens:,} tokens, on the engine {first.engine}.")
