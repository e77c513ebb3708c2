"""Read text and JSON however people saved them, and keep paths inside their folder."""

import codecs
import errno
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from platformdirs import user_cache_path

from coremill.errors import CoremillError

PathLike = str | os.PathLike[str]


MAX_TEXT = 128 << 20  # bytes. The largest tokenizers have a quarter of that
_BLOCK = 1 << 20
_LFS_POINTER = b"version https://git-lfs"


def user_path(path: PathLike) -> Path:
    """Return a path with `~` expanded as a shell does: `~old` is an ordinary name unless there is such a user."""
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
    """Return coremill's folder in the user's cache."""
    with suppress(RuntimeError):
        if (folder := user_cache_path("coremill")).is_absolute():
            return folder
    raise CoremillError("This user has no home folder to keep a cache in. Set XDG_CACHE_HOME to a folder.")


def is_lfs_pointer(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is a Git LFS pointer."""
    return start.startswith(_LFS_POINTER)


def lfs_pointer_error(name: object) -> CoremillError:
    """Return the error for a file that is only a Git LFS pointer."""
    return CoremillError(
        f"{name} is a Git LFS pointer, not the file itself. "
        "Run `git lfs pull` in that folder, or give the model's hub id."
    )


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    """Raise if a file that starts with these bytes is a Git LFS pointer."""
    if is_lfs_pointer(start):
        raise lfs_pointer_error(name)


@contextmanager
def open_input(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file that the user named, with a plain error if it cannot be read."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise CoremillError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        yield file


def read_text_from(file: BinaryIO, name: object, limit: float = MAX_TEXT, errors: str = "strict") -> str:
    """Read UTF-8, UTF-16 or UTF-32 into text with plain newlines. What is not text is refused at its first block."""
    block = file.read(_BLOCK)
    refuse_lfs_pointer(block, name)
    encoding = json.detect_encoding(block)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    pieces, done = [], 0
    while True:
        if done + len(block) > limit:
            raise CoremillError(f"{name} is larger than {limit:,} bytes, which is the limit for this text.")
        try:
            pieces.append(decoder.decode(block, final=not block))
        except UnicodeDecodeError as error:
            raise CoremillError(
                f"{name} is not valid {encoding.upper()} text (at byte {done + error.start}). Save it as UTF-8."
            ) from None
        if "\0" in pieces[-1]:
            raise CoremillError(f"{name} holds NUL bytes, so it is not text. Save it as UTF-8.")
        if not block:
            return "".join(pieces)
        done += len(block)
        block = file.read(_BLOCK)


def read_text(path: Path, limit: float = MAX_TEXT) -> str:
    """Read a text file, as `read_text_from` does."""
    with open_input(path) as file:
        return read_text_from(file, path, limit)


def read_bytes(path: Path) -> bytes:
    """Read a whole file."""
    with open_input(path) as file:
        return file.read()


def parse_json(text: str, name: object) -> Any:
    """Parse JSON. `name` says in an error where it came from."""
    try:
        return json.loads(text)
    except RecursionError:
        raise CoremillError(f"{name} nests JSON too many levels deep. Flatten it.") from None
    except ValueError as error:
        raise CoremillError(f"{name} is not valid JSON: {error}.") from None


def read_json(path: Path) -> Any:
    """Read a JSON file."""
    return parse_json(read_text(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a JSON file that must hold an object."""
    value = read_json(path)
    if not isinstance(value, dict):
        raise CoremillError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_yaml_object(path: Path) -> dict[str, Any]:
    """Read a YAML file that must hold a mapping."""
    import yaml

    try:
        value = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise CoremillError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}.") from None
    if not isinstance(value, dict):
        raise CoremillError(f"{path} must hold a YAML mapping, not a {type(value).__name__}.")
    return value


def inside(folder: Path, relative: str, named_by: object) -> Path:
    """Join a path from the file `named_by` to `folder`, and refuse one that leaves it. Hub caches need links, so
    those pass.
    """
    path = PurePosixPath(relative.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or "\0" in relative or not path.parts:
        raise CoremillError(
            f"{named_by} names {relative!r}, which is not a path inside {folder}. "
            "Get a clean copy from a source that you trust."
        )
    return folder / path


def size_on_disk(path: Path) -> int:
    """Return the bytes in a file, or in all the files under a folder."""
    if path.is_file():
        return path.stat().st_size
    return sum(Path(folder, name).stat().st_size for folder, _, names in os.walk(path) for name in names)


def stem_of(name: str) -> str:
    """Return a model's name without `.mlpackage`, `.mlmodelc` or `.zip`."""
    return re.sub(r"(\.mlmodelc|\.mlpackage)?(\.zip)?/?\Z", "", name, count=1)
