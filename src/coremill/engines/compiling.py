"""Compile packages with Apple's compiler, and keep the results. This has not yet been run on a Mac."""

import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from coremill.engines import apple
from coremill.errors import CoremillError
from coremill.utils import progress
from coremill.utils.atomic import staged
from coremill.utils.files import cache_folder


def can_compile() -> bool:
    """Return whether this machine has Apple's compiler."""
    return apple.is_mac()


def require_compiler() -> None:
    """Raise unless packages can be compiled here."""
    if not can_compile():
        raise CoremillError(
            "Compiling needs macOS. Convert without it here, and on a Mac run `compile()` on the bundle."
        )
    apple.require_library()


def _has_links(model: Path) -> bool:
    """Return whether a model holds symbolic links, as the hub's cache does. Core ML does not follow them."""
    return any(path.is_symlink() for path in (model, *model.rglob("*")))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another disk, or one with no hard links
        shutil.copyfile(source, target)


def _real_copy(model: Path, target: Path) -> Path:
    if model.is_dir():
        shutil.copytree(model, target, copy_function=_link_or_copy)
    else:
        _link_or_copy(str(model), str(target))
    return target


def _compile(package: Path, target: Path) -> None:
    compile_model = apple.import_coremltools().models.utils.compile_model
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        if _has_links(package):
            package = _real_copy(package, Path(scratch, package.name))
        try:
            compile_model(str(package), str(target))
        except Exception as error:  # coremltools raises plain Exception too
            raise CoremillError(
                f"Core ML could not compile {package.name}: {error}\nA package with a state needs macOS 15 or later."
            ) from error


def compile_packages(packages: Sequence[Path], folder: Path) -> None:
    """Write an `.mlmodelc` into `folder` for each package."""
    for package in progress.track("Compiling", packages):
        _compile(package, folder / f"{package.stem}.mlmodelc")


_SOURCE = "source"  # a link to the package that an entry was compiled from


def _fingerprint(package: Path) -> str:
    paths = sorted(path for path in (package, *package.rglob("*")) if path.is_file())
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((platform.mac_ver(), stamps)).encode()).hexdigest()[:32]


def _drop_outdated(cache: Path) -> None:
    for link in cache.glob(f"*/{_SOURCE}"):
        if not link.parent.name.startswith(".") and _fingerprint(link.readlink()) != link.parent.name:
            shutil.rmtree(link.parent, ignore_errors=True)


def loadable(model: Path) -> Path:
    """Return an `.mlmodelc` of real files for a model, compiling or copying it into the cache if need be.

    It is kept because Core ML remembers its slow work for the Neural Engine by path. Entries whose package has
    changed or gone are dropped when one is added.
    """
    package = model.parent.resolve() / model.name if model.is_file() else model.resolve()
    is_compiled = package.suffix == ".mlmodelc" or (package / "model.mil").exists()
    if is_compiled and not _has_links(package):
        return package
    cache = cache_folder() / "compiled"
    entry = cache / _fingerprint(package)
    if not entry.exists():
        _drop_outdated(cache)
        try:
            with staged(entry, False, "a compiled model", Path.is_dir) as folder:
                (_real_copy if is_compiled else _compile)(package, folder / "model.mlmodelc")
                (folder / _SOURCE).symlink_to(package)
        except CoremillError:
            if not entry.exists():  # else another process was quicker
                raise
    return entry / "model.mlmodelc"
