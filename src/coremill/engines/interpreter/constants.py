"""Constants in the form that ops take, made once and shared by a model's functions."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from coremill.engines.interpreter.numerics import working_dtype
from coremill.formats import mil
from coremill.formats.tensors import Array

if TYPE_CHECKING:
    from coremill.engines.interpreter.kernels.matrix import PackedMatrix

Inputs = Mapping[str, tuple[mil.Constant, ...]]

_DECODED_BYTES = 1 << 26  # the most that one package spends on fp16 copies of weights that are slow to decode


class Folded(mil.Constant):
    """A result of an op whose inputs are all constant. It is computed when it is asked for."""

    def __init__(
        self, type: mil.TensorType, op_type: str, inputs: Inputs, compute: Callable[[], Array]
    ) -> None:
        self.type = type
        self.op_type = op_type
        self.inputs = inputs
        self._compute = compute

    def array(self) -> Array:
        """Compute the values."""
        return self._compute()


class ConstantPool:
    """The constants of one model, as working arrays or, with `for_kernels`, also as packed matrices."""

    def __init__(self, rounds: bool, for_kernels: bool = True) -> None:
        self.for_kernels = for_kernels
        self._rounds = rounds
        self._room = _DECODED_BYTES
        self.lock = threading.Lock()  # held while a function is planned, which is when the pool is filled
        self._values: dict[mil.Constant, Any] = {}
        self._matrices: dict[mil.Constant, PackedMatrix | None] = {}
        self._folded: dict[Hashable, list[Folded]] = {}

    def value(self, constant: mil.Constant) -> Any:
        """Return a constant's cached value: floats as float32, and a lone string or bool as Python's own."""
        if constant not in self._values:
            self._values[constant] = self.passing_value(constant)
        return self._values[constant]

    def passing_value(self, constant: mil.Constant) -> Any:
        """Return a constant's value without caching it."""
        if constant in self._values:
            return self._values[constant]
        if (matrix := self._matrices.get(constant)) is not None:
            return matrix.take(np.arange(matrix.rows)).reshape(constant.type.static_shape)
        array, dtype = constant.array(), constant.type.dtype
        if array.ndim == 0 and dtype in (mil.DataType.STRING, mil.DataType.BOOL):
            return array.item()
        return array.astype(working_dtype(dtype), copy=False)

    def fold(
        self, operation: mil.Operation, inputs: Inputs, run: Callable[[], Sequence[Array]]
    ) -> list[Folded]:
        """Return lazy results for an op on constants. The same op on the same constants gives the same objects."""

        def result(index: int, type: mil.TensorType) -> Folded:
            return Folded(type, operation.type, inputs, lambda: run()[index])

        types = tuple(variable.type for variable in operation.outputs)
        key = (operation.type, types, *inputs.items())
        if key not in self._folded:
            self._folded[key] = [result(index, type) for index, type in enumerate(types)]
        return self._folded[key]

    def matrix(self, constant: mil.Constant) -> PackedMatrix | None:
        """Return a weight in its stored form, or None if the kernels cannot read that."""
        if constant not in self._matrices:
            matrix = self._pack(constant)
            if matrix and matrix.is_slow_to_decode and 2 * constant.type.size <= self._room:
                matrix = matrix.in_fp16()
                self._room = self._room - 2 * constant.type.size
            self._matrices[constant] = matrix
        return self._matrices[constant]

    def _pack(self, constant: mil.Constant) -> PackedMatrix | None:
        from coremill.engines.interpreter.kernels.packing import pack_compressed, pack_plain

        if not isinstance(constant, Folded):
            return pack_plain(constant)
        inputs = {name: arguments[0] for name, arguments in constant.inputs.items()}
        if any(isinstance(argument, Folded) for argument in inputs.values()):
            return None
        rounds = self._rounds and constant.type.dtype is mil.DataType.FP16
        return pack_compressed(constant.op_type, inputs, constant.type.static_shape, rounds)
