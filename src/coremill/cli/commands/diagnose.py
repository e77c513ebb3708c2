"""`coremill diagnose`"""

from dataclasses import asdict
from pathlib import Path

import click

from coremill.cli.console import say, say_json
from coremill.cli.options import PATH, engine_options, json_option
from coremill.utils.files import user_path


@click.command()
@click.argument("bundle")
@click.argument("recording", type=PATH)
@engine_options
@json_option
def command(bundle: str, recording: Path, engine: str, compute_units: str | None, as_json: bool) -> int:
    """Find the first fault in another host's calls, and exit 1 if there is one.

    \b
    Example:
      coremill diagnose smollm2 my-calls
    """
    from coremill.bundle import open_runner
    from coremill.checks.diagnosis.diagnose import diagnose

    found = diagnose(open_runner(bundle, engine, compute_units), user_path(recording))
    if as_json:
        say_json(asdict(found))
    elif found.passed:
        say(f"{found.message}\nPASSED against engine {found.engine}.")
    else:
        place = ", ".join(filter(None, (found.package, found.function, found.port)))
        say(f"Call {found.call} ({place}) is the first to depart.\n{found.message}")
        say(f"FAILED against engine {found.engine}: {found.cause}.")
    return 0 if found.passed else 1
