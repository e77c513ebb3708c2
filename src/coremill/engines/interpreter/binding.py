"""Bind an op to its constants, leaving a call that takes only the values of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from coremill.engines.interpreter.constants import ConstantPool
from coremill.engines.interpreter.numerics import Numerics, round_to_half, working_dtype
from coremill.engines.interpreter.ops import OPS
from coremill.engines.ports import fits
from coremill.formats import mil
from coremill.formats.tensors import Array

Finish = Callable[[Array], Array]


@dataclass(frozen=True, slots=True)
class Bound:
    """A bound op. `call(*arguments)` returns its result, or a list unless it has exactly one."""

    call: Callable[..., Any]
    arguments: tuple[mil.Argument, ...]
    unwidened: tuple[mil.Argument, ...] = ()  # those that it reads in fp16


def _conformer(type: mil.TensorType, rounding: Finish | None) -> Finish:
    dtype = working_dtype(type.dtype)

    def conform(made: Array) -> Array:
        result = np.asarray(made, dtype) if rounding is None else rounding(np.array(made, dtype))
        if result.shape == type.shape or fits(result.shape, type):
            return result
        if result.size == 1 and type.is_static and type.size == 1:  # Core ML has no arrays of rank 0
            return result.reshape(type.static_shape)
        raise ValueError(f"it gives shape {list(result.shape)}, but declares {type}")

    return conform


class Binder:
    """Binds any op to its plain function."""

    def __init__(self, numerics: Numerics, weights: ConstantPool) -> None:
        self.numerics = numerics
        self.weights = weights
        self.unwidened: set[mil.Argument] = (
            set()
        )  # the function's inputs that no op has needed in float32 yet

    def widen(self, values: Array) -> Array:
        """Convert a float input to float32."""
        return values.astype(np.float32, copy=False)

    def _rounder(self, smallest: float) -> Finish:
        """Return a function that rounds to fp16, perhaps in place."""
        return lambda values: round_to_half(values, smallest)

    def smallest(self, operation: mil.Operation, result: mil.Variable) -> float | None:
        """Return the magnitude under which a result is flushed to zero, or None if it is not rounded to fp16."""
        is_half = result.type.dtype is mil.DataType.FP16
        if not (self.numerics.rounds and is_half) or OPS[operation.type].moves:
            return None
        is_weight = operation.type.startswith("constexpr_")  # N8 is reported of activations
        return 0.0 if is_weight else self.numerics.smallest

    def rounding(self, operation: mil.Operation, result: mil.Variable) -> Finish | None:
        """Return the function that rounds a result as the engine does, or None."""
        smallest = self.smallest(operation, result)
        return None if smallest is None else self._rounder(smallest)

    def bind(self, operation: mil.Operation) -> Bound:
        """Bind an op, leaving its variables as the arguments."""
        return self.plain(operation, tuple(a for a in operation.arguments() if isinstance(a, mil.Variable)))

    def plain(self, operation: mil.Operation, passed: tuple[mil.Argument, ...]) -> Bound:
        """Bind an op to its numpy function. `passed` has every variable; constants that are not in it are bound now."""
        definition = OPS[operation.type]
        function = definition.function
        if all(variable.type.dtype is mil.DataType.FP16 for variable in operation.outputs):
            function = self.numerics.faults.get(operation.type, function)
        fixed = {}
        arguments: list[mil.Argument] = []
        places: list[tuple[str, int | slice]] = []
        for name, given in operation.inputs.items():
            if name in definition.variadic:
                places.append((name, slice(len(arguments), len(arguments) + len(given))))
                arguments.extend(given)
            elif isinstance(given[0], mil.Constant) and given[0] not in passed:
                fixed[name] = self.weights.value(given[0])
            else:
                places.append((name, len(arguments)))
                arguments.append(given[0])
        finishes = [_conformer(result.type, self.rounding(operation, result)) for result in operation.outputs]

        def call(*values: Array) -> Any:
            made = function(**fixed, **{name: values[place] for name, place in places})
            if not isinstance(made, list):
                if len(finishes) == 1:
                    return finishes[0](made)
                made = [made]
            results = [finish(result) for finish, result in zip(finishes, made, strict=True)]
            return results[0] if len(results) == 1 else results

        return Bound(call, tuple(arguments))
