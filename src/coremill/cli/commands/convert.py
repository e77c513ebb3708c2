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
from coremill.cli.options import BANDWIDTH, PATH, Decorator, json_option, together
from coremill.utils.units import format_bytes, format_layers

if TYPE_CHECKING:
    from coremill.builder.options import Option

_BUILT_IN = "\0"  # the value of a bare --calibrate, which no path can be
_GROUPS = {
    "What most people need": "output max_size bits context force",
    "The source": "adapter revision",
    "Compression": (
        "int8 lut group head_lut head_group embedding_bits embedding_group share_embeddings precision fit_range"
    ),
    "Calibration": "calibrate no_calibrate rotate tune",
    "Packages and the KV cache": "layout batch step chunks cache ring separate prefix compile",
    "Checks": "dry_run self_test measure",
    "For one kind of model": "patches prompt_length pooling max_questions max_options "
    "sound codec vocoder speaker_encoder voices",
}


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
    elif option.name in ("context", "patches"):
        settings["type"] = lambda text: text if "," in str(text) else click.INT(text)
    elif option.kind in (int, float) and option.name != "max_size":  # which may have a unit
        settings["type"] = option.kind
    return click.option(name, help=re.sub(r"`(\w+)`", lambda keyword: flag(keyword[1]), help), **settings)


class _Grouped(click.Command):
    """A command whose help lists its options under the headings of `_GROUPS`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write each group's options. Any that no group lists come last."""
        left = {
            option.name: record for option in self.get_params(ctx) if (record := option.get_help_record(ctx))
        }
        groups = {
            heading: [left.pop(name) for name in names.split() if name in left]
            for heading, names in _GROUPS.items()
        }
        for heading, records in (groups | {"Other options": list(left.values())}).items():
            with formatter.section(heading):
                formatter.write_dl(records)


@click.command(cls=_Grouped)
@click.argument("model", required=False, metavar="MODEL")
@click.option("-o", "--output", type=PATH, required=True, help="The bundle's folder.")
@together(*map(_flag_for, ConvertOptions.fields().values()))
@click.option(
    "--no-calibrate", is_flag=True, help="Fit palettes to the weights alone: quick, but poor under 6 bits."
)
@json_option
def command(
    model: str | None,
    output: Path,
    calibrate: tuple[str, ...],
    no_calibrate: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Turn a hub id or a checkpoint folder into a bundle.

    By default it has 8-bit weights, a context of up to 4,096 tokens, and a self-test.

    \b
    Example:
      coremill convert HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2
    """
    from coremill import convert
    from coremill.cli.inventory import loss_line, say_reads, steps_table

    started = time.perf_counter()
    files = [file for file in calibrate if file != _BUILT_IN]
    if model is None:  # a bare --calibrate before the model takes it for a file
        model = next((name for name in reversed(files) if not Path(name).is_file()), None)
        if model is None:
            raise click.UsageError("Missing argument 'MODEL'.", click.get_current_context())
        files.remove(model)
    if calibrate and no_calibrate:
        raise click.UsageError("Give --calibrate or --no-calibrate, not both.", click.get_current_context())
    wanted = False if no_calibrate else files or bool(calibrate) or None
    summary = convert(model, output, calibrate=wanted, **options)
    if as_json:
        say_json({**asdict(summary), "path": str(summary.path)})
        return
    done = "Would write" if options["dry_run"] else "Wrote"
    say(
        f"{done} {output}: {summary.architecture}, {summary.layout} layout, {summary.precision}, "
        f"context {summary.context} ({time.perf_counter() - started:.1f} s)"
    )
    say(f"Size: {format_bytes(summary.bytes)}")
    layers = {name: format_layers(summary.layers.get(name, ())) for name in summary.sizes}
    say(table((name, format_bytes(size), layers[name]) for name, size in summary.sizes.items()))
    if summary.steps:
        say("Memory, from each weight held once to a copy for each loaded function, without Core ML's own:")
        say(steps_table(summary.steps))
        if options["dry_run"]:
            say_reads(summary.steps, BANDWIDTH)
    else:
        held = sum(size for name, size in summary.sizes.items() if name.endswith(".mlpackage"))
        say(f"Memory: {format_bytes(held)} of weights, without Core ML's own")
    say(loss_line(summary.loss, "not measured" if summary.bits_per_weight else "no layer is compressed"))
    if summary.bits_per_weight:
        bits = ", ".join(f"{part} {bits:.2f}" for part, bits in summary.bits_per_weight.items())
        say(f"Bits per weight: {bits}")
    for line in summary.remarks:
        say(line)
    has_more = summary.lint_rules and not options["dry_run"]
    more = f" See `coremill lint {shlex.quote(str(output))}`." if has_more else ""
    say(f"Lint: {summary.lint}{more}")
