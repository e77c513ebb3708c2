"""Build one MIL function op by op, with weights from a store that functions share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from coremill.builder.graph.forms import Forms
from coremill.builder.graph.scales import Scales
from coremill.builder.graph.tensor import Tensor
from coremill.errors import UnsupportedError
from coremill.formats.mil import (
    Argument,
    Constant,
    DataType,
    Flexibility,
    Function,
    Immediate,
    Operation,
    Opset,
    TensorType,
    Variable,
)
from coremill.formats.mil.program import needed
from coremill.formats.mil.weights import CompressedWeight, Part, streamed
from coremill.formats.tensors import Array, LazyTensor, Shape

Compress = Callable[[LazyTensor, Part], CompressedWeight | None]  # None leaves the weight alone

_NEED_IOS18 = {"read_state", "write_state", "slice_update", "constexpr_blockwise_shift_scale"}

Made = TypeVar("Made")


class WeightStore:
    """The constants of a bundle, each made once so that functions share it, and its activation scales."""

    def __init__(
        self, dtype: DataType, compress: Compress | None = None, scales: Scales | None = None
    ) -> None:
        self.dtype = dtype
        self.scales = scales or Scales()
        self.origins: dict[Argument, tuple[LazyTensor, Part]] = {}  # of the matrices that are not compressed
        self._compress = compress
        self._literals: dict[tuple[object, Shape, bytes], Immediate] = {}
        self._dense: dict[tuple[str, Shape], Constant] = {}
        self._matrices: dict[tuple[str, Shape], Constant | CompressedWeight] = {}

    def literal(self, values: Array) -> Immediate:
        """Return the shared constant for a small array."""
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._literals:
            self._literals[key] = Immediate(values)
        return self._literals[key]

    def dense(self, tensor: LazyTensor) -> Constant:
        """Return the shared constant for an uncompressed weight."""
        key = (tensor.name, tensor.shape)
        if key not in self._dense:
            self._dense[key] = streamed(tensor, self.dtype)
        return self._dense[key]

    def matrix(self, tensor: LazyTensor, part: Part) -> Constant | CompressedWeight:
        """Return the shared form of a large weight, compressed if the scheme covers its `part`."""
        key = (tensor.name, tensor.shape)
        if key not in self._matrices:
            compressed = self._compress(tensor, part) if self._compress and part is not Part.EXACT else None
            self._matrices[key] = compressed or self.dense(tensor)
            if not compressed:
                self.origins[self.dense(tensor)] = tensor, part
        return self._matrices[key]


class Graph:
    """One function under construction."""

    def __init__(
        self, name: str, store: WeightStore, opset: Opset = Opset.IOS18, forms: Forms | None = None
    ) -> None:
        self.name = name
        self.store = store
        self.opset = opset
        self.forms = forms or Forms()
        self._made_from: dict[Argument, object] = {}
        self.dtype = store.dtype
        self._inputs: list[Variable] = []
        self._states: list[Variable] = []
        self._outputs: list[Variable] = []
        self._operations: list[Operation] = []
        self._producers: dict[Argument, Operation] = {}
        self._flexible: dict[str, Flexibility] = {}
        self._prefix = ""

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Prefix the names of the ops built in the block with `name`, so that a report can place them."""
        outer, self._prefix = self._prefix, f"{self._prefix}{name}_"
        try:
            yield
        finally:
            self._prefix = outer

    def once(self, source: Tensor, make: Callable[[], Made]) -> Made:
        """Return `make()`, built only once for `source`: for values that every layer derives from it."""
        if source.value not in self._made_from:
            self._made_from[source.value] = make()
        return cast(Made, self._made_from[source.value])

    def input(self, name: str, shape: Shape, dtype: DataType) -> Tensor:
        """Declare an input."""
        self._inputs.append(Variable(name, TensorType(dtype, shape)))
        return Tensor(self, self._inputs[-1])

    def state(self, name: str, shape: Shape) -> Tensor:
        """Declare a state."""
        self._states.append(Variable(name, TensorType(DataType.FP16, shape)))  # S1: states are fp16
        return Tensor(self, self._states[-1])

    def output(self, name: str, tensor: Tensor) -> None:
        """Declare `tensor`, at its true value, as an output."""
        tensor = tensor.unscaled()
        if tensor.value not in self._producers or tensor.value in self._outputs:
            tensor = self.emit("identity", tensor.shape, tensor.dtype, x=tensor)
        assert isinstance(tensor.value, Variable)
        tensor.value.name = name
        self._outputs.append(tensor.value)

    def label(self, tensor: Tensor, name: str) -> None:
        """Name the op that made `tensor`, for those who observe the saved program."""
        self._producers[tensor.value].name = name

    def producer(self, tensor: Tensor) -> Operation | None:
        """Return the op that made `tensor`, or None for an input or a constant."""
        return self._producers.get(tensor.value)

    def constant(self, values: Array | float | Sequence[float], dtype: DataType | None = None) -> Tensor:
        """Return a literal, by default in the graph's float type."""
        return Tensor(self, self.store.literal(np.asarray(values, (dtype or self.dtype).numpy)))

    def weight(self, tensor: LazyTensor, *shape: int) -> Tensor:
        """Return a small weight, such as a gain or a bias, in the given shape."""
        shaped = LazyTensor(tensor.name, shape, lambda start, stop: tensor.read().reshape(shape)[start:stop])
        return Tensor(self, self.store.dense(shaped))

    def matrix(self, tensor: LazyTensor, part: Part) -> tuple[Tensor, CompressedWeight | None]:
        """Return a large weight, decompressed in the graph if need be, and its compressed form or None."""
        stored = self.store.matrix(tensor, part)
        if not isinstance(stored, CompressedWeight):
            return Tensor(self, stored), None
        if self.opset < Opset.IOS18 and stored.op_type == "constexpr_lut_to_dense":
            raise UnsupportedError(
                f"Grouped palettes need iOS 18, but this layout is for {self.opset.label}. Use `int8=True`."
            )
        weight = self.emit(stored.op_type, tensor.shape, self.dtype, **stored.inputs)
        return self.label_in_scope(weight, stored.label), stored

    def label_in_scope(self, tensor: Tensor, name: str) -> Tensor:
        """Name the op that made `tensor` within the current scope, and return `tensor`."""
        self.label(tensor, self._prefix + name)
        return tensor

    def _arguments(self, value: Any) -> tuple[Argument, ...]:
        if isinstance(value, Tensor):
            return (value.unscaled().value,)
        if isinstance(value, Constant):
            return (value,)
        if isinstance(value, list | tuple) and isinstance(value[0], Tensor):
            return tuple(tensor.unscaled().value for tensor in value)
        values = np.asarray(value)
        narrowed = {"i": np.dtype(np.int32), "f": self.dtype.numpy}.get(values.dtype.kind, values.dtype)
        return (self.store.literal(values.astype(narrowed)),)

    def operation(self, op_type: str, results: Sequence[TensorType], **inputs: Any) -> list[Tensor]:
        """Append an op, and return its results.

        Inputs are tensors, constants or Python literals; None is left out. Give every input that coremltools writes
        for the op, as Core ML fills in no defaults.
        """
        if op_type in _NEED_IOS18 and self.opset < Opset.IOS18:
            raise UnsupportedError(f"{op_type} needs iOS 18, but this layout is for {self.opset.label}.")
        arguments = {key: self._arguments(value) for key, value in inputs.items() if value is not None}
        name = f"{self._prefix}{op_type}_{len(self._operations)}"
        outputs = tuple(Variable(f"{name}_{i}" if i else name, type) for i, type in enumerate(results))
        self._operations.append(Operation(op_type, name, arguments, outputs))
        self._producers.update(dict.fromkeys(outputs, self._operations[-1]))
        return [Tensor(self, variable) for variable in outputs]

    def emit(self, op_type: str, result_shape: Shape, result_type: DataType, /, **inputs: Any) -> Tensor:
        """Append an op that has one result, and return that."""
        return self.operation(op_type, [TensorType(result_type, result_shape)], **inputs)[0]

    def enumerate_axis(self, axis: int, sizes: Sequence[int]) -> None:
        """Let the inputs, and all that is made from them, have any of `sizes` on `axis`. Call it last."""
        varying = set(self._inputs)
        for operation in self._operations:
            if varying.intersection(operation.arguments()):
                varying.update(operation.outputs)
        for variable in varying:
            shape = variable.type.static_shape
            before, after = shape[:axis], shape[axis + 1 :]
            variable.type = TensorType(variable.type.dtype, (*before, None, *after))
            if variable in self._inputs:
                self._flexible[variable.name] = Flexibility(shape, tuple((*before, n, *after) for n in sizes))

    def finish(self) -> Function:
        """Return the function, without the ops that nothing needs."""
        kept = needed(self._operations, self._outputs)
        function = Function(
            self.name, self.opset, self._inputs, self._states, kept, self._outputs, self._flexible
        )
        self.forms.arrange(function)
        return function
