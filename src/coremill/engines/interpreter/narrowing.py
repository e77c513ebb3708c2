"""Rewrite a function of several tokens into one of fewer, so that a padded step computes only its real rows."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from coremill.engines.interpreter.ops.elementwise import BINARY, UNARY
from coremill.formats import mil
from coremill.formats.mil.views import argument, setting, shape_of, small_values
from coremill.formats.tensors import Shape

_ELEMENTWISE = {*UNARY, *BINARY, "cast", "gelu", "relu", "sigmoid", "silu", "softmax"}
# These keep the rank, and work along axes that do not hold tokens.
_ALONG_OTHER_AXES = {"concat", "conv", "layer_norm", "pad", "reduce_max", "reduce_sum", "slice_by_index"}

Sizes = dict[int, int]  # the new size of each axis that holds tokens, counted from the end


class _MixesTokensError(Exception):
    """An op's result for the real tokens may depend on how many there are."""


def _require(condition: object) -> None:
    if not condition:
        raise _MixesTokensError


def _numbers(operation: mil.Operation, name: str) -> list[int]:
    values = small_values(argument(operation, name))
    if values is None:
        raise _MixesTokensError
    return [int(value) for value in values]


def _resized(shape: Shape, sizes: Sizes) -> Shape:
    return tuple(sizes.get(axis, shape[axis]) for axis in range(-len(shape), 0))


def _integers(values: Shape) -> tuple[mil.Argument]:
    return (mil.Immediate(np.array(values, np.int32)),)


class _Narrower:
    def __init__(self) -> None:
        self.operations: list[mil.Operation] = []
        self.narrow: dict[mil.Argument, mil.Variable] = {}
        self._sizes: dict[mil.Argument | None, Sizes] = {}

    def shorten(self, value: mil.Variable, sizes: Sizes) -> mil.Variable:
        if not sizes:
            return value
        self._sizes[value] = sizes
        shape = _resized(value.type.static_shape, sizes)
        self.narrow[value] = mil.Variable(value.name, mil.TensorType(value.type.dtype, shape))
        return self.narrow[value]

    def add(self, operation: mil.Operation) -> None:
        if not any(value in self.narrow for value in operation.arguments()):
            self.operations.append(operation)
            return
        _require(len(operation.outputs) == 1 and operation.outputs[0].type.is_static)
        inputs = {
            name: tuple(self.narrow.get(value, value) for value in given)
            for name, given in operation.inputs.items()
        }
        result = operation.outputs[0]
        if operation.type == "slice_update":
            inputs["end"] = (self._earlier_end(operation),)
        else:
            result = self.shorten(result, self._result_sizes(operation))
        if operation.type == "reshape":
            inputs["shape"] = _integers(result.type.static_shape)
        self.operations.append(replace(operation, inputs=inputs, outputs=(result,)))

    def _earlier_end(self, update: mil.Operation) -> mil.Variable:
        """Add the op that moves the end of a write into a state back by the rows that are left out."""
        rows, end = update.inputs["update"][0], update.inputs["end"][0]
        _require(argument(update) not in self.narrow)
        change = np.subtract(shape_of(self.narrow[rows]), shape_of(rows)).tolist()
        moved = mil.Variable(update.name, end.type)
        self.operations.append(
            mil.Operation("add", update.name, {"x": (end,), "y": _integers(change)}, (moved,))
        )
        return moved

    def _result_sizes(self, operation: mil.Operation) -> Sizes:
        x, result = argument(operation), shape_of(operation.outputs[0])
        if operation.type in _ELEMENTWISE:
            return self._shared([*operation.inputs["x"], *operation.inputs.get("y", ())])
        if operation.type in _ALONG_OTHER_AXES:
            return self._kept(operation, result)
        if operation.type == "matmul":
            return self._product(operation)
        if operation.type == "transpose":
            order = [axis % len(result) for axis in _numbers(operation, "perm")]
            return {order.index(a % len(result)) - len(result): n for a, n in self._sizes[x].items()}
        _require(operation.type == "reshape")
        return self._reshaped(shape_of(x), self._sizes[x], result)

    def _shared(self, operands: list[mil.Argument]) -> Sizes:
        """Return the sizes of operands that broadcast together."""
        sizes = {axis: size for each in operands for axis, size in self._sizes.get(each, {}).items()}
        for each in operands:
            for axis, size in sizes.items():
                is_repeated = -axis > len(shape_of(each)) or shape_of(each)[axis] == 1
                _require(is_repeated or self._sizes.get(each, {}).get(axis) == size)
        return sizes

    def _kept(self, operation: mil.Operation, result: Shape) -> Sizes:
        if operation.type == "concat":
            parts, axis = (
                operation.inputs["values"],
                _numbers(operation, "axis")[0] % len(result) - len(result),
            )
            if any(axis in self._sizes.get(part, ()) for part in parts):  # new keys, after those of the cache
                return {axis: sum(shape_of(self.narrow.get(part, part))[axis] for part in parts)}
            return self._shared(list(parts))
        x = argument(operation)
        source, sizes = shape_of(x), self._sizes.get(x, {})
        _require(sizes and len(source) == len(result))
        if operation.type == "conv":
            _require(set(shape_of(argument(operation, "weight"))[2:]) == {1} and 1 - len(source) not in sizes)
        if operation.type == "layer_norm":
            _require(
                not any(axis % len(source) - len(source) in sizes for axis in _numbers(operation, "axes"))
            )
        for axis, size in sizes.items():
            takes_first_rows = operation.type == "slice_by_index" and not _numbers(operation, "begin")[axis]
            _require(result[axis] >= size if takes_first_rows else result[axis] == source[axis])
        return sizes

    def _product(self, product: mil.Operation) -> Sizes:
        """Return the sizes of queries times keys, or of their weights times values. The mask hides padding's keys."""
        left, right = (self._sizes.get(argument(product, name), {}) for name in ("x", "y"))
        inner, columns = (-1, -2) if setting(product, "transpose_y", 0) else (-2, -1)
        _require(not setting(product, "transpose_x", 0) and {*left, *right} <= {-1, -2})
        _require(left.get(-1) == right.get(inner))
        return {axis: size for axis, size in ((-2, left.get(-2)), (-1, right.get(columns))) if size}

    @staticmethod
    def _reshaped(source: Shape, sizes: Sizes, result: Shape) -> Sizes:
        """Follow each axis of tokens to the one with as many values after it, which may join it to heads."""
        by_stride = {math.prod(result[a:][1:]): a for a in range(-len(result), 0) if result[a] > 1}
        moved = {}
        for axis, size in sizes.items():
            target = by_stride.get(math.prod(source[axis:][1:]), 0)
            _require(target and result[target] * size % source[axis] == 0)
            moved[target] = result[target] * size // source[axis]
        _require(math.prod(_resized(result, moved)) == math.prod(_resized(source, sizes)))
        return moved


def narrowed(function: mil.Function, shapes: Mapping[str, Shape]) -> mil.Function | None:
    """Return `function` for inputs of these smaller shapes, or None if an op mixes tokens other than by attention."""
    narrower, inputs = _Narrower(), []
    for port in function.inputs:
        old, new = shape_of(port), shapes.get(port.name, ())
        if function.flexible or len(old) != len(new):
            return None
        inputs.append(narrower.shorten(port, {a: new[a] for a in range(-len(new), 0) if new[a] != old[a]}))
    try:
        for operation in function.operations:
            narrower.add(operation)
    except _MixesTokensError:
        return None
    outputs = [narrower.narrow.get(port, port) for port in function.outputs]
    return replace(function, inputs=inputs, operations=narrower.operations, outputs=outputs)
