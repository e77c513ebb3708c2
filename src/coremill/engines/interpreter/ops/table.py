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
    def __init__(self, function: OpFunction, moves: bool) -> None:
        self.function, self.moves = function, moves
        inputs = inspect.signature(function).parameters.values()
        self.parameters = {item.name for item in inputs}
        self.required = {item.name for item in inputs if item.default is item.empty}
        self.variadic = {item.name for item in inputs if item.annotation == list[Array]}


OPS: dict[str, OpDefinition] = {}


def define(name: str, function: OpFunction) -> None:
    OPS[name] = OpDefinition(function, moves=False)


def op(function: _Function) -> _Function:
    define(function.__name__, function)
    return function


def moving_op(function: _Function) -> _Function:
    """An op that only moves values. Its result needs no rounding, and may be a view of an argument."""
    OPS[function.__name__] = OpDefinition(function, moves=True)
    return function


def ints(values: Any) -> tuple[int, ...]:
    return tuple(values.reshape(-1).tolist())


def choose(options: dict[str, Any], mode: str) -> Any:
    if mode not in options:
        raise ValueError(f"{mode!r} is not one of {', '.join(options)}")
    return options[mode]
