"""Plan a function once: fold constants, bind each op, free values after their last use."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, cast

import numpy as np

from coremill.engines.interpreter.aliasing import StateWrites
from coremill.engines.interpreter.binding import Binder, Bound
from coremill.engines.interpreter.constants import ConstantPool, Folded, Inputs
from coremill.engines.interpreter.numerics import Numerics
from coremill.engines.interpreter.ops.slicing import assign, slice_index
from coremill.engines.interpreter.schedule import OP_FAILURES, Instruction, Schedule, op_failure
from coremill.engines.interpreter.shortcuts import ShortcutBinder
from coremill.formats import mil
from coremill.formats.tensors import Array

LARGE_MODEL = 1 << 22  # constant values; under this, float32 copies cost less than loading LLVM


def is_large(function: mil.Function) -> bool:
    """Return whether a function has enough weights for their products to decide its speed."""
    return sum(constant.type.size for constant in set(function.constants())) >= LARGE_MODEL


def is_compiled(function: mil.Function) -> bool:
    """Return whether a function is large enough for the kernels, and this processor can run them."""
    if not is_large(function) or os.environ.get("COREMILL_JIT") == "0":
        return False
    from coremill.engines.interpreter.kernels.jit import host

    return host().is_supported


def _binder(function: mil.Function, numerics: Numerics, weights: ConstantPool) -> Binder:
    if weights.for_kernels and is_compiled(function):
        from coremill.engines.interpreter.compiled import CompiledBinder

        return CompiledBinder(numerics, weights)
    return ShortcutBinder(numerics, weights)


def last_uses(function: mil.Function) -> dict[mil.Variable, int]:
    """Return the position of each variable's last use. Outputs last past the end."""
    return {
        argument: position
        for position, operation in enumerate(function.operations)
        for argument in operation.arguments()
        if isinstance(argument, mil.Variable)
    } | dict.fromkeys(function.outputs, len(function.operations))


def with_folded(operation: mil.Operation, folded: Mapping[mil.Argument, mil.Constant]) -> mil.Operation:
    """Return an op with its `folded` variables replaced by their constants, and without empty inputs."""
    inputs = {
        name: tuple([folded.get(argument, argument) for argument in arguments])
        for name, arguments in operation.inputs.items()
        if arguments
    }
    return replace(operation, inputs=inputs)


def fold(binder: Binder, operation: mil.Operation, origin: str) -> list[Folded]:
    """Return the lazy results of an op whose arguments are all constant."""
    weights = binder.weights
    bound = binder.plain(operation, tuple(operation.arguments()))

    def run() -> list[Array]:
        try:
            made = bound.call(*map(weights.passing_value, cast(tuple[mil.Constant], bound.arguments)))
        except OP_FAILURES as error:
            raise op_failure(origin, operation, error) from error
        return made if isinstance(made, list) else [made]

    return weights.fold(operation, cast(Inputs, operation.inputs), run)


def _update_in_place(operation: mil.Operation) -> Bound:
    """Bind a `slice_update` that writes into its input. Inputs at their defaults are left out, which saves time."""
    inputs = {name: arguments[0] for name, arguments in operation.inputs.items()}
    required = tuple(inputs.pop(name) for name in ("x", "update", "begin", "end"))
    options = {
        name: argument
        for name, argument in inputs.items()
        if isinstance(argument, mil.Variable) or (argument.array() != (name == "stride")).any()
    }

    def update(x: Array, values: Array, begin: Array, end: Array, *rest: Array) -> Array:
        if not rest:
            return assign(x, tuple(map(slice, begin.tolist(), end.tolist())), values)
        return assign(x, slice_index(begin, end, **dict(zip(options, rest, strict=True))), values)

    return Bound(update, (*required, *options.values()))


