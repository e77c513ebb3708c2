"""Save a program as an `.mlpackage`. The same program gives the same bytes."""

import json
import uuid
from pathlib import Path

from coremill.formats.coreml.blobs import WEIGHT_FILE, place_blobs, write_blobs
from coremill.formats.coreml.encoding import encode_model
from coremill.formats.mil import Program
from coremill.utils.atomic import staged

_AUTHOR = "com.apple.CoreML"
_ITEMS = {"model.mlmodel": "CoreML Model Specification", "weights": "CoreML Model Weights"}


def _identifier(item: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, item))


def _package_manifest() -> str:
    entries = {
        _identifier(name): {"author": _AUTHOR, "description": text, "name": name, "path": f"{_AUTHOR}/{name}"}
        for name, text in _ITEMS.items()
    }
    manifest = {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": entries,
        "rootModelIdentifier": _identifier("model.mlmodel"),
    }
    return json.dumps(manifest, indent=4) + "\n"


def write_package(program: Program, path: Path) -> None:
    """Write a program as a new `.mlpackage` at `path`."""
    data = path / "Data" / _AUTHOR
    (data / "weights").mkdir(parents=True)
    offsets = write_blobs(path / WEIGHT_FILE, program.constants(), f"Writing {path.name}")
    (data / "model.mlmodel").write_bytes(encode_model(program, offsets))
    (path / "Manifest.json").write_text(_package_manifest())


def package_size(program: Program) -> int:
    """Return the number of bytes that `write_package` would write."""
    offsets, weights = place_blobs(program.constants())
    return weights + len(encode_model(program, offsets)) + len(_package_manifest())


def replace_package(program: Program, path: Path) -> None:
    """Write a package atomically. An earlier package at `path` is replaced, and anything else there is refused."""
    with staged(path, True, "a package", lambda folder: (folder / "Manifest.json").is_file()) as fresh:
        write_package(program, fresh)
