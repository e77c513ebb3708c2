"""Read an `.mlmodelc`: the program is in `model.mil`, and its description in `metadata.json`."""

from pathlib import Path
from typing import Any

from coremill.errors import CoremillError
from coremill.formats.coreml.assembly import MalformedError
from coremill.formats.coreml.blob_reader import Blobs
from coremill.formats.coreml.text_parser import parse_functions
from coremill.formats.mil import Program
from coremill.utils import files


def _description(path: Path) -> dict[str, Any]:
    """Core ML itself does not need the file, and some published models come without it."""
    match files.read_json(path) if path.exists() else [{}]:
        case [dict() as description] if isinstance(description.get("userDefinedMetadata", {}), dict):
            return description
    raise CoremillError(f"{path} is damaged: it describes no model. Download or compile the model again.")


def _color_spaces(description: dict[str, Any]) -> dict[str, str]:
    spaces = {}
    for feature in schema if isinstance(schema := description.get("inputSchema"), list) else ():
        match feature:
            case {"name": str(name), "colorspace": str(space)}:
                spaces[name] = space.upper()
    return spaces


def read_compiled(source: Path, blobs: Blobs) -> Program:
    functions = parse_functions(files.read_text(source), blobs)
    if not functions:
        raise MalformedError("it has no function")
    description = _description(source.with_name("metadata.json"))
    default = str(
        description.get("defaultFunctionName") or ("main" if "main" in functions else next(iter(functions)))
    )
    if default not in functions:
        raise MalformedError(f"it lacks its default function, {default!r}")
    functions[default].images = _color_spaces(description)
    metadata = {key: str(value) for key, value in description.get("userDefinedMetadata", {}).items()}
    return Program(functions, default, metadata)
