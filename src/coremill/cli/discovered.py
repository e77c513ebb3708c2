"""A command group with one file for each command."""

from typing import Any

import click

from coremill.utils.discovery import find_module, module_names


class DiscoveredGroup(click.Group):
    """Each module of `package` holds a `command`, and imports the library only when that runs."""

    def __init__(self, *arguments: Any, package: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name.replace("_", "-") for name in module_names(self._package)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = find_module(self._package, cmd_name.replace("-", "_"))
        return module.command if module else None
