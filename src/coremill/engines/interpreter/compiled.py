"""Bind a large model's ops to the kernels. Importing this loads LLVM, so small models never do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from coremill.engines.interpreter.binding import Bound, Finish
from coremill.engines.interpreter.kernels import activations, attention, vectors
from coremill.engines.interpreter.kernels.matrix import PackedMatrix
from coremill.engines.interpreter.kernels.norms import Norm
from coremill.engines.interpreter.ops.table import ints
from coremill.engines.interpreter.shortcuts import ShortcutBinder
from coremill.formats import mil
from coremill.formats.tensors import Array

Call = Callable[[Array], Array]

_WORTH_COMPILING = 1 << 10  # values in one operand


def _is_large(type: mil.TensorType) -> bool:
    return type.is_static and type.size >= _WORTH_COMPILING


def _pointwise(matrix: PackedMatrix) -> Call:
    def conv(x: Array) -> Array:
        if x.size == matrix.columns:
            return matrix.times_vectors(x.reshape(1, -1)).reshape(1, -1, *x.shape[2:])
        product = matrix.times(x.swapaxes(0, 1).reshape(matrix.columns, -1))
        return product.reshape(matrix.rows, len(x), *x.shape[2:]).swapaxes(0, 1)

    return conv


def _along_time(matrix: PackedMatrix, settings: dict[str, Any]) -> Call:
    dilation = int(np.ravel(settings.get("dilations", 1))[-1])
    before, after = ints(settings["pad"])[-2:] if _is_padded(settings) else (0, 0)

    def conv(x: Array) -> Array:
        product = matrix.convolve(x.reshape(x.shape[1], -1), dilation, before, after)
        return product.reshape(1, matrix.rows, *x.shape[2:-1], -1)

    return conv


def _linear(matrix: PackedMatrix) -> Call:
    def linear(x: Array) -> Array:
        product = matrix.times(x.reshape(-1, matrix.columns).T)
        return np.ascontiguousarray(product.T).reshape(*x.shape[:-1], matrix.rows)

    return linear


def _with_bias(call: Call, bias: Array | None, trailing_axes: int) -> Call:
    if bias is None:
        return call
    shaped = bias.astype(np.float32, copy=False).reshape(-1, *[1] * trailing_axes)
    return lambda x: np.add(product := call(x), shaped, out=product)


def _is_padded(settings: dict[str, Any]) -> bool:
    return settings.get("pad_type") == "custom" and bool(np.any(settings.get("pad", 0)))


def _conv_kernel(operation: mil.Operation, settings: dict[str, Any]) -> Callable[[PackedMatrix], Call] | None:
    if settings.get("groups", 1) != 1 or np.any(settings.get("strides", 1) != 1):
        return None
    x, weight = (operation.inputs[name][0].type.shape or () for name in ("x", "weight"))
    if set(weight[2:]) <= {1} and not _is_padded(settings):
        return _pointwise
    is_one_run = len(x) > 2 and x[1] == weight[1] and {x[0], *x[2:-1], *weight[2:-1]} == {1}
    pads_only_time = not (_is_padded(settings) and np.any(settings["pad"][:-2]))
    if is_one_run and pads_only_time and settings.get("pad_type", "valid") in ("valid", "custom"):
        return lambda matrix: _along_time(matrix, settings)
    return None


def is_pointwise(conv: mil.Operation, settings: dict[str, Any]) -> bool:
    """Return whether a conv is a plain 1x1 projection."""
    return _conv_kernel(conv, settings) is _pointwise


class CompiledBinder(ShortcutBinder):
    """Binds large products, norms and activations to compiled kernels."""

    def widen(self, values: Array) -> Array:
        """Convert a float input to float32, with a kernel for fp16."""
        return vectors.widen(values) if values.dtype == np.float16 else super().widen(values)

    def _rounder(self, smallest: float) -> Finish:
        return vectors.half_rounder(smallest)

    def _shortcut(self, operation: mil.Operation) -> Bound | None:
        if not operation.outputs[0].type.dtype.is_float:
            return super()._shortcut(operation)
        match operation.type:
            case "conv" | "linear":
                bound = self._product(operation, "weight")
            case "matmul":
                bound = self._product(operation, "y") or self._attention_product(operation)
            case "softmax":
                bound = self._softmax(operation)
            case "gelu":
                bound = self._gelu(operation)
            case "sin" if _is_large(type := operation.outputs[0].type):
                bound = Bound(activations.sine(type.size), operation.inputs["x"])
            case "gather":
                bound = self._gather(operation)
            case "layer_norm":
                bound = self._layer_norm(operation)
            case _:
                bound = None
        return bound or super()._shortcut(operation)

    def _product(self, operation: mil.Operation, weight_name: str) -> Bound | None:
        weight = operation.inputs[weight_name][0]
        if not isinstance(weight, mil.Constant):
            return None
        settings = self.settings(operation, "x", weight_name)
        if settings is None:
            return None
        rank = len(weight.type.static_shape)
        is_transposed = settings.get("transpose_y") and not settings.get("transpose_x")
        kernel = None
        if operation.type == "conv":
            kernel = _conv_kernel(operation, settings)
        elif rank == 2 and (operation.type == "linear" or is_transposed):
            kernel = _linear
        if kernel is None or (matrix := self.weights.matrix(weight)) is None:
            return None
        return Bound(_with_bias(kernel(matrix), settings.get("bias"), rank - 2), operation.inputs["x"])

    def _gather(self, operation: mil.Operation) -> Bound | None:
        table, *_ = operation.inputs["x"]
        if not isinstance(table, mil.Constant) or len(table.type.static_shape) != 2:
            return None
        for name in ("axis", "batch_dims"):
            given = operation.inputs.get(name, ())
            if any(isinstance(each, mil.Variable) or self.weights.value(each) for each in given):
                return None
        matrix = self.weights.matrix(table)
        return None if matrix is None else Bound(matrix.take, operation.inputs["indices"])

    def _layer_norm(self, operation: mil.Operation) -> Bound | None:
        type, settings = operation.outputs[0].type, self.settings(operation, "x")
        if settings is None or settings.keys() != {"axes", "epsilon"} or not type.is_static:
            return None
        shape = type.static_shape
        axis, *others = ints(settings["axes"])
        norm = None if others else Norm.of(shape, axis, float(settings["epsilon"]))
        return None if norm is None else Bound(norm.bind(), operation.inputs["x"])

    def _attention_product(self, operation: mil.Operation) -> Bound | None:
        (x, *_), (y, *_) = operation.inputs["x"], operation.inputs["y"]
        settings = self.settings(operation, "x", "y")
        if settings is None or settings.get("transpose_x") or not (_is_large(y.type) and x.type.is_static):
            return None
        transposed = bool(settings.get("transpose_y"))
        has_half = y in self.unwidened and y.type.dtype is mil.DataType.FP16 and y is not x
        product = attention.Product.of(x.type.static_shape, y.type.static_shape, transposed, has_half)
        return None if product is None else Bound(product.bind(), (x, y), (y,) * product.reads_half)

    def _gelu(self, operation: mil.Operation) -> Bound | None:
        type, settings = operation.outputs[0].type, self.settings(operation, "x")
        if settings is None or settings.get("mode", "EXACT") != "EXACT" or not _is_large(type):
            return None
        return Bound(activations.activation(activations.gelu_of, type.size), operation.inputs["x"])

    def _softmax(self, operation: mil.Operation) -> Bound | None:
        type, settings = operation.outputs[0].type, self.settings(operation, "x")
        if settings is None or not _is_large(type):
            return None
        shape = type.static_shape
        if settings.get("axis", -1) not in (-1, len(shape) - 1) or shape[-1] < attention.LANES:
            return None
        return Bound(attention.last_axis_softmax(shape), operation.inputs["x"])
