"""Spread work over the cores, and make what threads share only once."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map `work` over `items` on threads, in order. An error or an interrupt cancels what has not begun."""
    pool = ThreadPoolExecutor(core_count())
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def once(make: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cache a function's results. Unlike with `functools.cache`, two threads never both make the same one."""
    made: dict[object, Result] = {}
    lock = threading.RLock()

    @wraps(make)
    def get(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if (key := (arguments, *keywords.items())) not in made:
            with lock:
                if key not in made:
                    made[key] = make(*arguments, **keywords)
        return made[key]

    return get
