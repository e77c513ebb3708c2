"""Read text and JSON however people saved them, and keep paths inside their folder."""

import errno
import json
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from platformdirs import user_cache_path

from coremill.errors import CoremillError

PathLike = str | os.PathLike[str]


_LFS_POINTER = b"version https://git-lfs"


def user_path(path: PathLike) -> Path:
    """As a shell reads it: `~old` is a name like any other, unless there is such a user."""
    if "\0" in os.fspath(path):
        raise CoremillError(f"{os.fspath(path)!r} holds a NUL character, which no path can.")
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for that)
    try:
        expanded.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise CoremillError(f"{expanded} is a link that leads back to itself. Mend the link.") from None
    return expanded


def cache_folder() -> Path:
    with suppress(RuntimeError):
        if (folder := user_cache_path("coremill")).is_absolute():
            return folder
    raise CoremillError("This user has no home folder to keep a cache in. Set XDG_CACHE_HOME to a folder.")


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(_LFS_POINTER)


def lfs_pointer_error(name: object) -> CoremillError:
    return CoremillError(
        f"{name} is a Git LFS pointer, not the file itself. "
        "Run `git lfs pull` in that folder, or give the model's hub id."
    )


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    if is_lfs_pointer(start):
        raise lfs_pointer_error(name)


def decode_text(data: bytes, name: object) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or UTF-32."""
    refuse_lfs_pointer(data, name)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise CoremillError(
            f"{name} is not valid {encoding.upper()} text (at byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise CoremillError(f"{name} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CoremillError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def parse_json(text: str, name: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise CoremillError(f"{name} nests JSON too many levels deep. Flatten it.") from None
    except ValueError as error:
        raise CoremillError(f"{name} is not valid JSON: {error}.") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise CoremillError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_yaml_object(path: Path) -> dict[str, Any]:
    import yaml

    try:
        value = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise CoremillError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}.") from None
    if not isinstance(value, dict):
        raise CoremillError(f"{path} must hold a YAML mapping, not a {type(value).__name__}.")
    return value


def inside(folder: Path, relative: str, named_by: object) -> Path:
    """The file that `named_by` calls `relative`. Links are allowed: hub caches are made of them."""
    path = PurePosixPath(relative.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or "\0" in relative or not path.parts:
        raise CoremillError(
            f"{named_by} names {relative!r}, which is not a path inside {folder}. "
            "Get a clean copy from a source that you trust."
        )
    return folder / path


def size_on_disk(path: Path) -> int:
    if path.is_file():
        return path.stat().st_size
    return sum(Path(folder, name).stat().st_size for folder, _, names in os.walk(path) for name in names)


def stem_of(name: str) -> str:
    """A model's name, whether it is a package, compiled or zipped."""
    return re.sub(r"(\.mlmodelc|\.mlpackage)?(\.zip)?/?\Z", "", name, count=1)
