"""Elementwise ops over views of memory, as jobs whose sizes are read at run time."""

import math
from collections.abc import Callable
from functools import partial

from coremill.engines.interpreter.kernels.activations import gelu_of, silu_of, tanh_of
from coremill.engines.interpreter.kernels.jit import FLOAT, Code, Routine, Value, Vector
from coremill.engines.interpreter.kernels.vectors import rounded
from coremill.utils.threads import once

LANES = 16
RANK = 4

FORMULAS: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "real_div": Value.__truediv__,
    "silu": silu_of,
    "tanh": tanh_of,
    "gelu EXACT": gelu_of,
    "gelu TANH_APPROXIMATION": lambda x: (
        x * 0.5 * (tanh_of((x * x * 0.044715 + 1.0) * x * math.sqrt(2 / math.pi)) + 1.0)
    ),
}


def _elementwise(
    name: str,
    smallest: float | None,
    steps: tuple[int | None, ...],
    code: Code,
    descriptor: Value,
    _: Value,
    __: Value,
    ___: Value,
    first: Value,
    last: Value,
) -> None:
    """Emit an elementwise op. The descriptor has the sizes, then the address and strides of the result and operands.

    A unit of work is one index of the first two axes. Along the last, the result is dense, and each operand has its
    `steps`: 1 for dense, 0 for repeated, or None for any stride.
    """
    _, inner_units, rows, width, *rest = descriptor.words(RANK + (RANK + 1) * (1 + len(steps)))
    views = [rest[at : at + RANK + 1] for at in range(0, len(rest), RANK + 1)]
    with code.loop(first, last) as unit:
        outer = unit // inner_units
        planes = [view[0] + outer * view[1] + (unit - outer * inner_units) * view[2] for view in views]
        with code.loop(0, rows) as row:
            target, *sources = (plane + row * view[3] for plane, view in zip(planes, views, strict=True))

            def visit(index: Value, lanes: int) -> None:
                operands = [
                    source.load(FLOAT).splat(lanes)
                    if step == 0
                    else (source + index * (view[4] if step is None else 4)).load(Vector(FLOAT, lanes))
                    for source, step, view in zip(sources, steps, views[1:], strict=True)
                ]
                result = FORMULAS[name](*operands)
                (target + index * 4).store(result if smallest is None else rounded(result, smallest))

            whole = code.value(0) if None in steps else width & -LANES
            if None not in steps:
                with code.loop(0, whole, LANES) as index:
                    visit(index, LANES)
            with code.loop(whole, width) as index:
                visit(index, 1)


@once
def elementwise(name: str, smallest: float | None, steps: tuple[int | None, ...]) -> Routine:
    """Return an elementwise routine. With `smallest`, results round to fp16, and smaller magnitudes become zero."""
    return Routine(partial(_elementwise, name, smallest, steps), "iiiiii")
