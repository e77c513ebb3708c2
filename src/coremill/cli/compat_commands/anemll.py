"""`coremill compat anemll`"""

import re
from pathlib import Path
from typing import Any

import click

from coremill import CoremillError
from coremill.builder.options import ALL_ROWS, PLAIN, WIDTHS
from coremill.cli.console import note, say
from coremill.cli.options import COUNT, PATH, Decorator, together
from coremill.utils.files import user_path

_STEP = click.IntRange(1, 8)
_TRIAL_PROMPT, _TRIAL_TOKENS = "What is a llama?", 24
_GROUP = 8
_Palette = tuple[int, int] | None  # bits, and the rows of a group
_REFUSED = {
    "--argmax": "coremill writes only heads that give logits. Leave it out: hosts take the same token from those.",
    "--split-rotate": "coremill writes no rotating functions. For a context past a sliding window, use `convert()`.",
    "--static-prefill-slice": "coremill's prefill always writes at current_pos, and takes no update_mask.",
    "--allow-missing-weights": "a model that lacks weights gives wrong text. Get the whole checkpoint.",
    "--clamp": "clamping changes the model's results. Use --fp16-scale auto, which does not.",
}
_ACCEPTED = {
    "--skip-check": "there is nothing to check",
    "--skip-anemll-dedup": "a chunk's functions always share their weights",
    "--dynamic-prefill-slice": "prefill always works so",
    "--single-cache": "there is always one cache",
    "--force-mlprogram-compile": "every package is an ML Program",
}


def _read_palette(context: click.Context, option: click.Parameter, value: str) -> _Palette:
    if value.lower() in ("", "none", "no", "false"):
        return None
    found = re.fullmatch(r"(\d)(?:,(\d{1,6}|tensor))?", value.lower())
    if not found or int(found[1]) not in WIDTHS:
        widths = ", ".join(map(str, WIDTHS))
        raise click.BadParameter(f"{value!r}. Give BITS or BITS,GROUP with {widths} bits, or none.")
    return int(found[1]), int((found[2] or str(_GROUP)).replace("tensor", "0")) or ALL_ROWS


def _palette(flag: str, part: str, default: str) -> Decorator:
    return click.option(
        flag,
        metavar="BITS[,GROUP]",
        default=default,
        show_default=True,
        callback=_read_palette,
        help=f"Palettes for the {part}, or none. A group of 0 or tensor is one palette.",
    )


def _read_chunks(context: click.Context, option: click.Parameter, value: str) -> int | None:
    return None if value == "auto" else int(COUNT(value, option, context))


def _read_scale(context: click.Context, option: click.Parameter, value: str | None) -> bool | None:
    if value not in (None, "auto"):
        click.FloatRange(0, min_open=True)(value, option, context)
        note(f"--fp16-scale {value} counts as auto: the scales are fitted on samples.")
    return None if value is None else True


def _refuse(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        raise CoremillError(f"{option.opts[0]} is not supported: {_REFUSED[option.opts[0]]}")


_other_flags = together(
    *(
        click.option(flag, is_flag=True, expose_value=False, help=f"Accepted; {reason}.")
        for flag, reason in _ACCEPTED.items()
    ),
    *(
        click.option(flag, is_flag=flag != "--clamp", expose_value=False, hidden=True, callback=_refuse)
        for flag in _REFUSED
    ),
)


def _palette_options(embeddings: _Palette, layers: _Palette, head: _Palette) -> dict[str, int]:
    """Return `convert`'s options for the palettes of the three parts."""
    options = {"head_lut": PLAIN}
    for names, palette in (
        (("embedding_bits", "embedding_group"), embeddings),
        (("lut", "group"), layers),
        (("head_lut", "head_group"), head),
    ):
        options.update(zip(names, palette or (), strict=False))
    return options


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
@_palette("--lut1", "embeddings", "none")
@_palette("--lut2", "layers", "4")
@_palette("--lut3", "head", "6")
@click.option("--no-lut", is_flag=True, help="Use no palettes at all.")
@click.option(
    "--chunk",
    "chunks",
    metavar="COUNT|auto",
    default="2",
    show_default=True,
    callback=_read_chunks,
    help="Packages of layers.",
)
@click.option("--max-chunk-mb", type=COUNT, default=950, show_default=True, help="The size for --chunk auto.")
@click.option("--chunk-no", type=COUNT, help="Write only this one of the chunks.")
@click.option(
    "--fp16-scale",
    "fit_range",
    metavar="auto|FACTOR",
    callback=_read_scale,
    help="Rescale activations to fit fp16.",
)
@click.option("--prefix", help="The start of each file's name.  [default: by architecture]")
@click.option("--restart", type=_STEP, default=1, show_default=True, help="The first step to run.")
@click.option("--only", type=_STEP, help="Run this step alone.")
@_other_flags
@click.option("--calibrate", is_flag=True, help="Fit the palettes on built-in samples. Slower, and better.")
def command(
    model: str,
    output: Path,
    lut1: _Palette,
    lut2: _Palette,
    lut3: _Palette,
    no_lut: bool,
    max_chunk_mb: int,
    chunk_no: int | None,
    restart: int,
    only: int | None,
    **options: Any,
) -> None:
    """Convert a model with the flags and defaults of ANEMLL's convert_model.sh.

    Steps: 1 embeddings, 2 head, 3 to 5 chunks, 6 compile (macOS), 7 tokenizer and meta.yaml, 8 trial chat.

    \b
    Example:
      coremill compat anemll --model HuggingFaceTB/SmolLM2-135M-Instruct --output smollm2 --lut2 6
    """
    from coremill.builder.compress.scheme import warn_if_narrow
    from coremill.compat.anemll import CHAT, COMPILE, run_steps
    from coremill.engines.compiling import can_compile, require_compiler

    output, steps = user_path(output), {only} if only else set(range(restart, CHAT + 1))
    if only == COMPILE:
        require_compiler()
    if COMPILE in steps and not can_compile():
        steps.remove(COMPILE)
        note("Step 6 is skipped, as compiling needs macOS. There, run this again with --only 6.")
    options |= {} if no_lut else _palette_options(lut1, lut2, lut3)
    if not options["calibrate"] and min(steps) < COMPILE:
        warn_if_narrow(options.get("lut"), "Add --calibrate, or use --lut2 6.")
    building = steps - {CHAT}
    if building:
        for name in run_steps(model, output, building, options, max_chunk_mb, chunk_no):
            say(f"Wrote {output / name}")
    if CHAT in steps:
        _trial_chat(output)
