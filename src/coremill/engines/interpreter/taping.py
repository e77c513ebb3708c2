"""Record a function on a tape, if every op of it has a kernel. Any other function runs from a schedule.

The kernels check nothing, so each shape is worked out here, and held against the declared one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coremill.engines.interpreter.aliasing import StateWrites
from coremill.engines.interpreter.binding import Binder
from coremill.engines.interpreter.compiled import is_pointwise
from coremill.engines.interpreter.kernels import masked_attention, strided
from coremill.engines.interpreter.kernels.attention import LANES, row_products
from coremill.engines.interpreter.kernels.matrix import LEAST_TILE_TOKENS, Tile
from coremill.engines.interpreter.kernels.norms import Norm
from coremill.engines.interpreter.kernels.pool import shared_pool
from coremill.engines.interpreter.ops.slicing import slice_index
from coremill.engines.interpreter.ops.table import ints
from coremill.engines.interpreter.planning import fold, last_uses, make_schedule
from coremill.engines.interpreter.schedule import OP_FAILURES
from coremill.engines.interpreter.simplifying import ATTENTION, with_whole_attention
from coremill.engines.interpreter.tape import Tape, TapeWriter, View, merged_axes
from coremill.formats import mil
from coremill.formats.mil.program import needed
from coremill.formats.mil.views import FunctionView
from coremill.formats.tensors import Array, Shape

_MOST_INPUT_VALUES = 1 << 22  # all are widened at once
_WORTH_SHARING = 1 << 14  # values in one op
_LINEAR_OPS = ("add", "sub", "concat", "reshape")


class _UnsuitedError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _UnsuitedError


def _piece(units: int, values: int) -> int:
    return units if values < _WORTH_SHARING else max(1, units // (4 * shared_pool().size))


class _TapeRecorder:
    def __init__(self, function: mil.Function, binder: Binder, origin: str) -> None:
        self._function, self._binder, self._origin, self._tape = function, binder, origin, TapeWriter()
        self._last_use = last_uses(function)
        self._writes = StateWrites(function.operations, self._last_use)
        self._views: dict[mil.Argument, View] = {}
        self._folded: dict[mil.Argument, mil.Constant] = {}
        self._probes: dict[mil.Argument, list[Array]] = {}  # an integer's values when the index is 0, and 1
        self._copies: dict[View, View] = {}
        self._last_index = math.inf

    def record(self, looked_up: Sequence[mil.Variable]) -> Tape:
        function, index_argument = self._function, None
        _require(not any(self._writes.stale.values()))
        for number, port in enumerate([*function.inputs, *function.states, *looked_up]):
            if port.type.dtype.is_float:
                self._views[port] = self._tape.argument(number, port.type.static_shape)
            elif port in self._last_use:
                _require(index_argument is None and port.type.size == 1 and port in function.inputs)
                index_argument = number
                self._probes[port] = [np.full(port.type.static_shape, index, np.int32) for index in (0, 1)]
        for operation in function.operations:
            self._add(operation)
        views = [self._view(variable) for variable in function.outputs]
        outputs = [self._apply("copy", self._tape.new(view.shape), view) for view in views]
        return self._tape.finish(outputs, index_argument, self._last_index)

    def _add(self, operation: mil.Operation) -> None:
        arguments = [self._folded.get(argument, argument) for argument in operation.arguments()]
        _require(all(result.type.is_static and result.type.size for result in operation.outputs))
        if operation.type == "write_state":  # of a result that was made in place
            _require(self._view(operation.inputs["data"][0]) == self._views[operation.inputs["input"][0]])
        elif all(isinstance(argument, mil.Constant) for argument in arguments):
            results = fold(self._binder, self._resolved(operation), self._origin)
            self._folded.update(zip(operation.outputs, results, strict=True))
        elif operation.outputs[0].type.dtype.is_float:
            (result,), view = operation.outputs, _RECORDERS[operation.type](self, operation)
            _require(view.shape == result.type.shape)
            self._views[result] = view
        else:
            _require(operation.type in _LINEAR_OPS)
            bound = self._binder.bind(self._resolved(operation))
            self._probes[operation.outputs[0]] = [
                bound.call(*(self._integers(argument, index) for argument in bound.arguments))
                for index in (0, 1)
            ]

    def _resolved(self, operation: mil.Operation) -> mil.Operation:
        inputs = {
            name: tuple(self._folded.get(a, a) for a in given)
            for name, given in operation.inputs.items()
            if given
        }
        return replace(operation, inputs=inputs)

    def _value(self, argument: mil.Argument) -> Any:
        constant = self._folded.get(argument, argument)
        if not isinstance(constant, mil.Constant):
            raise _UnsuitedError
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
            _require(argument.type.dtype.is_float)
            self._views[argument] = self._tape.constant(self._value(argument))
        return self._views[argument]

    def _input(self, operation: mil.Operation, name: str = "x") -> View:
        return self._view(operation.inputs[name][0])

    def _dense(self, view: View) -> View:
        """A copy is shared among ops, unless it is of a state, which may change between them."""
        if view.is_dense:
            return view
        if view not in self._copies or any(
            view.memory is self._views[s].memory for s in self._function.states
        ):
            self._copies[view] = self._apply("copy", self._tape.new(view.shape), view)
        return self._copies[view]

    def _reshaped(self, view: View, shape: Shape) -> View:
        _require(math.prod(shape) == math.prod(view.shape))
        return view.reshaped(shape) or self._reshaped(self._dense(view), shape)

    def _apply(self, formula: str, target: View, *operands: View) -> View:
        views = [target, *(operand.broadcast(target.shape) for operand in operands)]
        axes, size = merged_axes(views), math.prod(target.shape)
        if not axes or axes[-1][1][0] != 1:
            axes.append((1, [1] * len(views)))
        steps = tuple(stride if stride in (0, 1) else None for stride in axes[-1][1][1:])
        if None in steps and formula != "copy" and not all(operand.is_dense for operand in operands):
            return self._apply(formula, target, *map(self._dense, operands))
        if size >= _WORTH_SHARING and len(axes) < strided.RANK - 1:  # so that there are units to share
            (length, strides), parts = axes[0], math.gcd(axes[0][0], 8)
            axes[:1] = [
                (parts, [stride * (length // parts) for stride in strides]),
                (length // parts, strides),
            ]
            axes[1:1] = [(1, [0] * len(views))] * (strided.RANK - len(axes))
        _require(len(axes) <= strided.RANK)
        axes[:0] = [(1, [0] * len(views))] * (strided.RANK - len(axes))
        descriptor: list[int | View] = [length for length, _ in axes]
        for number, view in enumerate(views):
            descriptor += [view, *(4 * strides[number] for _, strides in axes)]
        units = axes[0][0] * axes[1][0]
        self._tape.add(strided.elementwise(formula, steps), units, _piece(units, size), descriptor)
        return target

    def elementwise(self, operation: mil.Operation) -> View:
        operands = [self._input(operation, name) for name in ("x", "y") if name in operation.inputs]
        mode = [self._settings(operation, "x").get("mode", "EXACT")] if operation.type == "gelu" else []
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        return self._apply(" ".join([operation.type, *mode]), self._tape.new(shape), *operands)

    def cast(self, operation: mil.Operation) -> View:
        return self._input(operation)

    def read_state(self, operation: mil.Operation) -> View:
        return self._input(operation, "input")

    def reshape(self, operation: mil.Operation) -> View:
        shape = operation.outputs[0].type.static_shape
        self._settings(operation, "x")  # they must be constant
        return self._reshaped(self._input(operation), shape)

    def transpose(self, operation: mil.Operation) -> View:
        x = self._input(operation)
        order = [range(len(x.shape))[axis] for axis in ints(self._settings(operation, "x")["perm"])]
        _require(sorted(order) == list(range(len(x.shape))))
        return x.transposed(order)

    def slice_by_index(self, operation: mil.Operation) -> View:
        return self._input(operation).sliced(slice_index(**self._settings(operation, "x")))

    def concat(self, operation: mil.Operation) -> View:
        settings, result = (
            self._settings(operation, "values"),
            self._tape.new(operation.outputs[0].type.static_shape),
        )
        _require(not settings.get("interleave"))
        index, axis, start = [slice(None)] * len(result.shape), int(settings["axis"]), 0
        for part in map(self._view, operation.inputs["values"]):
            index[axis] = slice(start, start := start + part.shape[axis])
            _require((target := result.sliced(index)).shape == part.shape)
            self._apply("copy", target, part)
        _require(start == result.shape[axis])
        return result

    def slice_update(self, operation: mil.Operation) -> View:
        """Into a state, at a place that is fixed or that moves along one axis with the index."""
        state, update = self._input(operation), self._input(operation, "update")
        _require(operation in self._writes.in_place and update.memory is not state.memory)
        settings = self._settings(operation, "x", "update", "begin", "end")
        begins, ends = ([self._integers(operation.inputs[n][0], i) for i in (0, 1)] for n in ("begin", "end"))
        first, second = (
            state.sliced(slice_index(*bounds, **settings)) for bounds in zip(begins, ends, strict=True)
        )
        _require(first.shape == second.shape == update.shape and len(first.shape) == len(state.shape))
        moves = (begins[1] - begins[0]).tolist()
        _require(moves == (ends[1] - ends[0]).tolist() and sorted(moves)[::-1][1:] == [0] * (len(moves) - 1))
        if any(moves):
            axis = moves.index(1)
            _require(begins[0][axis] >= 0 and first.strides == state.strides)
            _require(second.offset - first.offset == state.strides[axis])
            self._last_index = min(self._last_index, state.shape[axis] - begins[0][axis] - update.shape[axis])
        self._apply("copy", replace(first, per_index=second.offset - first.offset), update)
        return state

    def layer_norm(self, operation: mil.Operation) -> View:
        x, settings = self._dense(self._input(operation)), self._settings(operation, "x")
        _require(settings.keys() == {"axes", "epsilon"})
        (axis,) = ints(settings["axes"])
        if not (norm := Norm.of(x.shape, axis, float(settings["epsilon"]))):
            raise _UnsuitedError
        result = self._tape.new(x.shape)
        self._tape.add(norm.routine, norm.units, _piece(norm.units, math.prod(x.shape)), 0, x, result)
        return result

    def _times_weight(self, operation: mil.Operation, x: View) -> View:
        """[columns, tokens] gives [rows, tokens], with the bias. The tokens may have any shape."""
        weight = self._folded.get(operation.inputs["weight"][0], operation.inputs["weight"][0])
        if not (isinstance(weight, mil.Constant) and (matrix := self._binder.weights.matrix(weight))):
            raise _UnsuitedError
        tokens = math.prod(x.shape[1:])
        _require(x.shape[0] == matrix.columns and (tokens == 1 or tokens % LEAST_TILE_TOKENS == 0))
        panels = -(-tokens // Tile.of(tokens).tokens)
        tiles = self._dense(
            self._reshaped(x, (matrix.columns, panels, tokens // panels)).transposed((1, 0, 2))
        )
        result = self._tape.new((matrix.rows, *x.shape[1:]))
        _, routine, rows, piece, descriptor, following = matrix.job_for(tokens).tolist()
        self._tape.kept.append(matrix)
        self._tape.add(routine, rows, piece, descriptor, tiles, result, panels, following=following)
        if (bias := self._settings(operation, "x", "weight").get("bias")) is not None and bias.any():
            self._apply(
                "add",
                result,
                result,
                self._tape.constant(bias.reshape(matrix.rows, *[1] * (len(x.shape) - 1))),
            )
        return result

    def conv(self, operation: mil.Operation) -> View:
        x = self._input(operation)
        _require(is_pointwise(operation, self._settings(operation, "x", "weight")))
        result = self._times_weight(operation, self._reshaped(x, x.shape[1:]))
        return self._reshaped(result, (1, *result.shape))

    def linear(self, operation: mil.Operation) -> View:
        x = self._input(operation)
        last = len(x.shape) - 1
        _require(len(operation.inputs["weight"][0].type.static_shape) == 2)
        result = self._times_weight(operation, x.transposed((last, *range(last))))
        return result.transposed((*range(1, last + 1), 0))

    def matmul(self, operation: mil.Operation) -> View:
        """Only a matrix times one transposed row, as in pooling."""
        settings = self._settings(operation, "x", "y")
        _require(settings.get("transpose_y") and not settings.get("transpose_x"))
        x, y = (self._dense(self._input(operation, name)) for name in ("x", "y"))
        *batch, count, width = x.shape
        _require(
            math.prod(batch) == 1 and y.shape == (*batch, 1, width) and width % LANES == 0 and count >= LANES
        )
        (routine, units), result = row_products(width, count), self._tape.new((*batch, count, 1))
        self._tape.add(routine, units, _piece(units, count * width), 0, y, result, x)
        return result

    def attention(self, operation: mil.Operation) -> View:
        q, k, v, mask = (self._input(operation, name) for name in ("q", "k", "v", "mask"))
        _require(all(math.prod(each.shape[:-3]) == 1 for each in (q, k, v)))
        q, k, v = (self._reshaped(each, (1, *each.shape)[-3:]) for each in (q, k, v))
        (heads, rows, width), (count, value_width), mask_rows = q.shape, v.shape[1:], mask.shape[-2]
        _require(k.shape == (heads, count, width) and v.shape[0] == heads)
        _require(mask.shape[-1] == count <= masked_attention.MOST_KEYS and rows % mask_rows == 0)
        _require(count % LANES == width % LANES == value_width % LANES == 0)
        mask = self._dense(self._reshaped(mask, (mask_rows, count)))
        if is_tiled := mask_rows % masked_attention.QUERY_TILE == 0:
            mask = self._reshaped(
                mask, (mask_rows // masked_attention.QUERY_TILE, masked_attention.QUERY_TILE, count)
            )
            mask = self._dense(mask.transposed((0, 2, 1)))
        else:
            k, v = (each if each.strides[-1] == 1 else self._dense(each) for each in (k, v))
        descriptor: list[int | View] = [rows, count, mask_rows, mask]
        for each in (k, v):
            descriptor += [each, *(4 * stride for stride in each.strides)]
        q, result = self._dense(q), self._tape.new((heads, rows, value_width))
        units = heads * rows // (masked_attention.QUERY_TILE if is_tiled else 1)
        routine = masked_attention.routine(is_tiled, width, value_width)
        self._tape.add(routine, units, max(1, units // (4 * shared_pool().size)), descriptor, q, result)
        return self._reshaped(result, operation.outputs[0].type.static_shape)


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
    "transpose": _TapeRecorder.transpose,
}


def _without_look_ups(function: mil.Function) -> tuple[mil.Function, mil.Function]:
    """The rest, and a function of the same ports for the rows that integers take from tables, such as rotary angles."""
    view = FunctionView(function)
    computed = view.downstream(
        [port for port in (*function.inputs, *function.states) if port.type.dtype.is_float]
    )
    gathers = [op for op in view.of_type("gather") if op.outputs[0] not in computed]
    rows = [op.outputs[0] for op in gathers]
    rest = needed([op for op in function.operations if op not in gathers], function.outputs)
    look_ups = needed([op for op in function.operations if op.type != "write_state"], rows)
    return replace(function, operations=rest), replace(function, operations=look_ups, outputs=rows)


def record(function: mil.Function, binder: Binder, origin: str) -> Tape | None:
    """None also for a damaged function, whose schedule will name the fault."""
    ports = (*function.inputs, *function.states)
    if function.flexible or not all(port.type.is_static and port.type.size for port in ports):
        return None
    function, look_ups = _without_look_ups(with_whole_attention(function))
    kinds = {
        operation.type for operation in function.operations if not operation.type.startswith("constexpr_")
    }
    if (
        kinds - {*_RECORDERS, "write_state"}
        or sum(port.type.size for port in function.inputs) > _MOST_INPUT_VALUES
    ):
        return None
    try:
        tape = _TapeRecorder(function, binder, origin).record(look_ups.outputs)
    except (_UnsuitedError, *OP_FAILURES):
        return None
    if look_ups.outputs:
        return replace(tape, look_ups=make_schedule(look_ups, binder.numerics, binder.weights, origin))
    return tape
