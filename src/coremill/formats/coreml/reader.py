"""Read a saved model. Weights are mapped, not loaded."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.coreml.assembly import MalformedError
from coremill.formats.coreml.blobs import Blobs
from coremill.formats.coreml.decoding import decode_model, parse_model
from coremill.formats.coreml.text_parser import parse_functions
from coremill.formats.mil import Program
from coremill.utils import files


def _description(path: Path) -> dict[str, Any]:
    """Read `metadata.json`. Core ML does not need it, and some published models come without it."""
    match files.read_json(path) if path.exists() else [{}]:
        case [dict() as description] if isinstance(description.get("userDefinedMetadata", {}), dict):
            return description
    raise CoremillError(f"{path} is damaged: it describes no model. Download or compile the model again.")


def _color_spaces(description: dict[str, Any]) -> dict[str, str]:
    spaces = {}
    schema = description.get("inputSchema")
    for feature in schema if isinstance(schema, list) else ():
        match feature:
            case {"name": str(name), "colorspace": str(space)}:
                spaces[name] = space.upper()
    return spaces


def read_compiled(source: Path, blobs: Blobs) -> Program:
    """Read a program from the `model.mil` of an `.mlmodelc`."""
    functions = parse_functions(files.read_text(source), blobs)
    if not functions:
        raise MalformedError("it has no function")
    description = _description(source.with_name("metadata.json"))
    fallback = "main" if "main" in functions else next(iter(functions))
    default = str(description.get("defaultFunctionName") or fallback)
    if default not in functions:
        raise MalformedError(f"it lacks its default function, {default!r}")
    functions[default].images = _color_spaces(description)
    metadata = {key: str(value) for key, value in description.get("userDefinedMetadata", {}).items()}
    return Program(functions, default, metadata)


def _root_model(package: Path) -> Path:
    path = package / "Manifest.json"
    manifest = files.read_json_object(path)
    try:
        relative = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
    except (KeyError, TypeError):
        relative = None
    if not isinstance(relative, str):
        raise CoremillError(
            f"{path} is damaged: it names no root model. Download or convert the model again."
        )
    return files.inside(package / "Data", relative, path)


def _source(path: Path) -> Path:
    """Return the file that holds a model's program."""
    if not path.exists():
        raise CoremillError(f"{path} does not exist. Give the path of an .mlpackage or an .mlmodelc.")
    if (path / "model.mil").exists():
        return path / "model.mil"
    if (path / "Manifest.json").exists():
        return _root_model(path)
    if path.suffix == ".mlmodel":
        return path
    if (path / "model.espresso.net").exists() or (path / "model0").exists():
        raise UnsupportedError(
            f"{path} is a compiled neural network or pipeline, and coremill reads only ML Programs. "
            'Convert it again with convert_to="mlprogram".'
        )
    raise CoremillError(
        f"{path} holds neither Manifest.json nor model.mil. Give a whole .mlpackage or .mlmodelc folder."
    )


@contextmanager
def _naming(source: Path) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        raise CoremillError(f"{source} is damaged: {error}. Download or convert the model again.") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot read {source}. {error}") from None


def _message(source: Path) -> Any:
    data = files.read_bytes(source)
    files.refuse_lfs_pointer(data, source)
    return parse_model(data)


def read_specification(path: Path) -> Any:
    """Read a package's `Model` message."""
    source = _source(path)
    if source.suffix == ".mil":
        raise CoremillError(
            f"{path} is compiled, so it holds no specification. Load its .mlpackage for that."
        )
    with _naming(source):
        return _message(source)


def read_program(path: Path, needs_weights: bool = True) -> Program:
    """Read an `.mlpackage` or an `.mlmodelc`. Without `needs_weights`, its weights may be Git LFS pointers."""
    source = _source(path)
    with _naming(source), closing(Blobs(source, needs_weights)) as blobs:
        if source.suffix == ".mil":
            return read_compiled(source, blobs)
        return decode_model(_message(source), blobs)
