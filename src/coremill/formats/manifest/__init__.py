"""`coremill.json`: what a host needs to know to run a bundle. docs/reference/bundle-format.md specifies it."""

from coremill.formats.manifest.schema import (
    Call,
    FunctionEntry,
    Manifest,
    PackageEntry,
    Plan,
    Port,
    Settings,
    Source,
    StateEntry,
    TableEntry,
    TextSettings,
)

__all__ = [
    "Call",
    "FunctionEntry",
    "Manifest",
    "PackageEntry",
    "Plan",
    "Port",
    "Settings",
    "Source",
    "StateEntry",
    "TableEntry",
    "TextSettings",
]
