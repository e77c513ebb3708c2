"""Architectures, layouts and commands are found by file name, so adding one is adding a file."""

import importlib
import importlib.util
import pkgutil
from types import ModuleType


def module_names(package: str) -> list[str]:
    """The package's own modules, without the shared parts in its subpackages. It is not imported."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.submodule_search_locations
    found = pkgutil.iter_modules(spec.submodule_search_locations)
    return sorted(module.name for module in found if not module.ispkg)


def find_module(package: str, name: str) -> ModuleType | None:
    return importlib.import_module(f"{package}.{name}") if name in module_names(package) else None


def all_modules(package: str) -> list[ModuleType]:
    return [importlib.import_module(f"{package}.{name}") for name in module_names(package)]
