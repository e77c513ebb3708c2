"""Writes docs/reference/commands.md from the commands' own help: `python -m tools.commands_page`."""

import inspect
import re
from pathlib import Path

import click

from coremill.cli import coremill

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "commands.md"
OPENING = """\
# Commands

<!-- Generated from the commands by `python -m tools.commands_page`. Do not edit. -->

Results go to standard output, and progress and warnings to standard error. The exit status is 0 for done or
passed, 1 for a failed check, and 2 for bad input. A reply is streamed in whole characters. On a terminal its
control codes are shown and not obeyed; a pipe gets the exact bytes.

In Python each option of `convert` is a keyword, with `_` for `-`.
"""


def _text(help):
    """Markdown that shows the help as it is, with its flags as code."""
    help = re.sub(r" *\[\d*[<=]*x[<>=\d]+\]|; \d*[<=]*x[<>=\d]+", "", help)  # click's notation for a range
    escaped = re.sub(r"[<|*]", r"\\\g<0>", " ".join(help.split())).replace("\\<", "&lt;")
    return re.sub(r"(?<![\w`])--[a-z][\w-]*", r"`\g<0>`", escaped)


def _sections(command, context):
    about, _, examples = inspect.cleandoc(command.help).partition("\b\nExample:\n")
    yield f"## {context.command_path.partition(' ')[2]}\n"
    yield f"`{' '.join([context.command_path, *command.collect_usage_pieces(context)])}`\n"
    yield from (f"{_text(paragraph)}\n" for paragraph in about.strip().split("\n\n"))
    if examples:
        yield f"```text\n{inspect.cleandoc(chr(10) + examples)}\n```\n"
    options = (each for each in command.params if isinstance(each, click.Option))
    records = list(filter(None, (option.get_help_record(context) for option in options)))
    if records:
        rows = (
            f"| `{flags.replace('|', ', ').replace(' RANGE', '')}` | {_text(help)} |"
            for flags, help in records
        )
        yield "\n".join(["| Option | Meaning |", "|---|---|", *rows, ""])
    yield from _commands(command, context)


def _commands(group, context):
    for name in group.list_commands(context) if isinstance(group, click.Group) else ():
        command = group.get_command(context, name)
        yield from _sections(command, click.Context(command, context, name))


def render():
    return "\n".join([OPENING, *_commands(coremill, click.Context(coremill, info_name="coremill"))])


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
