"""Check the type and range of a caller's keywords."""

import math
import reprlib
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from coremill.errors import OptionError

MAX_DEPTH = 64
MAX_VALUES = 100_000


def wrong(name: str, wanted: str, value: Any) -> OptionError:
    """Return the error for a keyword whose value is not what is `wanted`."""
    return OptionError(f"`{name}` must be {wanted}, not {reprlib.repr(value)}.", name)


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


def json_value(name: str, value: Any) -> Any:
    """Return a copy of `value` that is made of plain JSON types, within the limits on depth and size."""
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH:
            raise OptionError(
                f"`{name}` is nested more than {MAX_DEPTH} levels deep, which is the limit.", name
            )
        if count > MAX_VALUES:
            raise OptionError(f"`{name}` holds more than {MAX_VALUES:,} values, which is the limit.", name)
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        raise wrong(name, "made of JSON values", value)

    return copy(value, 0)
