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
    """A folder's files at any depth, or a file itself."""
    return [Path(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]


class Snapshot:
    """`consequence` follows a changed file's name in the error."""

    def __init__(
        self, paths: Iterable[Path], consequence: str, error: type[CoremillError] = CoremillError
    ) -> None:
        self._error = error
        self._stamps = {path: _stamp(path) for path in map(Path.absolute, paths)}
        self._consequence = consequence

    def require_same(self) -> None:
        """For what is read by its path."""
        for path, before in self._stamps.items():
            if _stamp(path) != before:
                raise self._error(f"{path} {self._consequence}")

    def require_not_overwritten(self) -> None:
        """For what is held open, and so outlasts being moved, replaced or deleted."""
        for path, before in self._stamps.items():
            if before and (now := _stamp(path)) and now[0] == before[0] and now != before:
                raise self._error(f"{path} {self._consequence}")
