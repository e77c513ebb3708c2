"""`coremill publish`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from coremill.cli.console import note, say, say_json, table
from coremill.cli.options import PATH, json_option, text_or_file
from coremill.utils.units import format_bytes


@click.command()
@click.argument("bundle")
@click.argument("repo")
@click.option("--subfolder", help="The bundle's folder in the repository.  [default: its root]")
@click.option("--private", is_flag=True, help="If the repository is new, keep it private.")
@click.option("--source", metavar="HUB_ID", help="What to call a source that was a local folder.")
@click.option("--text-file", type=PATH, help="Measure the loss on this text.  [default: as in eval]")
@click.option("--measure/--no-measure", default=True, help="Run eval against the source, for the card.")
@click.option("--dry-run", is_flag=True, help="Show the card and the files, and upload nothing.")
@json_option
def command(bundle: str, repo: str, text_file: Path | None, as_json: bool, **options: Any) -> None:
    """Upload a bundle to the Hugging Face hub, with a model card.

    \b
    Example:
      coremill publish smollm2 you/smollm2-coreml --dry-run
    """
    from coremill import publish

    done = publish(bundle, repo, text=text_or_file("--text", None, text_file), **options)
    if as_json:
        say_json(asdict(done))
    elif done.url:
        say(f"Uploaded {len(done.files)} files, {format_bytes(sum(done.files.values()))}: {done.url}")
        if done.deleted:
            note(f"Deleted {len(done.deleted)} files that only the earlier bundle had.")
    else:
        say(done.card)
        note(f"Would upload to {repo}:")
        say(table((name, format_bytes(size)) for name, size in done.files.items()))
