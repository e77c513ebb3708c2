"""Check the type and range of a caller's keywords."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from coremill.errors import OptionError

MAX_DEPTH = 64


def wrong(name: str, wanted: str, value: Any) -> OptionError:
    shown = repr(value)
    return OptionError(
        f"`{name}` must be {wanted}, not {shown if len(shown) <= 60 else shown[:60] + '...'}.", name
    )


def is_number(value: Any) -> bool:
    """Finite, and not a bool."""
    return bool(issubclass(type(value), Real) and type(value) is not bool and -(2**127) < value < 2**127)


def is_whole(value: Any) -> bool:
    return is_number(value) and value == int(value)


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int | None:
    """None stays None."""
    if value is not None and not (is_whole(value) and least <= value <= most):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise wrong(name, f"a whole number {span}", value)
    return None if value is None else int(value)


def switch(name: str, value: Any) -> bool:
    if value not in (True, False, None):
        raise wrong(name, "True or False", value)
    return bool(value)


def id_set(name: str, value: Any) -> frozenset[int]:
    if not isinstance(value, Collection) or isinstance(value, str) or not all(map(is_whole, value)):
        raise wrong(name, "a list of token ids", value)
    return frozenset(map(int, value))


def json_value(name: str, value: Any, depth: int = 0) -> Any:
    """A copy, of plain JSON types alone."""
    if depth > MAX_DEPTH:
        raise OptionError(f"`{name}` is nested more than {MAX_DEPTH} levels deep, which is the limit.", name)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: json_value(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(name, item, depth + 1) for item in value]
    if not isinstance(value, str | int | float | None):
        raise wrong(name, "made of JSON values", value)
    return value
