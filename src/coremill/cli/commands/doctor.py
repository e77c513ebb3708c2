"""`coremill doctor`"""

import tempfile
from pathlib import Path

import click

from coremill.cli.console import say, say_json
from coremill.cli.flags import as_flags
from coremill.cli.options import COUNT, json_option


@click.command()
@click.argument("bundle", required=False)
@click.option("--timeout", type=COUNT, default=900, show_default=True, help="Seconds for each trial.")
@json_option
def command(bundle: str | None, timeout: int, as_json: bool) -> int:
    """Check this machine and a bundle, and exit 1 on a fault.

    On a Mac it tries each compute unit, and recommends one. With no BUNDLE it tries small built-in models.
    The report is Markdown, and names no folder of yours.

    \b
    Example:
      coremill doctor smollm2
    """
    import msgspec

    from coremill.checks.doctor.examine import examine
    from coremill.checks.doctor.results import as_markdown
    from coremill.conversion.random_models import convert_random_models

    if bundle is not None:
        found = examine({"Bundle": bundle}, timeout)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            found = examine(convert_random_models(Path(scratch)), timeout)
    if as_json:
        say_json({"passed": found.passed, **msgspec.to_builtins(found)})
    else:
        say(as_flags(as_markdown(found)))
    return 0 if found.passed else 1
