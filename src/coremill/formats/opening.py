"""Open what a path names: a bundle, or one model alone."""

import glob
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from coremill.errors import CoremillError, OptionError
from coremill.formats.anemll.folder import open_anemll
from coremill.formats.anemll.meta import META_NAME, read_meta
from coremill.formats.coreml.blobs import Absent
from coremill.formats.coreml.reader import read_program
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.integrity import damaged_files, require_whole_weights, weight_files
from coremill.formats.manifest.storage import MANIFEST_NAME, listed_files, read_manifest
from coremill.formats.mil import Program
from coremill.utils.archives import unpacked_bundle
from coremill.utils.files import PathLike, user_path
from coremill.utils.hub import Location, checked_subfolder, locate

_CURE = "Make a bundle with `convert()`."
_MODEL_SUFFIXES = (".mlpackage", ".mlmodelc", ".mlmodel")
_MODEL_FILES = ("Manifest.json", "model.mil")


def _open_own(location: Location) -> tuple[Path, Manifest]:
    folder = location.folder
    cached = set(folder.rglob("*")) if location.hub_id else None
    if location.hub_id:  # the repository may hold other bundles. The oldest manifests list no files
        location.fetch([*map(glob.escape, listed_files(folder / MANIFEST_NAME))] or ["*"])
    manifest = read_manifest(folder)
    fetched = [name for name in weight_files(manifest) if cached is not None and folder / name not in cached]
    if fetched and (damage := damaged_files(folder, manifest, fetched)):
        raise CoremillError(
            f"The download of {location.name} is damaged: {damage[0]} "
            f"Remove it with `hf cache rm model/{location.hub_id}`, and try again."
        )
    return folder, manifest


# By the file that describes a bundle. The first that is there is used.
_READERS: dict[str, Callable[[Location], tuple[Path, Manifest]]] = {
    MANIFEST_NAME: _open_own,
    META_NAME: lambda location: open_anemll(location, read_meta(location.folder / META_NAME)),
}


def _locate_root(path: PathLike, revision: str | None, patterns: Sequence[str]) -> Location:
    local = user_path(path)
    if local.exists() and revision is not None:
        raise OptionError(
            f"`revision` is for hub ids, and {local} is on this machine. Leave it out.", "revision"
        )
    if local.is_file() and local.name in _READERS:
        return Location(local.parent)
    if local.is_file() and local.suffix == ".zip":
        return Location(unpacked_bundle(local))
    if local.exists():
        return Location(local)
    if (
        not isinstance(path, str)
        or path.count("/") != 1
        or path.startswith(("/", ".", "~"))
        or path.endswith("/")
    ):
        raise CoremillError(f"{local} does not exist. {_CURE}")
    return locate(path, revision, patterns)


def _locate_bundle(path: PathLike, revision: str | None = None, subfolder: str | None = None) -> Location:
    prefix = checked_subfolder(subfolder)
    # A checkpoint has only the last of these, and the hub's client complains when no file matches.
    root = _locate_root(path, revision, [prefix + name for name in (*_READERS, "config.json")])
    return replace(root, folder=root.folder / prefix, prefix=prefix)


def is_bundle(path: PathLike) -> bool:
    """Return whether `path` names a bundle rather than a checkpoint. Raises if it is neither here nor on the hub."""
    folder = _locate_bundle(path).folder
    return any((folder / name).exists() for name in _READERS)


def find_bundle(
    path: PathLike, revision: str | None = None, subfolder: str | None = None
) -> tuple[Path, Manifest]:
    """Return the folder and manifest for a folder, a zip or a hub id, without checking the weights."""
    location = _locate_bundle(path, revision, subfolder)
    for name, read in _READERS.items():
        if (location.folder / name).exists():
            return read(location)
    place = f"{path}/{subfolder}" if subfolder else path
    raise CoremillError(f"{place} has no {' or '.join(_READERS)}, so it is not a bundle. {_CURE}")


def open_bundle(
    path: PathLike, revision: str | None = None, subfolder: str | None = None
) -> tuple[Path, Manifest]:
    """Find a bundle in order to run it, which also refuses damaged weights."""
    folder, manifest = find_bundle(path, revision, subfolder)
    require_whole_weights(folder, manifest)
    return folder, manifest


def is_lone_model(path: PathLike) -> bool:
    """Return whether `path` names a single Core ML model rather than a bundle."""
    local = user_path(path)
    return local.suffix in _MODEL_SUFFIXES or any((local / name).exists() for name in _MODEL_FILES)


@dataclass(frozen=True)
class OpenedModel:
    """The programs of a bundle, or of a single model, which has no manifest."""

    folder: Path  # which holds the packages
    programs: dict[str, Program]  # by their paths in it
    manifest: Manifest | None

    @property
    def absent_files(self) -> list[str]:
        """The weight files that are only Git LFS pointers, by their paths in `folder`."""
        constants = (constant for program in self.programs.values() for constant in program.constants())
        files = {constant.file for constant in constants if isinstance(constant, Absent)}
        return sorted(os.path.relpath(file, self.folder) for file in files)


def open_model(path: PathLike) -> OpenedModel:
    """Read the programs of a bundle or of a single model. Weights that were never downloaded are `Absent`."""
    if is_lone_model(path):
        local = user_path(path)
        whole = Path(os.path.normpath(local.absolute()))
        return OpenedModel(whole.parent, {whole.name: read_program(local, needs_weights=False)}, None)
    folder, manifest = find_bundle(path)
    programs = {
        each.path: read_program(folder / each.path, needs_weights=False) for each in manifest.packages
    }
    return OpenedModel(folder, programs, manifest)
