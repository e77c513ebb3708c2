"""Keep arrays on disk while a conversion runs, so that they need no memory and outlast an interruption."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from coremill.builder.compress.forms import Stored
from coremill.errors import CoremillError


class Spill:
    """A folder of named sets of arrays. Each is written whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.npz"

    def __contains__(self, name: str) -> bool:
        return self._file(name).exists()

    def store(self, name: str, parts: Stored) -> Callable[[], Stored]:
        """Save `parts` in the place of any of that name, and return a function that reads them back."""
        unfinished = self._file(name).with_suffix(".partial.npz")
        try:
            np.savez(unfinished, allow_pickle=False, **parts)
            unfinished.replace(self._file(name))
        except OSError as error:
            raise CoremillError(
                f"Calibration cannot write to {self._folder}: {error.strerror}. Free some space, or set "
                "XDG_CACHE_HOME to another folder."
            ) from error
        return partial(self.fetch, name)

    def fetch(self, name: str) -> Stored:
        """Read the arrays of that name."""
        with np.load(self._file(name)) as parts:
            return dict(parts)
