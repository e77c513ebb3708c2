"""The op table. An op is a function with the name and the parameters that the specification gives it.

Floats arrive as float32 and other tensors in their own type; the caller casts the result. An op with
several results returns a list. No op writes to its arguments, but for `write_state`.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from coremill.formats.tensors import Array

Scalar = Array | float  # an input arrives as an array; a default is a plain number
OpFunction = Callable[..., Any]
_Function = TypeVar("_Function", bound=OpFunction)


class OpDefinition:
    """An op's function and parameters. An op that `moves` only rearranges values."""

    def __init__(self, function: OpFunction, moves: bool) -> None:
        self.function = function
        self.moves = moves
        inputs = inspect.signature(function).parameters.values()
        self.parameters = {item.name for item in inputs}
        self.required = {item.name for item in inputs if item.default is item.empty}
        self.variadic = {item.name for item in inputs if item.annotation == list[Array]}


OPS: dict[str, OpDefinition] = {}


def define(name: str, function: OpFunction) -> None:
    """Add an op to the table under `name`."""
    OPS[name] = OpDefinition(function, moves=False)


def op(function: _Function) -> _Function:
    """Add a function to the table, under its own name."""
    define(function.__name__, function)
    return function


def moving_op(function: _Function) -> _Function:
    """Add an op that only moves values. Its result needs no rounding, and may be a view of an argument."""
    OPS[function.__name__] = OpDefinition(function, moves=True)
    return function


def ints(values: Any) -> tuple[int, ...]:
    """Return an array's values as a flat tuple."""
    return tuple(values.reshape(-1).tolist())


def choose(options: dict[str, Any], mode: str) -> Any:
    """Return the option for `mode`, which must be one of them."""
    if mode not in options:
        raise ValueError(f"{mode!r} is not one of {', '.join(options)}")
    return options[mode]
