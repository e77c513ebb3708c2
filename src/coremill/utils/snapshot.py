"""Notice that files changed after they were opened."""

import os
from collections.abc import Iterable
from pathlib import Path

from coremill.errors import CoremillError

_Stamp = tuple[tuple[int, int], tuple[int, int]]  # which file it is; its size and when it was written


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns)


def files_of(path: Path) -> list[Path]:
    """Return a folder's files at any depth, or a file itself."""
    return [Path(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]


class Snapshot:
    """The identities, sizes and times of some files. `consequence` follows a changed file's name in the error."""

    def __init__(
        self, paths: Iterable[Path], consequence: str, error: type[CoremillError] = CoremillError
    ) -> None:
        self._error = error
        self._stamps = {path: _stamp(path) for path in map(Path.absolute, paths)}
        self._consequence = consequence

    def __repr__(self) -> str:
        return f"Snapshot({sorted(self._stamps.items())})"

    def require_same(self) -> None:
        """Raise if a file was changed, replaced or deleted. Use it for files that are read by path."""
        for path, before in self._stamps.items():
            if _stamp(path) != before:
                raise self._error(f"{path} {self._consequence}")

    def require_not_overwritten(self) -> None:
        """Raise if a file was changed in place. Use it for open files, which survive being replaced or deleted."""
        for path, before in self._stamps.items():
            if before and (now := _stamp(path)) and now[0] == before[0] and now != before:
                raise self._error(f"{path} {self._consequence}")
