"""A command group with one file for each command."""

import importlib
import pkgutil
from typing import Any, cast

import click


def module_names(package: str) -> list[str]:
    """Return the names of a package's modules, but not of its subpackages, without importing them."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return sorted(module.name for module in modules if not module.ispkg)


class DiscoveredGroup(click.Group):
    """A group whose commands are the modules of `package`. Each holds a `command`, and imports the library late."""

    def __init__(self, *arguments: Any, package: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the commands' names, without importing their modules."""
        return [name.replace("_", "-") for name in module_names(self._package)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return the named command, or return None if there is none."""
        name = cmd_name.replace("-", "_")
        if name not in module_names(self._package):
            return None
        return cast(click.Command, importlib.import_module(f"{self._package}.{name}").command)
