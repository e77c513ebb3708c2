"""`coremill inspect`"""

from dataclasses import asdict

import click

from coremill import COMPUTE_UNITS
from coremill.cli.console import say_json
from coremill.cli.options import BANDWIDTH, json_option


@click.command()
@click.argument("path")
@click.option("--placement", is_flag=True, help="On macOS, show where Core ML plans to run each op.")
@click.option(
    "--compute-units",
    type=click.Choice(COMPUTE_UNITS, case_sensitive=False),
    help="For --placement.  [default: all]",
)
@click.option(
    "--bandwidth",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=BANDWIDTH,
    show_default=True,
    metavar="GB/S",
    help="The memory bandwidth for the ceiling on decode steps.",
)
@json_option
def command(path: str, placement: bool, compute_units: str | None, bandwidth: float, as_json: bool) -> None:
    """Show a model's functions, ports, ops, weights and memory.

    PATH is a bundle, an .mlpackage or an .mlmodelc, made by any tool.

    \b
    Example:
      coremill inspect smollm2
    """
    from coremill.checks.inspection.description import describe
    from coremill.cli.inventory import say_description

    if compute_units and not placement:
        raise click.UsageError("--compute-units is for --placement. Add that, or leave it out.")
    description = describe(path, (compute_units or "all") if placement else None)
    if as_json:
        say_json(asdict(description))
    else:
        say_description(description, bandwidth)
