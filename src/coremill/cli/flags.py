"""Respell the Python keywords in the library's messages as command-line flags."""

import re
from collections.abc import Iterator
from functools import cache

import click

from coremill.cli.discovered import DiscoveredGroup

_KEYWORD = r"""(\w+)(?:=("[^"`]*"|[\w.]+))?"""


@cache
def _names() -> tuple[set[str], set[str]]:
    """Return the names of all commands, and of all their options."""
    group = DiscoveredGroup(package="coremill.cli.commands")
    context = click.Context(group)
    commands = {name: group.get_command(context, name) for name in group.list_commands(context)}
    flags = (flag for each in commands.values() if each for option in each.params for flag in option.opts)
    return set(commands), {flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")}


def flag(keyword: str) -> str:
    """Return the flag for a Python keyword, such as --max-tokens for `max_tokens`."""
    return "--" + keyword.replace("_", "-")


def _words(keywords: str) -> Iterator[str]:
    for name, value in re.findall(_KEYWORD, keywords):
        yield flag(f"no_{name}" if value == "False" else name)
        if value not in ("", "True", "False"):
            yield value.strip('"')


def as_flags(message: str) -> str:
    """Respell a message: `layout="native"` becomes --layout native, and `verify()` becomes its command."""

    def spelled(quoted: re.Match[str]) -> str:
        commands, options = _names()
        if (call := re.fullmatch(r"(\w+)\((.*)\)", quoted[1])) and call[1] in commands:
            return f"`{' '.join(['coremill', call[1], *_words(call[2])])}`"
        if (keyword := re.fullmatch(_KEYWORD, quoted[1])) and keyword[1] in options:
            return " ".join(_words(quoted[1]))
        return quoted[0]

    return re.sub(r"`([^`]+)`", spelled, message)
