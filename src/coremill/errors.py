"""The errors and warnings for bad input or use. Each message names the file or value, the cause and the cure.

A message names an option as Python spells it, in backticks: `context`, `layout="native"` or `verify()`.
The command line shows those as its flags and commands.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_muted = ContextVar("is_muted", default=False)


class CoremillError(Exception):
    """The base class of every error for bad input or use."""


class UnsupportedError(CoremillError):
    """The input is valid, but asks for something that coremill does not build or run."""


class WrongTaskError(UnsupportedError):
    """The bundle is sound, but not made for this: a text model was asked to transcribe, say."""


class ContextFullError(CoremillError):
    """The input needs more tokens than the bundle's context holds."""


class BundleChangedError(CoremillError):
    """A file of an open bundle was replaced or overwritten. Load the bundle again."""


class OptionError(CoremillError):
    """A keyword has the wrong type or value. `option` is its name."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class CoremillWarning(UserWarning):
    """The work went on, in a way that the caller should know about."""


def warn(message: str) -> None:
    """Issue a `CoremillWarning`, unless this thread has muted them."""
    if not _is_muted.get():
        warnings.warn(message, CoremillWarning, stacklevel=3)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Mute warnings in this thread alone. `warnings.catch_warnings` would change every thread's filters."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


@contextmanager
def needing_extra(extra: str, reason: str) -> Iterator[None]:
    """Turn a failed import into advice to install `extra`. `reason` is the subject of "needs <module>"."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{reason} needs {error.name}. Run: pip install 'coremill[{extra}]'") from None
