"""Report the progress of long work to a listener. The library never prints; the command line listens."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]  # activity, done, total

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def on_progress(listener: Listener) -> Iterator[None]:
    """Report progress within the block: long work on this thread calls `listener(activity, done, total)`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(activity: str, done: int, total: int) -> None:
    """Tell the current listener, if any, how far an activity is."""
    if listener := _listener.get():
        listener(activity, done, total)


def announce(message: str) -> None:
    """Log what long work is about to start, at level INFO of the logger "coremill"."""
    logging.getLogger("coremill").info(message)


def track(activity: str, items: Sequence[Item]) -> Iterator[Item]:
    """Yield `items`, reporting progress at each."""
    for done, item in enumerate(items):
        report(activity, done, len(items))
        yield item
    report(activity, len(items), len(items))
