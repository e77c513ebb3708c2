"""Keep numpy's BLAS on one thread during a run.

Its idle threads spin without yielding. They would starve our own, and on a busy machine each small
product would wait for a thread that has no core.
"""

import threading
from functools import cache
from typing import Any


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _SingleThreaded:
    """The setting is the process's, so the last run to end restores it."""

    def __init__(self) -> None:
        self._lock, self._runs = threading.Lock(), 0
        self._counts: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._runs == 0:
                self._counts = [library.num_threads for library in _libraries()]
                for library in _libraries():
                    library.set_num_threads(1)
            self._runs += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._runs -= 1
            if self._runs == 0:
                for library, count in zip(_libraries(), self._counts, strict=True):
                    library.set_num_threads(count)


single_threaded_blas = _SingleThreaded()
