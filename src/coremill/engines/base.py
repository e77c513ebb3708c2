"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from coremill.errors import CoremillError
from coremill.formats import mil
from coremill.formats.tensors import Array, Shape

# Called after each op with its results. Floats are float32 whatever their declared type.
# A result that views a state changes when the state does, so copy what you keep.
Observer = Callable[[mil.Operation, Sequence[Array]], None]


class State(ABC):
    """The tensors that a model keeps between calls. They start as zeros."""

    @abstractmethod
    def read_state(self, name: str) -> Array:
        """Return a float32 copy of the tensor `name`."""

    @abstractmethod
    def write_state(self, name: str, value: Array) -> None:
        """Overwrite the tensor `name` with `value`, which must have its shape."""

    def restore_state(self, name: str, value: Array) -> None:
        """Put back what `read_state` gave. An engine that holds more precision than the declared type keeps it."""
        self.write_state(name, value)


class Executable(ABC):
    """One function, ready to run."""

    function: mil.Function

    @property
    def rows_cost_time(self) -> bool:
        """Whether a call is so much faster for fewer tokens that `narrowed` is worth its while."""
        return False

    @abstractmethod
    def make_state(self) -> State:
        """Return a zeroed state. It serves every function of this engine that declares the same states."""

    @abstractmethod
    def run(
        self, inputs: Mapping[str, ArrayLike], state: State | None = None, observer: Observer | None = None
    ) -> dict[str, Array]:
        """Run the function. Inputs are cast to their declared types; outputs are new arrays, floats as float32."""

    def narrowed(self, shapes: Mapping[str, Shape]) -> "Executable | None":
        """Return the function for fewer tokens, whose inputs have `shapes`. None if the engine runs only all rows."""
        return None


class Engine(ABC):
    """A way to run saved programs: Core ML, or our interpreter."""

    name: str

    @abstractmethod
    def load(self, path: Path, function_name: str | None) -> Executable:
        """Load one function of a model. A name of None is its default function."""


def pick_function(program: mil.Program, name: str | None, path: Path) -> mil.Function:
    """Return a program's function by name, or its default for None."""
    if name is None:
        name = program.default_function
    if name not in program.functions:
        raise CoremillError(f"{path} has no function {name!r}. Choose from: {', '.join(program.functions)}.")
    return program.functions[name]
