"""Record a function on a tape, if every op of it has a kernel. Any other function runs from a schedule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coremill.engines.interpreter.aliasing import StateWrites
from coremill.engines.interpreter.binding import Binder
from coremill.engines.interpreter.compiled import is_pointwise
from coremill.engines.interpreter.ops.slicing import slice_index
from coremill.engines.interpreter.ops.table import ints
from coremill.engines.interpreter.planning import fold, last_uses, make_schedule, with_folded
from coremill.engines.interpreter.schedule import OP_FAILURES
from coremill.engines.interpreter.simplifying import ATTENTION, with_whole_attention
from coremill.engines.interpreter.tape import Tape, View
from coremill.engines.interpreter.tape_ops import TapeOps, UnsuitedError, require
from coremill.formats import mil
from coremill.formats.mil.program import needed
from coremill.formats.mil.views import FunctionView
from coremill.formats.tensors import Array

_MOST_INPUT_VALUES = 1 << 22  # all are widened at once
_LINEAR_OPS = ("add", "sub", "concat", "reshape")


class _TapeRecorder:
    def __init__(self, function: mil.Function, binder: Binder, origin: str) -> None:
        self._function = function
        self._binder = binder
        self._origin = origin
        self._tape = TapeOps()
        self._last_use = last_uses(function)
        self._writes = StateWrites(function.operations, self._last_use)
        self._views: dict[mil.Argument, View] = {}
        self._folded: dict[mil.Argument, mil.Constant] = {}
        self._probes: dict[mil.Argument, list[Array]] = {}  # an integer's values when the index is 0, and 1
        self._last_index = math.inf

    def record(self, looked_up: Sequence[mil.Variable]) -> Tape:
        function, index_argument = self._function, None
        require(not any(self._writes.stale.values()))
        for number, port in enumerate([*function.inputs, *function.states, *looked_up]):
            if port.type.dtype.is_float:
                self._views[port] = self._tape.argument(number, port.type.static_shape)
            elif port in self._last_use:
                require(index_argument is None and port.type.size == 1 and port in function.inputs)
                index_argument = number
                self._probes[port] = [np.full(port.type.static_shape, index, np.int32) for index in (0, 1)]
        self._tape.states.update(self._views[state].memory for state in function.states)
        for operation in function.operations:
            self._add(operation)
        views = [self._view(variable) for variable in function.outputs]
        outputs = [self._tape.apply("copy", self._tape.new(view.shape), view) for view in views]
        return self._tape.finish(outputs, index_argument, self._last_index)

    def _add(self, operation: mil.Operation) -> None:
        arguments = [self._folded.get(argument, argument) for argument in operation.arguments()]
        require(all(result.type.is_static and result.type.size for result in operation.outputs))
        if operation.type == "write_state":  # of a result that was made in place
            require(self._view(operation.inputs["data"][0]) == self._views[operation.inputs["input"][0]])
        elif all(isinstance(argument, mil.Constant) for argument in arguments):
            results = fold(self._binder, with_folded(operation, self._folded), self._origin)
            self._folded.update(zip(operation.outputs, results, strict=True))
        elif operation.outputs[0].type.dtype.is_float:
            (result,) = operation.outputs
            view = _RECORDERS[operation.type](self, operation)
            require(view.shape == result.type.shape)
            self._views[result] = view
        else:
            require(operation.type in _LINEAR_OPS)
            bound = self._binder.bind(with_folded(operation, self._folded))
            self._probes[operation.outputs[0]] = [
                bound.call(*(self._integers(argument, index) for argument in bound.arguments))
                for index in (0, 1)
            ]

    def _value(self, argument: mil.Argument) -> Any:
        constant = self._folded.get(argument, argument)
        if not isinstance(constant, mil.Constant):
            raise UnsuitedError
        return self._binder.weights.value(constant)

    def _integers(self, argument: mil.Argument, index: int) -> Any:
        return self._probes[argument][index] if argument in self._probes else self._value(argument)

    def _settings(self, operation: mil.Operation, *tensors: str) -> dict[str, Any]:
        return {
            name: self._value(given[0])
            for name, given in operation.inputs.items()
            if given and name not in tensors
        }

    def _view(self, argument: mil.Argument) -> View:
        if argument not in self._views:
            require(argument.type.dtype.is_float)
            self._views[argument] = self._tape.constant(self._value(argument))
        return self._views[argument]

    def _input(self, operation: mil.Operation, name: str = "x") -> View:
        return self._view(operation.inputs[name][0])

    def _smallest(self, operation: mil.Operation) -> float | None:
        return self._binder.smallest(operation, operation.outputs[0])

    def _finished(self, operation: mil.Operation, result: View) -> View:
        """Round a result in place, on the engines that round. Nothing else may hold it."""
        if (smallest := self._smallest(operation)) is not None:
            self._tape.apply("copy", result, result, smallest=smallest)
        return result

    def elementwise(self, operation: mil.Operation) -> View:
        operands = [self._input(operation, name) for name in ("x", "y") if name in operation.inputs]
        mode = [self._settings(operation, "x").get("mode", "EXACT")] if operation.type == "gelu" else []
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        formula = " ".join([operation.type, *mode])
        result = self._tape.new_like(shape, operands)
        return self._tape.apply(formula, result, *operands, smallest=self._smallest(operation))

    def cast(self, operation: mil.Operation) -> View:
        x, smallest = self._input(operation), self._smallest(operation)
        if smallest is None:
            return x
        return self._tape.apply("copy", self._tape.new_like(x.shape, [x]), x, smallest=smallest)

    def read_state(self, operation: mil.Operation) -> View:
        return self._input(operation, "input")

    def reshape(self, operation: mil.Operation) -> View:
        shape = operation.outputs[0].type.static_shape
        self._settings(operation, "x")  # they must be constant
        return self._tape.reshaped(self._input(operation), shape)

    def transpose(self, operation: mil.Operation) -> View:
        x = self._input(operation)
        order = [range(len(x.shape))[axis] for axis in ints(self._settings(operation, "x")["perm"])]
        require(sorted(order) == list(range(len(x.shape))))
        return x.transposed(order)

    def slice_by_index(self, operation: mil.Operation) -> View:
        return self._input(operation).sliced(slice_index(**self._settings(operation, "x")))

    def concat(self, operation: mil.Operation) -> View:
        settings = self._settings(operation, "values")
        parts = list(map(self._view, operation.inputs["values"]))
        result = self._tape.new_like(operation.outputs[0].type.static_shape, parts)
        require(not settings.get("interleave"))
        index = [slice(None)] * len(result.shape)
        axis = int(settings["axis"])
        start = 0
        for part in parts:
            index[axis] = slice(start, start + part.shape[axis])
            start += part.shape[axis]
            target = result.sliced(index)
            require(target.shape == part.shape)
            self._tape.apply("copy", target, part)
        require(start == result.shape[axis])
        return result

    def slice_update(self, operation: mil.Operation) -> View:
        """Record a write into a state, at a place that is fixed or that moves along one axis with the index."""
        state, update = self._input(operation), self._input(operation, "update")
        require(operation in self._writes.in_place and update.memory is not state.memory)
        settings = self._settings(operation, "x", "update", "begin", "end")
        begins, ends = ([self._integers(operation.inputs[n][0], i) for i in (0, 1)] for n in ("begin", "end"))
        first, second = (
            state.sliced(slice_index(*bounds, **settings)) for bounds in zip(begins, ends, strict=True)
        )
        require(first.shape == second.shape == update.shape and len(first.shape) == len(state.shape))
        moves = (begins[1] - begins[0]).tolist()
        require(moves == (ends[1] - ends[0]).tolist() and sorted(moves)[::-1][1:] == [0] * (len(moves) - 1))
        if any(moves):
            axis = moves.index(1)
            require(begins[0][axis] >= 0 and first.strides == state.strides)
            require(second.offset - first.offset == state.strides[axis])
            self._last_index = min(self._last_index, state.shape[axis] - begins[0][axis] - update.shape[axis])
        self._tape.apply("copy", replace(first, per_index=second.offset - first.offset), update)
        return state

    def layer_norm(self, operation: mil.Operation) -> View:
        settings = self._settings(operation, "x")
        require(settings.keys() == {"axes", "epsilon"})
        (axis,) = ints(settings["axes"])
        normed = self._tape.layer_norm(self._input(operation), axis, float(settings["epsilon"]))
        return self._finished(operation, normed)

    def softmax(self, operation: mil.Operation) -> View:
        x = self._input(operation)
        require(self._settings(operation, "x").get("axis", -1) in (-1, len(x.shape) - 1))
        return self._finished(operation, self._tape.softmax(x))

    def _times_weight(self, operation: mil.Operation, x: View) -> View:
        weight = self._folded.get(operation.inputs["weight"][0], operation.inputs["weight"][0])
        if not (isinstance(weight, mil.Constant) and (matrix := self._binder.weights.matrix(weight))):
            raise UnsuitedError
        result = self._tape.times_weight(matrix, x)
        bias = self._settings(operation, "x", "weight").get("bias")
        if bias is not None and bias.any():
            shaped = self._tape.constant(bias.reshape(matrix.rows, *[1] * (len(x.shape) - 1)))
            self._tape.apply("add", result, result, shaped)
        return self._finished(operation, result)

    def conv(self, operation: mil.Operation) -> View:
        x = self._input(operation)
        require(is_pointwise(operation, self._settings(operation, "x", "weight")))
        result = self._times_weight(operation, self._tape.reshaped(x, x.shape[1:]))
        return self._tape.reshaped(result, (1, *result.shape))

    def linear(self, operation: mil.Operation) -> View:
        x = self._input(operation)
        last = len(x.shape) - 1
        require(len(operation.inputs["weight"][0].type.static_shape) == 2)
        result = self._times_weight(operation, x.transposed((last, *range(last))))
        return result.transposed((*range(1, last + 1), 0))

    def matmul(self, operation: mil.Operation) -> View:
        """Record a product of two activations. One by a weight is left to a schedule, which keeps it packed."""
        (x,), (y,) = operation.inputs["x"], operation.inputs["y"]
        settings = self._settings(operation, "x", "y")
        require(not settings.get("transpose_x") and isinstance(self._folded.get(y, y), mil.Variable))
        product = self._tape.matmul(self._view(x), self._view(y), bool(settings.get("transpose_y")))
        return self._finished(operation, product)

    def attention(self, operation: mil.Operation) -> View:
        result = self._tape.attention(*(self._input(operation, name) for name in ("q", "k", "v", "mask")))
        return self._tape.reshaped(result, operation.outputs[0].type.static_shape)


_RECORDERS: dict[str, Callable[[_TapeRecorder, mil.Operation], View]] = {
    **dict.fromkeys(("add", "sub", "mul", "real_div", "silu", "tanh", "gelu"), _TapeRecorder.elementwise),
    ATTENTION: _TapeRecorder.attention,
    "cast": _TapeRecorder.cast,
    "concat": _TapeRecorder.concat,
    "conv": _TapeRecorder.conv,
    "layer_norm": _TapeRecorder.layer_norm,
    "linear": _TapeRecorder.linear,
    "matmul": _TapeRecorder.matmul,
    "read_state": _TapeRecorder.read_state,
    "reshape": _TapeRecorder.reshape,
    "slice_by_index": _TapeRecorder.slice_by_index,
    "slice_update": _TapeRecorder.slice_update,
    "softmax": _TapeRecorder.softmax,
    "transpose": _TapeRecorder.transpose,
}


def _without_look_ups(function: mil.Function) -> tuple[mil.Function, mil.Function]:
    """Split out the table gathers, such as RoPE's. Return the main function, and a function that does those."""
    view = FunctionView(function)
    floats = [port for port in (*function.inputs, *function.states) if port.type.dtype.is_float]
    computed = view.downstream(floats)
    gathers = [op for op in view.of_type("gather") if op.outputs[0] not in computed]
    rows = [op.outputs[0] for op in gathers]
    rest = needed([op for op in function.operations if op not in gathers], function.outputs)
    look_ups = needed([op for op in function.operations if op.type != "write_state"], rows)
    return replace(function, operations=rest), replace(function, operations=look_ups, outputs=rows)


def record(function: mil.Function, binder: Binder, origin: str) -> Tape | None:
    """Return a function's tape, or None if the kernels cannot run it. A schedule then names any fault in it."""
    ports = (*function.inputs, *function.states)
    if function.flexible or not all(port.type.is_static and port.type.size for port in ports):
        return None
    if not binder.numerics.rounds:  # in fp16 a hidden key's score can overflow, and that must show
        function = with_whole_attention(function)
    function, look_ups = _without_look_ups(function)
    kinds = {
        operation.type for operation in function.operations if not operation.type.startswith("constexpr_")
    }
    if (
        kinds - {*_RECORDERS, "write_state"}
        or kinds & binder.numerics.faults.keys()
        or sum(port.type.size for port in function.inputs) > _MOST_INPUT_VALUES
    ):
        return None
    try:
        tape = _TapeRecorder(function, binder, origin).record(look_ups.outputs)
    except (UnsuitedError, *OP_FAILURES):
        return None
    if look_ups.outputs:
        return replace(tape, look_ups=make_schedule(look_ups, binder.numerics, binder.weights, origin))
    return tape
