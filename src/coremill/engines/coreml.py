"""The `coreml` engine: Apple's runtime, through coremltools. It has not yet been run on a Mac."""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from coremill.engines import apple
from coremill.engines.base import Engine, Executable, Observer, State, pick_function
from coremill.engines.compiling import loadable
from coremill.engines.ports import declared_inputs, missing_state
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats import mil
from coremill.formats.coreml.reader import read_program
from coremill.formats.mil.views import PRODUCTS, is_half
from coremill.formats.tensors import Array, Shape


@contextmanager
def _asking_core_ml(action: str) -> Iterator[None]:
    try:
        yield
    except CoremillError:
        raise
    except Exception as error:  # coremltools raises plain Exception too
        raise CoremillError(
            f"Core ML could not {action}: {error}\nRun `doctor()`, or use the engine portable."
        ) from error


def _exchanged(value: ArrayLike) -> Array:
    """Return a dense copy, as Core ML may reuse the arrays that it returns."""
    array = np.asarray(value)
    return np.array(array, np.float32 if array.dtype.kind == "f" else None, order="C", ndmin=1)


_Form = tuple[Shape, bool]  # and whether it holds floats
_spare_buffers: dict[_Form, list[Array]] = defaultdict(list)


def _hand_back(buffers: dict[tuple[str, _Form], Array]) -> None:
    for (_, form), buffer in buffers.items():
        _spare_buffers[form].append(buffer)


class _InputBuffers:
    """One array for each input and shape, which is never freed: when its model goes, the next one gets it.

    Core ML lets go of its inputs some time after a call, on its own thread and without the GIL. If that frees an
    array, Python's heap is corrupted. They are not fp16, of which coremltools would pass a temporary copy.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, _Form], Array] = {}
        weakref.finalize(self, _hand_back, self._buffers)

    def holding(self, name: str, value: Array) -> Array:
        shape = value.shape or (1,)
        is_float = value.dtype.kind == "f"
        form = (shape, is_float)
        if (name, form) not in self._buffers:
            try:
                self._buffers[name, form] = _spare_buffers[form].pop()
            except IndexError:
                self._buffers[name, form] = made = np.empty(shape, np.float32 if is_float else np.int32)
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))  # it outlasts Python's own shutdown too
        buffer = self._buffers[name, form]
        np.copyto(buffer, value, "unsafe")
        return buffer


class _CoreMLState(State):
    def __init__(self, native: Any) -> None:
        self.native = native

    def read_state(self, name: str) -> Array:
        with _asking_core_ml(f"read the state {name!r}"):
            return _exchanged(self.native.read_state(name))

    def write_state(self, name: str, value: Array) -> None:
        with _asking_core_ml(f"write the state {name!r}"):
            self.native.write_state(name, np.ascontiguousarray(value, np.float32))


class _Loaded(Executable):
    def __init__(self, function: mil.Function, model: Any, path: Path) -> None:
        self.function = function
        self._model = model
        self._path = path
        self._predicting = threading.Lock()
        self._inputs = _InputBuffers()

    def make_state(self) -> State:
        with _asking_core_ml(f"make a state for {self._path}"):
            return _CoreMLState(self._model.make_state() if self.function.states else None)

    def run(
        self, inputs: Mapping[str, ArrayLike], state: State | None = None, observer: Observer | None = None
    ) -> dict[str, Array]:
        function = self.function
        if observer is not None:
            raise UnsupportedError(
                "Core ML shows no intermediate values. Use the engine portable, fp16 or ane-sim."
            )
        native = state.native if function.states and isinstance(state, _CoreMLState) else None
        if function.states and native is None:
            raise missing_state(function)
        declared = declared_inputs(function, inputs)
        with self._predicting, _asking_core_ml(f"run function {function.name!r} of {self._path}"):
            given = {
                name: inputs[name] if name in function.images else self._inputs.holding(name, value)
                for name, value in declared.items()
            }
            outputs = self._model.predict(given, native)
            return {name: _exchanged(v) if isinstance(v, np.ndarray) else v for name, v in outputs.items()}


def _usual_units(function: mil.Function) -> str:
    """Return the default compute units. The GPU may lose a state's rows (S14), so only fp32 models get it."""
    return "cpu-and-ne" if all(is_half(op) for op in function.operations if op.type in PRODUCTS) else "all"


class CoreML(Engine):
    """The engine that runs models on Apple's Core ML."""

    name = "coreml"

    def __init__(self, compute_units: str | None) -> None:
        self._compute_units = compute_units
        self._programs: dict[Path, mil.Program] = {}

    def load(self, path: Path, function_name: str | None) -> Executable:
        """Compile a model if need be, and load one of its functions."""
        source = path.resolve()
        if source not in self._programs:
            self._programs[source] = read_program(path)
        program = self._programs[source]
        function = pick_function(program, function_name, path)
        if (version := apple.macos_version()) < function.opset.macos:
            raise CoremillError(
                f"{path} needs macOS {function.opset.macos}, and this is macOS {version}. "
                'Update it, or use `engine="portable"`.'
            )
        with _asking_core_ml(f"load {path}"):
            model = apple.import_coremltools().models.CompiledMLModel(
                str(loadable(path)),
                apple.compute_unit(self._compute_units or _usual_units(function)),
                # A compiled model may not say which is its default, and one with a lone function takes no name.
                function_name=function.name if len(program.functions) > 1 else None,
            )
        return _Loaded(function, model, path)
