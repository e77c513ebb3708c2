"""A command group with one file for each command."""

import importlib
import importlib.util
import pkgutil
from types import ModuleType
from typing import Any

import click


def module_names(package: str) -> list[str]:
    """The package's own modules, without the shared parts in its subpackages. It is not imported."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.submodule_search_locations
    found = pkgutil.iter_modules(spec.submodule_search_locations)
    return sorted(module.name for module in found if not module.ispkg)


def find_module(package: str, name: str) -> ModuleType | None:
    return importlib.import_module(f"{package}.{name}") if name in module_names(package) else None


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
