"""Choose a checkpoint's weight files, fetch them and open them."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from coremill.errors import CoremillError, UnsupportedError, warn
from coremill.formats.tensors.safetensors_file import StoredTensor, open_safetensors
from coremill.formats.tensors.torch_file import open_torch_file
from coremill.utils.files import inside, read_json_object
from coremill.utils.hub import Location

Opener = Callable[[Path], Mapping[str, StoredTensor]]

_FORMATS: dict[str, Opener] = {"model.safetensors": open_safetensors, "pytorch_model.bin": open_torch_file}
_OTHER_FORMATS = {".gguf": "GGUF", ".npz": "npz", ".onnx": "ONNX", ".h5": "Keras", ".msgpack": "Flax"}


def _indexed_files(index: Path) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    files = weight_map.values() if isinstance(weight_map, dict) else ()
    if not files or not all(isinstance(file, str) for file in files):
        raise CoremillError(f"{index} has no weight_map from tensor names to files. Download it again.")
    return sorted(set(files))


def _complete_set(folder: Path, single: str) -> list[Path]:
    """Return the single weight file, or the only complete set of `name-00001-of-0000N` shards."""
    if (folder / single).exists():
        return [folder / single]
    stem, suffix = single.split(".")
    runs: dict[int, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if match := re.fullmatch(rf"{stem}-\d+-of-(\d+)\.{suffix}", path.name):
            runs.setdefault(int(match[1]), []).append(path)
    complete = [paths for count, paths in runs.items() if len(paths) == count]
    if runs and len(complete) != 1:
        found = ", ".join(f"{len(paths)} of {count}" for count, paths in runs.items())
        raise CoremillError(f"{folder} has no single complete set of shards ({found}). Download it again.")
    return complete[0] if complete else []


def _choose_files(location: Location, single: str) -> list[Path]:
    folder, index = location.folder, location.folder / f"{single}.index.json"
    if index.exists():
        names = _indexed_files(index)
        paths = [inside(folder, name, index) for name in names]
        location.fetch(names)
        missing = [path.name for path in paths if not path.exists()]
        if not missing:
            return paths
        if len(missing) < len(paths):
            raise CoremillError(
                f"{index} names {', '.join(missing)}, which {folder} lacks. Download it again."
            )
    location.fetch([single, single.replace(".", "-*-of-*.")])
    paths = _complete_set(folder, single)
    if paths and index.exists():
        warn(f"{index} names no file that is present, so {', '.join(p.name for p in paths)} is read instead.")
    return paths


def refuse_other_format(location: Location) -> None:
    """Raise if the folder holds weights in a format such as GGUF or ONNX."""
    for path in sorted(location.folder.iterdir()):
        if name := _OTHER_FORMATS.get(path.suffix):
            raise UnsupportedError(
                f"{path} is in {name} format, which coremill does not read. Use the model's safetensors release."
            )


def open_tensors(location: Location) -> dict[str, StoredTensor]:
    """Fetch a checkpoint's weight files, and return their tensors by stored name, unread."""
    for single, opener in _FORMATS.items():
        tensors: dict[str, StoredTensor] = {}
        for path in _choose_files(location, single):
            shard = opener(path)
            if repeated := sorted(shard.keys() & tensors.keys()):
                raise CoremillError(
                    f"{path} repeats tensor {repeated[0]} of another shard. Download it again."
                )
            tensors.update(shard)
        if tensors:
            return tensors
    refuse_other_format(location)
    raise CoremillError(
        f"{location.name} has no weights: coremill reads {' or '.join(_FORMATS)}, whole or in shards. "
        "For a GGUF or ONNX release, use the model that it was made from."
    )
