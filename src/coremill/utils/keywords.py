"""Check the type and range of a caller's keywords."""

import reprlib
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Annotated, Any

import msgspec

from coremill.errors import OptionError

MAX_DEPTH = 64
MAX_VALUES = 100_000
_FP32_MAX = 2.0**127


def option_error(name: str, wanted: str, value: Any) -> OptionError:
    """Return the error for a keyword whose value is not what is `wanted`."""
    return OptionError(f"`{name}` must be {wanted}, not {reprlib.repr(value)}.", name)


def check_type(name: str, value: Any, kind: Any, wanted: str) -> Any:
    """Return a keyword's value as the msgspec type `kind`, which `wanted` describes. None stays None."""
    plain = value.item() if getattr(value, "shape", None) == () else value  # numpy's scalars
    try:
        return None if value is None else msgspec.convert(plain, kind)
    except (msgspec.ValidationError, UnicodeError):
        raise option_error(name, wanted, value) from None


def check_int(name: str, value: Any, least: int, most: int | None = None) -> int | None:
    """Return a keyword's value as an integer within bounds. None stays None."""
    span = f"of at least {least}" if most is None else f"from {least} to {most}"
    kind = Annotated[int, msgspec.Meta(ge=least, le=most)]
    plain = int(value) if is_integer(value) else value
    number: int | None = check_type(name, plain, kind, f"a whole number {span}")
    return number


def check_float(name: str, value: Any, least: float, most: float | None = None) -> float | None:
    """Return a keyword's value as a finite number within bounds. None stays None."""
    span = f"of {least} or more" if most is None else f"from {least} to {most}"
    kind = Annotated[float, msgspec.Meta(ge=least, le=_FP32_MAX if most is None else most)]
    number: float | None = check_type(name, value, kind, f"a number {span}")
    return number


def check_bool(name: str, value: Any) -> bool:
    """Return a keyword's value as a bool. None is False."""
    if value not in (True, False, None):
        raise option_error(name, "True or False", value)
    return bool(value)


def is_number(value: Any) -> bool:
    """Return whether `value` is a finite number, and not a bool."""
    return bool(issubclass(type(value), Real) and type(value) is not bool and -_FP32_MAX < value < _FP32_MAX)


def is_integer(value: Any) -> bool:
    """Return whether `value` is a number with no fraction."""
    return is_number(value) and value == int(value)


def id_set(name: str, value: Any) -> frozenset[int]:
    """Return a keyword's collection of token ids as a set."""
    if not isinstance(value, Collection) or isinstance(value, str) or not all(map(is_integer, value)):
        raise option_error(name, "a list of token ids", value)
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
        raise option_error(name, "made of JSON values", value)

    return copy(value, 0)
