"""`coremill ocr`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from coremill.cli.console import note, say_json
from coremill.cli.options import COUNT, PATH, engine_options, json_option
from coremill.cli.replies import note_speed, say_streaming


@click.command()
@click.argument("bundle")
@click.argument("images", metavar="IMAGE...", type=PATH, nargs=-1, required=True)
@click.option(
    "--task", help="One of the bundle's prompts: page, block, layout or table.  [default: by model]"
)
@click.option("--prompt", help="Your own instruction, in place of a task's.")
@click.option("--max-tokens", type=COUNT, help="For each page.  [default: the task's limit, or the context]")
@click.option("--markdown", is_flag=True, help="Print Markdown, in place of Surya's HTML.")
@engine_options
@json_option
def command(
    bundle: str,
    images: tuple[Path, ...],
    markdown: bool,
    engine: str,
    compute_units: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Read the text in PNG, JPEG, WebP, TIFF, HEIC or PDF files.

    With Surya, --json also has each page's blocks, with their labels and boxes.

    \b
    Example:
      coremill convert HuggingFaceTB/SmolVLM-256M-Instruct -o smolvlm
      coremill ocr smolvlm invoice.png
    """
    from coremill import load

    if markdown and options["task"] in ("layout", "table"):
        message = f"--task {options['task']} finds boxes and no text. Give --json in place of --markdown."
        raise click.UsageError(message, click.get_current_context())
    pages = load(bundle, engine, compute_units).stream_ocr(*images, **options)
    results: list[dict[str, Any]] = []
    for page in pages:
        if len(pages) > 1:
            note(f"[{len(results) + 1}/{len(pages)}] {page.name}")
        if not as_json:
            say_streaming(["\n" * bool(results), page.result().markdown] if markdown else page)
        result = page.result()
        note_speed(result)
        name = click.format_filename(str(page.image))
        results.append({"image": name, "page": page.number, **asdict(result)})
    if as_json:
        say_json(results)
