"""Writes docs/reference/manifest.schema.json from the manifest's own types: `python -m tools.manifest_schema`."""

import json
from functools import reduce
from operator import or_
from pathlib import Path

import msgspec

from coremill.formats.manifest import Manifest
from coremill.registry import all_hooks

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "manifest.schema.json"


def render():
    recipe = reduce(or_, all_hooks("recipe")) | None
    typed = msgspec.defstruct("Manifest", [("recipe", recipe, None)], bases=(Manifest,), kw_only=True)
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(typed)}
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
