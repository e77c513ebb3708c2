"""`coremill chat`"""

from pathlib import Path
from typing import Any

import click

from coremill.cli.options import engine_options, reply_options


@click.command()
@click.argument("bundle")
@click.option("--system", help="A system message.")
@click.option(
    "--when-full",
    type=click.Choice(["drop", "refuse"]),
    default="drop",
    show_default=True,
    help="Drop the oldest turns, or refuse the message.",
)
@reply_options
@engine_options
def command(
    bundle: str, images: tuple[Path, ...], engine: str, compute_units: str | None, **options: Any
) -> None:
    """Hold a conversation, keeping the cache between turns.

    \b
    Example:
      coremill chat smollm2 --temperature 0.7
    """
    from coremill import load
    from coremill.cli.conversation import converse

    converse(load(bundle, engine, compute_units).chat(**options), list(images))
