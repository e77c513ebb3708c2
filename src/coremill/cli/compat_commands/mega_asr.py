"""`coremill compat mega-asr`"""

from pathlib import Path
from typing import Any

import click

from coremill.cli.console import say
from coremill.cli.options import COUNT, PATH
from coremill.utils.files import size_on_disk, user_path
from coremill.utils.units import format_bytes


@click.command(context_settings={"show_default": True})
@click.option("--model", required=True, help="A Qwen3-ASR checkpoint, or its extracted decoder.")
@click.option("--output", type=PATH, required=True, help="The .mlpackage to write.")
@click.option("--lut", type=click.IntRange(min=0), default=4, help="Palette bits; 0, or 16 and up, for none.")
@click.option("--per-channel", type=COUNT, default=8, help="Output channels that share one palette.")
@click.option("--context-length", type=COUNT, default=512, help="Cache slots.")
@click.option(
    "--hidden-size", type=int, default=2048, expose_value=False, help="Ignored: the config decides."
)
@click.option("--adapter", help="A LoRA adapter to merge, such as Mega-ASR's own.")
def command(output: Path, **options: Any) -> None:
    """Write Mega-ASR's decoder: one package that takes embeddings, with fp32 compute.

    \b
    Example:
      coremill compat mega-asr --model Qwen3-ASR-1.7B --output decoder.mlpackage
    """
    from coremill.compat.mega_asr import export_decoder

    output = user_path(output)
    export_decoder(output=output, **options)
    say(f"Wrote {output}: {format_bytes(size_on_disk(output))}")
