"""Unpack zipped models into the user's cache folder, once."""

import hashlib
import os
import shutil
import stat
import threading
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from coremill.errors import CoremillError
from coremill.utils import progress
from coremill.utils.atomic import staged
from coremill.utils.files import cache_folder, inside, refuse_lfs_pointer

_MAX_FILES = 10_000
_MAX_RATIO = 50  # weights shrink by a few percent, and a program's text about twentyfold
_ALWAYS_ALLOWED_BYTES = 256 << 20
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile stops these at their declared size
_STAMP = ".coremill-source"
_CURE = "Get a clean copy from a source that you trust."
_unpacking = threading.Lock()


def _members(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    members = [m for m in archive.infolist() if not (m.filename.endswith("/") or "__MACOSX/" in m.filename)]
    total, size = sum(member.file_size for member in members), path.stat().st_size
    if len(members) > _MAX_FILES or total > max(_ALWAYS_ALLOWED_BYTES, _MAX_RATIO * size):
        raise CoremillError(
            f"{path} has {size} bytes and expands to {total} in {len(members)} files, which no model does. {_CURE}"
        )
    for member in members:
        inside(Path(path.stem), member.filename, path)
        if not 0 <= member.header_offset < size:
            raise zipfile.BadZipFile(f"{member.filename!r} lies outside it")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise CoremillError(f"{path} holds the link {member.filename!r} in place of a file. {_CURE}")
        if member.compress_type not in _BOUNDED_METHODS or member.flag_bits & 1:
            raise CoremillError(f"{path} is encrypted, or not packed with deflate. Unzip it yourself.")
    return members


def _extract(path: Path, target: Path) -> None:
    """Unzip into `target`, leaving out folders that only wrap the content."""
    with path.open("rb") as file:
        refuse_lfs_pointer(file.read(64), path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(archive, path)
            names = [inside(Path(), member.filename, path) for member in members]
            wrapper = os.path.commonpath([name.parent for name in names if name.name != ".DS_Store"])
            wanted = [pair for pair in zip(members, names, strict=True) if pair[1].is_relative_to(wrapper)]
            for member, name in progress.track(f"Unpacking {path.name}", wanted):
                destination = target / name.relative_to(wrapper)
                destination.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, destination.open("xb") as sink:
                    shutil.copyfileobj(source, sink)
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError),
        *(FileExistsError, NotADirectoryError),  # two entries claim one path
    ) as error:
        raise CoremillError(f"{path} is damaged or empty ({error}). Download it again.") from None


def _cached(source: Path, archives: Sequence[Path], fill: Callable[[Path], None]) -> Path:
    """Return the cache folder for `source`. `fill` makes it anew whenever an archive changes."""
    key = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    entry = cache_folder() / "unpacked" / f"{source.stem}-{key}"
    neighbours = sorted(path.name for path in source.iterdir()) if source.is_dir() else []
    versions = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in archives]
    stamp = ascii([neighbours, versions])
    with _unpacking:
        if not ((entry / _STAMP).is_file() and (entry / _STAMP).read_text() == stamp):
            with staged(entry, True, "an unpacked bundle", Path.is_dir) as folder:
                fill(folder)
                (folder / _STAMP).write_text(stamp)
    return entry


def unpacked_bundle(archive: Path) -> Path:
    """Return the cache folder that holds a zipped bundle's contents."""
    return _cached(archive, [archive], lambda folder: _extract(archive, folder))


def with_models_unpacked(folder: Path, archives: Sequence[str]) -> Path:
    """Return a cached stand-in for `folder`, with each of `archives` unpacked and links to the rest."""

    def fill(view: Path) -> None:
        for name in archives:
            _extract(folder / name, view / name.removesuffix(".zip"))
        for path in folder.resolve().iterdir():
            if path.name != _STAMP and not (view / path.name).exists():
                (view / path.name).symlink_to(path)

    return _cached(folder, [folder / name for name in archives], fill)
