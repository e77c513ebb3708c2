"""Refuse, at load, a function that the interpreter could not run."""

import os

from coremill.engines.interpreter.numerics import working_dtype
from coremill.engines.interpreter.ops import OPS
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats import mil


def _require_signature(operation: mil.Operation, origin: str) -> None:
    definition = OPS[operation.type]
    given = {name for name, arguments in operation.inputs.items() if arguments}
    if unknown := sorted(given - definition.parameters):
        raise UnsupportedError(
            f"{origin} gives the op {operation.type} ({operation.name}) an input {unknown[0]!r} that "
            "coremill does not know. Run it with the coreml engine, on a Mac."
        )
    if missing := sorted(definition.required - given):
        raise CoremillError(
            f"{origin} is damaged: op {operation.type} ({operation.name}) has no input {missing[0]!r}. "
            "Download or convert the model again."
        )


def _require_memory(variable: mil.Variable, memory: int, origin: str) -> None:
    type = variable.type
    if type.is_static and (needed := type.size * working_dtype(type.dtype).itemsize) > memory:
        raise CoremillError(
            f"{origin} declares {variable.name!r} as {type}, which takes {needed >> 30:,} GiB, and this "
            f"machine has {memory >> 30} GiB. If the model is not damaged, convert it with smaller shapes."
        )


def require_runnable(function: mil.Function, origin: str) -> None:
    """Raise if a function has an unknown op or input, a state with no fixed shape, or a tensor too large."""
    if lacking := sorted({operation.type for operation in function.operations} - OPS.keys()):
        raise UnsupportedError(
            f"{origin} uses ops that coremill's interpreter lacks: {', '.join(lacking)}. "
            "Run it with the coreml engine, on a Mac."
        )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for variable in (*function.inputs, *function.states):
        _require_memory(variable, memory, origin)
    for state in function.states:
        if not state.type.is_static:
            raise CoremillError(
                f"{origin} declares the state {state.name!r} as {state.type}, but Core ML needs a fixed "
                "shape there (S1). Convert the model again with one."
            )
    for operation in function.operations:
        _require_signature(operation, origin)
        for variable in operation.outputs:
            _require_memory(variable, memory, origin)
