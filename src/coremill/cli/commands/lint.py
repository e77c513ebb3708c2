"""`coremill lint`"""

import textwrap
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from coremill.cli.console import say, say_json
from coremill.cli.flags import as_flags
from coremill.cli.options import json_option

if TYPE_CHECKING:
    from coremill import Finding, LintReport


def _say_finding(finding: "Finding") -> None:
    first, others = finding.places[0], len(finding.places) - 1
    more = f" ({others} more like it)" if others else ""
    wrapper = textwrap.TextWrapper(100, "", " " * 12, break_on_hyphens=False, break_long_words=False)
    say(f"{finding.level} {finding.rule}: {finding.title}")
    for label, text in (
        ("Where", f"{first.package}, function {first.function}: {first.message}{more}"),
        ("Effect", finding.effect),
        ("Cure", finding.cure),
        ("Evidence", finding.evidence),
    ):
        wrapper.initial_indent = f"  {label:<10}"
        say(wrapper.fill(text))
    say()


def _with_flags(report: "LintReport") -> "LintReport":
    return replace(report, findings=[replace(each, cure=as_flags(each.cure)) for each in report.findings])


@click.command()
@click.argument("path")
@click.option("--strict", is_flag=True, help="Exit 1 on a warning too.")
@click.option("--ignore", multiple=True, metavar="RULE", help="Leave out a rule, such as S12. Repeatable.")
@json_option
def command(path: str, strict: bool, ignore: tuple[str, ...], as_json: bool) -> int:
    """Find what is known to fail on devices, and exit 1 on an error.

    PATH is a bundle, an .mlpackage or an .mlmodelc, made by any tool.

    \b
    Example:
      coremill lint smollm2
    """
    from coremill import lint

    report = _with_flags(lint(path, ignore=[id for ids in ignore for id in ids.split(",")], strict=strict))
    if as_json:
        say_json(report.to_json())
    else:
        for finding in report.findings:
            _say_finding(finding)
        for line in (*(f"Damaged: {each}" for each in report.damaged_files), *report.notes):
            say(line)
        say(f"{path}: {report.summary()}")
        say("The rules come from others' reports. Only a device can show where a model runs.")
    return 0 if report.passed else 1
