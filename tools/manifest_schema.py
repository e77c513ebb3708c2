"""Writes docs/manifest.schema.json from the manifest's own types: `python -m tools.manifest_schema`."""

import json
from pathlib import Path

import msgspec

from coremill.formats.manifest import Manifest

PAGE = Path(__file__).parents[1] / "docs" / "manifest.schema.json"


def render():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Manifest)}
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
