"""`coremill verify`"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from coremill.cli.console import note, say_json
from coremill.cli.flags import as_flags
from coremill.cli.options import PATH, engine_options, json_option, text_or_file
from coremill.utils.outputs import check_output


def _named(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("Give NAME=SOURCE, such as codec=DIR.")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command()
@click.argument("bundle")
@click.option(
    "--against", metavar="MODEL", help="The source model.  [default: the one that the manifest names]"
)
@click.option("--adapter", metavar="DIR", help="Merge this into the source.  [default: the manifest's]")
@click.option(
    "--sources",
    metavar="NAME=SOURCE",
    multiple=True,
    callback=_named,
    help="A component's checkpoint, such as codec=DIR. Repeatable.  [default: the manifest's]",
)
@click.option("--text", help="Check on this text.  [default: a built-in sample]")
@click.option("--text-file", type=PATH, help="Check on the text in a file.")
@click.option("--image", type=PATH, help="Check on this image, with --text as the instruction.")
@click.option("--audio", type=PATH, help="Check on this recording, with --text as the context text.")
@click.option("--max-kl", type=float, help="Fail if the KL divergence from the source is above this.")
@click.option("--report", "page", type=PATH, metavar="FILE.html", help="Also write the results as one page.")
@engine_options
@json_option
def command(
    bundle: str, text: str | None, text_file: Path | None, page: Path | None, as_json: bool, **options: Any
) -> int:
    """Compare a bundle, or a lone embeds or plapre package, with transformers.

    It exits 1 if the two depart, and 3 if the graph could not be judged.

    \b
    Example:
      coremill verify smollm2 --engine fp16
    """
    from coremill import verify
    from coremill.checks.report.page import check_page_path, write_page
    from coremill.cli.verdict import say_report

    if page:
        check_page_path(page)
        check_output(page, [text_file, options["image"], options["audio"]])
    report = verify(bundle, text=text_or_file("--text", text, text_file), **options)
    report = replace(report, notes=list(map(as_flags, report.notes)))
    if as_json:
        say_json(report.to_json())
    else:
        say_report(report)
    if page:
        write_page(report, page, as_flags)
        note(f"Wrote {page}.")
    return {"passed": 0, "failed": 1, "not judged": 3}[report.verdict]
