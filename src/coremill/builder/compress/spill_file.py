"""Keep arrays on disk until they are needed: fitted weights, and what calibration measures."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from coremill.builder.compress.forms import Stored


class SpillFile:
    _file: IO[bytes]

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def opened_in(self, folder: Path) -> Iterator[None]:
        """The file has no name, so nothing is left of it however the process ends."""
        with tempfile.TemporaryFile(dir=folder) as self._file:
            yield

    def store(self, parts: Stored) -> Callable[[], Stored]:
        forms = {name: (part.nbytes, part.dtype, part.shape) for name, part in parts.items()}
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.writelines(np.ascontiguousarray(part).data for part in parts.values())

        def fetch() -> Stored:
            with self._lock:
                self._file.seek(start)
                return {
                    name: np.frombuffer(self._file.read(size), dtype).reshape(shape)
                    for name, (size, dtype, shape) in forms.items()
                }

        return fetch