def _fetcher(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


class _Planner:
    def __init__(
        self, function: mil.Function, numerics: Numerics, weights: ConstantPool, origin: str
    ) -> None:
        self._function = function
        self._weights = weights
        self._origin = origin
        self._binder = _binder(function, numerics, weights)
        self._slots: list[Any] = []
        self._slot_of: dict[mil.Argument, int] = {}
        self._folded: dict[mil.Argument, mil.Constant] = {}
        self._steps: list[Instruction] = []
        self._observed_steps: list[Instruction] = []
        self._last_use = last_uses(function)
        self._writes = StateWrites(function.operations, self._last_use)
        self._binder.unwidened.update(port for port in function.inputs if port.type.dtype.is_float)

    def plan(self) -> Schedule:
        function = self._function
        self._reserve([*function.inputs, *function.states])
        for position, operation in enumerate(function.operations):
            try:
                self._add(position, operation)
            except OP_FAILURES as error:
                raise op_failure(self._origin, operation, error) from error
        outputs = [self._slot(self._folded.get(variable, variable)) for variable in function.outputs]
        return Schedule(self._origin, self._slots, self._steps, self._observed_steps, outputs)

    def _reserve(self, variables: Sequence[mil.Variable]) -> slice:
        first = len(self._slots)
        self._slot_of.update((variable, first + n) for n, variable in enumerate(variables))
        self._slots.extend([None] * len(variables))
        return slice(first, len(self._slots))

    def _slot(self, argument: mil.Argument) -> int:
        if isinstance(argument, mil.Constant) and argument not in self._slot_of:
            self._slot_of[argument] = len(self._slots)
            self._slots.append(self._weights.value(argument))
        return self._slot_of[argument]

    def _emit(self, step: Instruction) -> None:
        self._steps.append(step)
        self._observed_steps.append(step)

    def _replace(
        self, variable: mil.Variable, change: Callable[[Array], Array], before: mil.Operation
    ) -> None:
        slot = self._slot(variable)
        self._emit(Instruction(change, _fetcher([slot]), slot, (), before, is_shown=False))

    def _add(self, position: int, operation: mil.Operation) -> None:
        resolved = with_folded(operation, self._folded)
        variables = [argument for argument in resolved.arguments() if isinstance(argument, mil.Variable)]
        if not variables and all(result.type.is_static for result in operation.outputs):
            self._fold(operation, resolved)
            return
        is_in_place = operation in self._writes.in_place
        bound = _update_in_place(resolved) if is_in_place else self._binder.bind(resolved)
        for variable in variables:  # as late as can be, so that few are wide at once
            if variable in self._binder.unwidened and variable not in bound.unwidened:
                self._binder.unwidened.remove(variable)
                self._replace(variable, self._binder.widen, operation)
        for variable in self._writes.stale.get(operation, ()):
            self._replace(variable, np.copy, operation)
        fetch = _fetcher([self._slot(argument) for argument in bound.arguments])
        target = self._reserve(operation.outputs)
        touched = (*variables, *operation.outputs)
        dead = [
            self._slot_of[variable] for variable in touched if self._last_use.get(variable, 0) <= position
        ]
        place = target.start if len(operation.outputs) == 1 else target
        self._emit(Instruction(bound.call, fetch, place, dead, operation, is_shown=True))

    def _fold(self, operation: mil.Operation, resolved: mil.Operation) -> None:
        weights = self._weights
        results = fold(self._binder, resolved, self._origin)
        self._folded.update(zip(operation.outputs, results, strict=True))
        if not operation.type.startswith("constexpr_"):  # a compressed weight may never have to be dense
            for result in results:
                weights.value(result)

        def show() -> list[Array]:
            return [np.asarray(weights.passing_value(result)) for result in results]

        target = self._reserve(operation.outputs)
        self._observed_steps.append(
            Instruction(show, _fetcher([]), target, range(target.start, target.stop), operation, True)
        )


def make_schedule(function: mil.Function, numerics: Numerics, weights: ConstantPool, origin: str) -> Schedule:
    """Plan a function as a schedule, which takes inputs in their declared types."""
    return _Planner(function, numerics, weights, origin).plan()
