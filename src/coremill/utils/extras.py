"""Say which extra holds a library that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from coremill.errors import UnsupportedError


@contextmanager
def needing_extra(extra: str, reason: str) -> Iterator[None]:
    """Around an import. `reason` ends where "needs" can follow."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{reason} needs {error.name}. Run: pip install 'coremill[{extra}]'") from None
