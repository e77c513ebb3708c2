"""One file for each tensor contract, holding a `LAYOUT`."""

from coremill.builder.layouts.parts.bundle import Layout
from coremill.errors import UnsupportedError
from coremill.utils.discovery import find_module, module_names


def find_layout(name: str) -> Layout:
    if module := find_module(__name__, name):
        layout: Layout = module.LAYOUT
        return layout
    raise UnsupportedError(f"There is no layout {name!r}. Choose from: {', '.join(module_names(__name__))}.")
