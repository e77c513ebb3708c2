"""`coremill compat anemll`"""

from pathlib import Path
from typing import Any

import click

from coremill.cli.console import note, say
from coremill.cli.options import COUNT, PATH, Decorator
from coremill.utils.files import user_path

_STEP = click.IntRange(1, 8)
_TRIAL_PROMPT, _TRIAL_TOKENS = "What is a llama?", 24


def _width(flag: str, part: str, default: str) -> Decorator:
    return click.option(
        flag,
        type=click.Choice(["1", "2", "3", "4", "6", "8", "none", ""]),
        metavar="BITS",
        default=default,
        show_default=True,
        callback=lambda context, option, value: int(value) if value.isdigit() else None,
        help=f"The palette width of the {part}, or none.",
    )


def _trial_chat(output: Path) -> None:
    from coremill.bundle import bundle_on, open_runner
    from coremill.cli.replies import note_speed, say_streaming

    runner = open_runner(output)
    if runner.manifest.text.tokenizer is None:
        note("Step 8 is skipped: the bundle has no tokenizer.")
        return
    context, templated = runner.manifest.context, runner.manifest.text.chat_template is not None
    say(f"Step 8: {_TRIAL_PROMPT}")
    # A template's own text can fill a very small context.
    reply = bundle_on(runner).stream(
        _TRIAL_PROMPT, raw=not templated or context < 128, max_tokens=_TRIAL_TOKENS
    )
    say_streaming(reply)
    note_speed(reply.result())


@click.command()
@click.option("--model", required=True, help="A checkpoint folder, or a hub id.")
@click.option("--output", type=PATH, required=True, help="The bundle's folder, which may hold earlier steps.")
@click.option("--context", type=COUNT, default=512, show_default=True, help="Tokens.")
@click.option("--batch", type=COUNT, default=64, show_default=True, help="Tokens in a prefill block.")
@_width("--lut1", "embeddings", "none")
@_width("--lut2", "layers", "4")
@_width("--lut3", "head", "6")
@click.option("--chunk", "chunks", type=COUNT, default=2, show_default=True, help="Packages of layers.")
@click.option("--prefix", help="The start of each file's name.  [default: by architecture]")
@click.option("--restart", type=_STEP, default=1, show_default=True, help="The first step to run.")
@click.option("--only", type=_STEP, help="Run this step alone.")
@click.option("--skip-check", is_flag=True, expose_value=False, help="Accepted; there is nothing to check.")
@click.option("--calibrate", is_flag=True, help="Fit the palettes on built-in samples. Slower, and better.")
def command(
    model: str,
    output: Path,
    lut1: int | None,
    lut2: int | None,
    lut3: int | None,
    restart: int,
    only: int | None,
    calibrate: bool,
    **options: Any,
) -> None:
    """Convert a model with the flags and defaults of ANEMLL's convert_model.sh.

    Steps: 1 embeddings, 2 head, 3 to 5 chunks, 6 compile (macOS), 7 tokenizer and meta.yaml, 8 trial chat.

    \b
    Example:
      coremill compat anemll --model HuggingFaceTB/SmolLM2-135M-Instruct --output smollm2 --lut2 6
    """
    from coremill.builder.compress.scheme import warn_if_narrow
    from coremill.builder.options import PLAIN
    from coremill.compat.anemll import CHAT, COMPILE, run_steps
    from coremill.engines.compiling import can_compile, require_compiler

    output, steps = user_path(output), {only} if only else set(range(restart, CHAT + 1))
    if only == COMPILE:
        require_compiler()
    if COMPILE in steps and not can_compile():
        steps.remove(COMPILE)
        note("Step 6 is skipped, as compiling needs macOS. There, run this again with --only 6.")
    if not calibrate and min(steps) < COMPILE:
        warn_if_narrow(lut2, "Add --calibrate, or use --lut2 6.")
    building = steps - {CHAT}
    if building:
        options |= {"embedding_bits": lut1, "lut": lut2, "head_lut": lut3 or PLAIN}
        for name in run_steps(model, output, building, options, calibrate):
            say(f"Wrote {output / name}")
    if CHAT in steps:
        _trial_chat(output)
