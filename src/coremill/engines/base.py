"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from coremill.errors import CoremillError
from coremill.formats import mil
from coremill.formats.tensors import Array

# Called after each op with its results. Floats are float32 whatever their declared type.
# A result that views a state changes when the state does, so copy what you keep.
Observer = Callable[[mil.Operation, Sequence[Array]], None]


class State(ABC):
    """The tensors that a model keeps between calls. They start as zeros."""

    @abstractmethod
    def read_state(self, name: str) -> Array:
        """A float32 copy of one tensor."""

    @abstractmethod
    def write_state(self, name: str, value: Array) -> None: ...


class Executable(ABC):
    """One function, ready to run."""

    function: mil.Function

    @abstractmethod
    def make_state(self) -> State:
        """It serves every function of this engine that declares the same states."""

    @abstractmethod
    def run(
        self, inputs: Mapping[str, ArrayLike], state: State | None = None, observer: Observer | None = None
    ) -> dict[str, Array]:
        """Inputs are cast to their declared types. The outputs are the caller's, with floats as float32."""


class Engine(ABC):
    name: str

    @abstractmethod
    def load(self, path: Path, function_name: str | None) -> Executable:
        """A name of None is the model's default function."""


def pick_function(program: mil.Program, name: str | None, path: Path) -> mil.Function:
    if name is None:
        name = program.default_function
    if name not in program.functions:
        raise CoremillError(f"{path} has no function {name!r}. Choose from: {', '.join(program.functions)}.")
    return program.functions[name]
