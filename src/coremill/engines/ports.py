"""Check a call's inputs against what the function declares."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from coremill.errors import CoremillError
from coremill.formats import mil
from coremill.formats.tensors import Array, Shape


def _accepted(function: mil.Function, port: mil.Variable) -> str:
    flexibility = function.flexible.get(port.name)
    return f"{port.type.dtype.text} {flexibility}" if flexibility else str(port.type)


def _wrong_names(function: mil.Function, problem: str, given: Iterable[str]) -> CoremillError:
    declared = "; ".join(f"{port.name}: {_accepted(function, port)}" for port in function.inputs)
    return CoremillError(
        f"Function {function.name!r} {problem}. It declares: {declared or 'no inputs'}. "
        f"It was given: {', '.join(map(str, given)) or 'nothing'}."
    )


def fits(shape: Shape, type: mil.TensorType) -> bool:
    """Return whether `shape` matches a type, whose unknown sizes match anything."""
    if type.shape is None or shape == type.shape:
        return True
    return len(shape) == len(type.shape) and all(
        declared in (None, size) for size, declared in zip(shape, type.shape, strict=True)
    )


def _pixels(image: Any, name: str, color_space: str) -> Array:
    """Convert a Pillow image to [1, channels, height, width]."""
    mode = {"RGB": "RGB", "BGR": "RGB", "GRAYSCALE": "L"}.get(color_space, "F")
    if getattr(image, "mode", None) != mode:
        raise CoremillError(f"Input {name!r} is an image. Give a Pillow image of mode {mode!r}.")
    planes = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
    return planes[None, ::-1] if color_space == "BGR" else planes[None]


def _checked(function: mil.Function, port: mil.Variable, given: Any) -> Array:
    if port.name in function.images:
        given = _pixels(given, port.name, function.images[port.name])
    try:
        value = np.asarray(given.detach() if hasattr(given, "detach") else given)  # a torch tensor has it
    except (ValueError, TypeError, RuntimeError):
        value = np.array(None)
    flexibility = function.flexible.get(port.name)
    if port.type.shape == () and value.size == 1:  # Core ML has no arrays of rank 0
        value = value.reshape(())
    if not np.can_cast(value.dtype, np.float64, "same_kind"):
        found = f"a {type(given).__name__} that is not an array of numbers"
    elif not (flexibility.allows(value.shape) if flexibility else fits(value.shape, port.type)):
        found = f"shape {list(value.shape)}"
    else:
        with np.errstate(all="ignore"):
            return value.astype(port.type.dtype.numpy, copy=False)
    raise CoremillError(
        f"Input {port.name!r} of function {function.name!r} is declared as {_accepted(function, port)}, "
        f"but was given {found}."
    )


def _default(function: mil.Function, port: mil.Variable) -> Array:
    flexibility = function.flexible.get(port.name)
    shape = flexibility.default if flexibility else port.type.static_shape
    return np.full(shape, function.optional[port.name], port.type.dtype.numpy)


def declared_inputs(function: mil.Function, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Check a call's inputs, and return them all in declared order and in their declared types."""
    names = {port.name for port in function.inputs}
    if unknown := [name for name in given if name not in names]:
        raise _wrong_names(function, f"has no input {unknown[0]!r}", given)
    if missing := sorted(names - given.keys() - function.optional.keys()):
        raise _wrong_names(function, f"needs the input {missing[0]!r}", given)
    return {
        port.name: _checked(function, port, given[port.name])
        if port.name in given
        else _default(function, port)
        for port in function.inputs
    }


def missing_state(function: mil.Function) -> CoremillError:
    """Return the error for a stateful function that was given no state."""
    names = ", ".join(state.name for state in function.states)
    return CoremillError(
        f"Function {function.name!r} keeps state ({names}). Pass one from make_state() of the same engine."
    )
