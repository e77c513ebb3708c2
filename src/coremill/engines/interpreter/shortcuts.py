"""Bind the commonest ops straight to numpy. A decoder runs thousands of small ops for each token."""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from coremill.engines.interpreter.binding import Binder, Bound
from coremill.engines.interpreter.numerics import working_dtype
from coremill.engines.interpreter.ops.convolution import conv_columns
from coremill.engines.interpreter.ops.elementwise import BINARY, UNARY
from coremill.engines.interpreter.ops.slicing import read_state, slice_index, write_state
from coremill.engines.interpreter.ops.table import ints
from coremill.formats import mil
from coremill.formats.tensors import Array

_FOR_ANY_NUMBERS = {name: BINARY[name] for name in ("add", "sub", "mul")}
_FOR_FLOATS = _FOR_ANY_NUMBERS | {name: (UNARY | BINARY)[name] for name in ("real_div", "tanh", "exp")}
_SMALL_CONV = 1 << 16  # input values times taps


def _has_axes(argument: mil.Argument) -> bool:
    return bool(argument.type.shape)


class ShortcutBinder(Binder):
    """Binds common ops directly to numpy calls, with none of the general checks and casts."""

    def bind(self, operation: mil.Operation) -> Bound:
        """Bind an op to a shortcut if it has one, or else to its plain function."""
        if operation.type == "write_state" and not operation.outputs:
            return Bound(write_state, operation.inputs["input"] + operation.inputs["data"])
        has_one_tensor = len(operation.outputs) == 1 and _has_axes(operation.outputs[0])
        bound = self._shortcut(operation) if has_one_tensor else None
        if bound is None:
            return super().bind(operation)
        call, rounding = bound.call, self.rounding(operation, operation.outputs[0])
        return bound if rounding is None else replace(bound, call=lambda *values: rounding(call(*values)))

    def settings(self, operation: mil.Operation, *tensors: str) -> dict[str, Any] | None:
        """Return the values of all inputs but `tensors`.

        Returns None unless those are constant, and `tensors` have the result's working type.
        """
        settings, dtype = {}, working_dtype(operation.outputs[0].type.dtype)
        for name, arguments in operation.inputs.items():
            if name in tensors:
                if any(working_dtype(argument.type.dtype) != dtype for argument in arguments):
                    return None
            elif isinstance(arguments[0], mil.Constant):
                settings[name] = self.weights.value(arguments[0])
            else:
                return None
        return settings

    def _shortcut(self, operation: mil.Operation) -> Bound | None:
        """Bind a call whose result needs no cast, and is a new array unless the op only moves values."""
        ufuncs = _FOR_FLOATS if operation.outputs[0].type.dtype.is_float else _FOR_ANY_NUMBERS
        if operation.type in ufuncs and self.settings(operation, "x", "y") is not None:
            operands = (*operation.inputs["x"], *operation.inputs.get("y", ()))
            return Bound(ufuncs[operation.type], operands) if any(map(_has_axes, operands)) else None
        if operation.type == "concat" and (settings := self.settings(operation, "values")):
            parts, axis = operation.inputs["values"], int(settings["axis"])
            if not settings.get("interleave") and all(map(_has_axes, parts)):
                return Bound(lambda *values: np.concatenate(values, axis), parts)
        if operation.type == "read_state" and self.settings(operation, "input") is not None:
            return Bound(read_state, operation.inputs["input"])
        if operation.type in ("reshape", "transpose", "slice_by_index") and (view := self._view(operation)):
            return Bound(view, operation.inputs["x"])
        return self._small_conv(operation) if operation.type == "conv" else None

    def _small_conv(self, operation: mil.Operation) -> Bound | None:
        """Bind a conv whose windows cost more to find than to multiply, so they are found once, as indices."""
        (x,), (kernel,) = operation.inputs["x"], operation.inputs["weight"]
        is_fixed = x.type.is_static and kernel.type.is_static
        if not is_fixed or x.type.size * math.prod(kernel.type.static_shape[2:]) > _SMALL_CONV:
            return None
        if (settings := self.settings(operation, "x")) is None or settings.pop("groups", 1) != 1:
            return None
        weight, bias = settings.pop("weight"), settings.pop("bias", None)
        places = np.arange(1, x.type.size + 1).reshape(x.type.static_shape)  # 0 is the padding
        columns = conv_columns(places, weight.shape[2:], **settings)
        shape = (len(places), len(weight), *columns.shape[places.ndim :])
        if shape != operation.outputs[0].type.shape:
            return None
        matrix, zero = weight.reshape(len(weight), -1), np.zeros(1, np.float32)
        stacked = (len(places), -1, math.prod(shape[2:]))
        picks = None if np.array_equal(columns.ravel(), places.ravel()) else columns.reshape(stacked)
        shift = None if bias is None else bias.reshape(-1, 1)

        def conv(x: Array) -> Array:
            product = matrix @ (x.reshape(stacked) if picks is None else np.append(zero, x).take(picks))
            return np.reshape(product if shift is None else product + shift, shape)

        return Bound(conv, (x,))

    def _view(self, operation: mil.Operation) -> Callable[[Array], Array] | None:
        result, settings = operation.outputs[0].type, self.settings(operation, "x")
        if settings is None or not result.is_static:
            return None
        if operation.type == "reshape":
            return methodcaller("reshape", result.static_shape)
        if operation.type == "transpose":
            return methodcaller("transpose", ints(settings["perm"]))
        return itemgetter((*slice_index(**settings), ...))
