"""`coremill compile`"""

from pathlib import Path

import click

from coremill.cli.console import say
from coremill.cli.options import PATH


@click.command()
@click.argument("bundle")
@click.option("-o", "--output", type=PATH, help="The folder for the models.  [default: the bundle's]")
@click.option("--force", is_flag=True, help="Replace compiled models that are there.")
def command(bundle: str, output: Path | None, force: bool) -> None:
    """On macOS, compile a bundle's packages into .mlmodelc folders.

    \b
    Example:
      coremill compile smollm2
    """
    from coremill import compile_bundle

    for model in compile_bundle(bundle, output, force=force):
        say(f"Wrote {model}")
