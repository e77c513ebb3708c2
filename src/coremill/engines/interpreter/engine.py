"""The engines `portable`, `fp16` and `ane-sim`: a plan, and a loop over its steps."""

import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from coremill.engines.base import Engine, Executable, Observer, State, pick_function
from coremill.engines.interpreter.blas import single_threaded_blas
from coremill.engines.interpreter.constants import ConstantPool
from coremill.engines.interpreter.numerics import Numerics, working_dtype
from coremill.engines.interpreter.planning import is_compiled, make_schedule
from coremill.engines.interpreter.schedule import Schedule
from coremill.engines.interpreter.shortcuts import ShortcutBinder
from coremill.engines.interpreter.simplifying import simplified
from coremill.engines.interpreter.state import ArrayState
from coremill.engines.interpreter.validate import require_runnable
from coremill.engines.ports import declared_inputs, missing_state
from coremill.formats import mil
from coremill.formats.coreml.reader import read_program
from coremill.formats.tensors import Array
from coremill.utils.threads import once

if TYPE_CHECKING:
    from coremill.engines.interpreter.tape import Tape


def _recorded(
    function: mil.Function, numerics: Numerics, weights: ConstantPool, origin: str
) -> "Tape | None":
    if not is_compiled(function):
        return None
    from coremill.engines.interpreter.taping import record

    with weights.lock:
        return record(simplified(function, numerics.rounds), ShortcutBinder(numerics, weights), origin)


class _Interpreted(Executable):
    def __init__(
        self, function: mil.Function, numerics: Numerics, weights: ConstantPool, origin: str
    ) -> None:
        require_runnable(function, origin)
        self.function, self._numerics, self._weights, self._origin = function, numerics, weights, origin
        self._schedules: dict[bool, Schedule] = {}
        self._tape = once(partial(_recorded, function, numerics, weights, origin))

    def _scheduled(self, is_observed: bool) -> Schedule:
        if is_observed not in self._schedules:
            with self._weights.lock:
                if is_observed not in self._schedules:
                    function = (
                        self.function if is_observed else simplified(self.function, self._numerics.rounds)
                    )
                    self._schedules[is_observed] = make_schedule(
                        function, self._numerics, self._weights, self._origin
                    )
        return self._schedules[is_observed]

    def make_state(self) -> State:
        return ArrayState(self.function.states)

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
    def __init__(self, name: str, numerics: Numerics) -> None:
        self.name, self._numerics = name, numerics
        self._models: dict[Path, tuple[mil.Program, ConstantPool]] = {}
        self._loading = threading.Lock()

    def load(self, path: Path, function_name: str | None) -> Executable:
        key = path.resolve()
        with self._loading:
            if key not in self._models:
                self._models[key] = read_program(path), ConstantPool(self._numerics.rounds)
        program, weights = self._models[key]
        return _Interpreted(pick_function(program, function_name, path), self._numerics, weights, str(path))

    def prepare(self, function: mil.Function) -> Executable:
        """For a function that is only in memory. Its weights are read at the first run, and kept."""
        return _Interpreted(function, self._numerics, ConstantPool(self._numerics.rounds), "The program")
