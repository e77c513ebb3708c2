"""`coremill convert`"""

import re
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coremill import ConvertOptions
from coremill.cli.console import say, say_json, table
from coremill.cli.flags import flag
from coremill.cli.options import PATH, Decorator, json_option, together
from coremill.utils.units import format_bytes, format_layers

if TYPE_CHECKING:
    from coremill.builder.options import Option

_BUILT_IN = "\0"  # the value of a bare --calibrate, which no path can be


def _flag_for(option: "Option[Any]") -> Decorator:
    """Return the flag for a conversion option. The library checks its value, and fills in the default."""
    name, settings = flag(option.name), dict[str, Any](default=None, metavar=option.metavar)
    shown = option.shown_default or (option.kind is not bool and option.default)
    help = option.help + f"  [default: {shown}]" * bool(shown)
    if option.kind is bool:
        settings["is_flag"] = True
        name += f"/--no-{name[2:]}" * (option.default is None)
    elif option.kind is tuple:
        settings = {"metavar": option.metavar, "is_flag": False, "flag_value": _BUILT_IN, "multiple": True}
        help += " Repeatable."
    elif option.kind is str and option.choices:
        settings["type"] = click.Choice(option.choices)
    elif option.name == "context":
        settings["type"] = lambda text: text if "," in str(text) else click.INT(text)
    elif option.kind in (int, float):
        settings["type"] = option.kind
    return click.option(name, help=re.sub(r"`(\w+)`", lambda keyword: flag(keyword[1]), help), **settings)


@click.command()
@click.argument("model", required=False, metavar="MODEL")
@click.option("-o", "--output", type=PATH, required=True, help="The bundle's folder.")
@together(*map(_flag_for, ConvertOptions.fields().values()))
@json_option
def command(
    model: str | None, output: Path, calibrate: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Turn a hub id or a checkpoint folder into a bundle.

    \b
    Example:
      coremill convert HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2
    """
    from coremill import convert
    from coremill.cli.inventory import steps_table

    started = time.perf_counter()
    files = [file for file in calibrate if file != _BUILT_IN]
    if model is None:  # a bare --calibrate before the model takes it for a file
        model = next((name for name in reversed(files) if not Path(name).is_file()), None)
        if model is None:
            raise click.UsageError("Missing argument 'MODEL'.", click.get_current_context())
        files.remove(model)
    summary = convert(model, output, calibrate=files or bool(calibrate), **options)
    if as_json:
        say_json({**asdict(summary), "path": str(summary.path)})
        return
    done = "Would write" if options["dry_run"] else "Wrote"
    say(
        f"{done} {output}: {summary.architecture}, {summary.layout} layout, {summary.precision}, "
        f"context {summary.context}, {format_bytes(sum(summary.sizes.values()))} of weights "
        f"({time.perf_counter() - started:.1f} s)"
    )
    layers = {name: format_layers(summary.layers.get(name, ())) for name in summary.sizes}
    say(table((name, format_bytes(size), layers[name]) for name, size in summary.sizes.items()))
    if len(summary.steps) > 1 or (summary.steps and options["dry_run"]):
        say(steps_table(summary.steps))
    if summary.bits_per_weight:
        bits = ", ".join(f"{part} {bits:.2f}" for part, bits in summary.bits_per_weight.items())
        say(f"Bits per weight: {bits}")
    for line in summary.remarks:
        say(line)
    has_more = summary.lint_rules and not options["dry_run"]
    more = f" See `coremill lint {shlex.quote(str(output))}`." if has_more else ""
    say(f"Lint: {summary.lint}{more}")
