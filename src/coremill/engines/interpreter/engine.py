"""The engines `portable`, `fp16` and `ane-sim`: a plan, and a loop over its steps."""

import mmap
import threading
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from coremill.engines.base import Engine, Executable, Observer, State, pick_function
from coremill.engines.interpreter.constants import ConstantPool
from coremill.engines.interpreter.narrowing import narrowed
from coremill.engines.interpreter.numerics import Numerics, working_dtype
from coremill.engines.interpreter.planning import is_compiled, is_large, make_schedule
from coremill.engines.interpreter.schedule import Schedule
from coremill.engines.interpreter.shortcuts import ShortcutBinder
from coremill.engines.interpreter.simplifying import simplified
from coremill.engines.interpreter.validate import require_runnable
from coremill.engines.ports import declared_inputs, missing_state
from coremill.errors import CoremillError
from coremill.formats import mil
from coremill.formats.coreml.reader import read_program
from coremill.formats.tensors import Array, Shape
from coremill.utils.threads import once

if TYPE_CHECKING:
    from coremill.engines.interpreter.tape import Tape


def _zeros(type: mil.TensorType) -> Array:
    """Return zeros in small pages that are made on first write, so that the empty part of a cache costs no memory."""
    dtype = working_dtype(type.dtype)
    pages = mmap.mmap(-1, max(1, type.size * dtype.itemsize), flags=mmap.MAP_PRIVATE)
    if (advice := getattr(mmap, "MADV_NOHUGEPAGE", None)) is not None:
        pages.madvise(advice)
    return np.frombuffer(pages, dtype, type.size).reshape(type.static_shape)


class ArrayState(State):
    """The interpreter's state: a float32 array for each name."""

    def __init__(self, declared: Iterable[mil.Variable]) -> None:
        self._types = {state.name: state.type for state in declared}
        self._buffers = {name: _zeros(type) for name, type in self._types.items()}

    def _buffer(self, name: str) -> Array:
        if name not in self._buffers:
            raise CoremillError(
                f"This state holds no {name!r}, only: {', '.join(self._buffers) or 'nothing'}. "
                "Make it with a function that declares that name."
            )
        return self._buffers[name]

    def buffer_for(self, declared: mil.Variable) -> Array:
        """Return a state's own array, after checking that it has the declared type."""
        buffer = self._buffer(declared.name)
        if self._types[declared.name] != declared.type:
            raise CoremillError(
                f"State {declared.name!r} is declared as {declared.type}, but the one given is "
                f"{self._types[declared.name]}. Make it with this function's make_state()."
            )
        return buffer

    def read_state(self, name: str) -> Array:
        """Return a copy of one array."""
        return self._buffer(name).copy()

    def write_state(self, name: str, value: Array) -> None:
        """Overwrite one array, rounding to its declared type."""
        buffer, type = self._buffer(name), self._types[name]
        if np.shape(value) != buffer.shape:
            raise CoremillError(
                f"State {name!r} is declared as {type}, but was given shape {list(np.shape(value))}."
            )
        with np.errstate(over="ignore"):
            buffer[...] = np.asarray(value).astype(type.dtype.numpy)

    def restore_state(self, name: str, value: Array) -> None:
        """Overwrite one array, with no rounding."""
        self._buffer(name)[...] = value


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _SingleThreaded:
    """Limits BLAS to one thread. The setting is the process's, so the last run to end restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._counts: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._runs == 0:
                self._counts = [library.num_threads for library in _libraries()]
                for library in _libraries():
                    library.set_num_threads(1)
            self._runs += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._runs -= 1
            if self._runs == 0:
                for library, count in zip(_libraries(), self._counts, strict=True):
                    library.set_num_threads(count)


single_threaded_blas = _SingleThreaded()


def _recorded(
    function: mil.Function, numerics: Numerics, weights: ConstantPool, origin: str
) -> "Tape | None":
    if not (weights.for_kernels and is_compiled(function)):
        return None
    from coremill.engines.interpreter.taping import record

    with weights.lock:
        return record(simplified(function, numerics.rounds), ShortcutBinder(numerics, weights), origin)


class _Interpreted(Executable):
    def __init__(
        self, function: mil.Function, numerics: Numerics, weights: ConstantPool, origin: str
    ) -> None:
        self.function = function
        self._numerics = numerics
        self._weights = weights
        self._origin = origin
        self._schedules: dict[bool, Schedule] = {}
        self._tape = once(partial(_recorded, function, numerics, weights, origin))

    def _scheduled(self, is_observed: bool) -> Schedule:
        if is_observed not in self._schedules:
            with self._weights.lock:
                if is_observed not in self._schedules:
                    function = self.function
                    if not is_observed:
                        function = simplified(function, self._numerics.rounds)
                    schedule = make_schedule(function, self._numerics, self._weights, self._origin)
                    self._schedules[is_observed] = schedule
        return self._schedules[is_observed]

    def make_state(self) -> State:
        return ArrayState(self.function.states)

    @cached_property
    def rows_cost_time(self) -> bool:
        return is_large(self.function)

    def narrowed(self, shapes: Mapping[str, Shape]) -> Executable | None:
        function = narrowed(self.function, shapes)
        return _Interpreted(function, self._numerics, self._weights, self._origin) if function else None

    def _buffers(self, state: State | None) -> list[Array]:
        if not self.function.states:
            return []
        if not isinstance(state, ArrayState):
            raise missing_state(self.function)
        return [state.buffer_for(declared) for declared in self.function.states]

    def run(
        self, inputs: Mapping[str, ArrayLike], state: State | None = None, observer: Observer | None = None
    ) -> dict[str, Array]:
        function = self.function
        arguments = [*declared_inputs(function, inputs).values(), *self._buffers(state)]
        if observer is None and (tape := self._tape()) and tape.takes(arguments):
            results = tape.play(arguments)
        else:
            with np.errstate(all="ignore"), single_threaded_blas:
                results = self._scheduled(observer is not None).run(arguments, observer)
        return {
            port.name: np.array(result, working_dtype(port.type.dtype), order="C", ndmin=1)
            for port, result in zip(function.outputs, results, strict=True)
        }


class Interpreter(Engine):
    """The engine that runs programs with numpy and compiled kernels, under given numerics."""

    def __init__(self, name: str, numerics: Numerics) -> None:
        self.name = name
        self._numerics = numerics
        self._models: dict[Path, tuple[mil.Program, ConstantPool]] = {}
        self._loading = threading.Lock()

    def load(self, path: Path, function_name: str | None) -> Executable:
        """Load one function of a model. A model's functions share its weights."""
        key = path.resolve()
        with self._loading:
            if key not in self._models:
                self._models[key] = read_program(path), ConstantPool(self._numerics.rounds)
        program, weights = self._models[key]
        function = pick_function(program, function_name, path)
        require_runnable(function, str(path))
        return _Interpreted(function, self._numerics, weights, str(path))

    def prepare(self, function: mil.Function, kernels: bool = True) -> Executable:
        """Load a function that is only in memory. Its weights are read at the first run, and kept.

        Without `kernels` it runs on numpy alone, whose BLAS is faster for fp32 weights and hundreds of tokens.
        """
        require_runnable(function, "The program")
        weights = ConstantPool(self._numerics.rounds, kernels)
        return _Interpreted(function, self._numerics, weights, "The program")
