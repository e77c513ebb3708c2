"""`coremill upgrade`"""

import click

from coremill.cli.console import say, say_json
from coremill.cli.options import json_option


@click.command()
@click.argument("bundle")
@json_option
def command(bundle: str, as_json: bool) -> None:
    """Save an older bundle's manifest in the current format. Weights are not touched.

    A bundle in ANEMLL's format gets a manifest, with which the Swift package can open it.

    \b
    Example:
      coremill upgrade smollm2
    """
    from coremill import upgrade

    was_older = upgrade(bundle)
    if as_json:
        say_json({"path": bundle, "upgraded": was_older})
    else:
        say(f"Upgraded {bundle}." if was_older else f"{bundle} is already in the current format.")
