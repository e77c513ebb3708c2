"""Programs, functions and operations.

There are no `const` ops here: an argument is the constant itself. The inputs that older
`constexpr_*` ops keep as attributes are ordinary inputs too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from coremill.formats.mil.constants import Constant
from coremill.formats.mil.types import Opset, TensorType
from coremill.formats.tensors import Shape


@dataclass(eq=False, slots=True)
class Variable:
    """A function input, a state or an op's result. Compared by identity."""

    name: str
    type: TensorType


Argument = Variable | Constant


@dataclass(eq=False, slots=True)
class Operation:
    """One op, with its arguments by parameter name."""

    type: str
    name: str
    inputs: dict[str, tuple[Argument, ...]]  # only a variadic parameter has several arguments
    outputs: tuple[Variable, ...]
    blocks: tuple[Block, ...] = ()

    def arguments(self) -> Iterator[Argument]:
        """Yield the arguments of all parameters."""
        for arguments in self.inputs.values():
            yield from arguments


def needed(operations: Sequence[Operation], outputs: Iterable[Variable]) -> list[Operation]:
    """Return `operations` without those that reach neither an output nor a state."""
    wanted: set[Argument] = set(outputs)
    kept = []
    for operation in reversed(operations):
        if operation.type == "write_state" or wanted.intersection(operation.outputs):
            wanted.update(operation.arguments())
            kept.append(operation)
    return kept[::-1]


@dataclass(eq=False)
class Block:
    """The body of a branch or a loop."""

    inputs: list[Variable]
    operations: list[Operation]
    outputs: list[Variable]


@dataclass(frozen=True)
class Flexibility:
    """The shapes that a flexible input accepts: a list of them, or a range for each axis."""

    default: Shape
    enumerated: tuple[Shape, ...] = ()
    ranges: tuple[tuple[int, int | None], ...] = ()  # inclusive; None is unbounded

    def allows(self, shape: Shape) -> bool:
        """Return whether the input accepts `shape`."""
        if self.enumerated:
            return shape in self.enumerated
        return len(shape) == len(self.ranges) and all(
            lowest <= size and (highest is None or size <= highest)
            for size, (lowest, highest) in zip(shape, self.ranges, strict=True)
        )

    def __str__(self) -> str:
        if self.enumerated:
            return " or ".join(str(list(shape)) for shape in self.enumerated)
        sizes = (str(low) if low == high else f"{low}..{high or ''}" for low, high in self.ranges)
        return f"[{', '.join(sizes)}]"


@dataclass(eq=False)
class Function:
    """A function of a program: its ports, its states and its ops in order."""

    name: str
    opset: Opset
    inputs: list[Variable]
    states: list[Variable]
    operations: list[Operation]
    outputs: list[Variable]
    flexible: dict[str, Flexibility] = field(default_factory=dict)  # by input name
    optional: dict[str, float] = field(default_factory=dict)  # what fills each input that may be left out
    images: dict[str, str] = field(default_factory=dict)  # each image input's RGB, BGR or GRAYSCALE...

    def constants(self) -> Iterator[Constant]:
        """Yield the constants that the ops take, with repeats."""
        for operation in self.operations:
            yield from (argument for argument in operation.arguments() if isinstance(argument, Constant))


@dataclass(frozen=True)
class About:
    """What Xcode shows of a model. It is written, and not read back."""

    description: str = ""
    license: str = ""
    version: str = ""


@dataclass(eq=False)
class Program:
    """An ML Program: functions that can share weights, and metadata."""

    functions: dict[str, Function]
    default_function: str
    metadata: dict[str, str] = field(default_factory=dict)  # Core ML's user-defined metadata
    about: About = field(default_factory=About)

    @staticmethod
    def of(*functions: Function, metadata: dict[str, str] | None = None) -> Program:
        """Make a program whose default is the first of `functions`."""
        return Program({function.name: function for function in functions}, functions[0].name, metadata or {})

    def constants(self) -> list[Constant]:
        """Return each constant once, in order of first use."""
        return list(dict.fromkeys(c for function in self.functions.values() for c in function.constants()))
