"""A stand-in for coremltools' native library, as awkward as the real one is reported to be.

coremltools' own Python runs on top of it, and the `fp16` engine under it. It shows nothing about Core ML itself.

- It keeps a call's inputs, and lets go of them later on another thread. It counts each array that this frees.
- It refuses symbolic links, and hands out the same output arrays on every call.
- COREMILL_STAND_IN is JSON: `darwin` (the kernel's release), `no_library`, and `faults`, by compute unit:
  `lose`, `misplace`, `crash`, `refuse`, `noise` or `no_plan`.
"""

import json
import os
import platform
import shutil
import signal
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

SETTINGS = "COREMILL_STAND_IN"
LIBRARY = "coremltools.libcoremlpython"
freed_without_the_gil = []
loads, compiles, releases = [], [], []


def settings():
    return json.loads(os.environ.get(SETTINGS) or "{}")


def _fault(units):
    return settings().get("faults", {}).get(units.lower().replace("_", "-"))


def _refuse_links(path):
    if any(each.is_symlink() for each in (Path(path), *Path(path).rglob("*"))):
        raise RuntimeError(f"Error compiling model: the file at {path} could not be opened")


def _let_go(held):
    while held:
        name, value = held.popitem()
        watched = weakref.ref(value)
        del value
        if watched() is None:
            freed_without_the_gil.append(name)


class Proxy:
    def __init__(self, path, units, function_name, hints, asset):
        from coremill.engines.select import select_engine

        _refuse_links(path)
        loads.append((Path(path), units, function_name))
        self._fault, self._outputs = _fault(units), {}
        if self._fault == "refuse":
            raise RuntimeError(
                f"Failed to build the model execution plan using '{path}/model.mil' with error code: -14."
            )
        self._executable = select_engine("fp16").load(Path(path), function_name or None)

    @staticmethod
    def compileModel(path):
        """The package under another name, as nothing here writes MIL as text."""
        _refuse_links(path)
        compiles.append(path)
        return str(shutil.copytree(path, tempfile.mkdtemp(suffix=".mlmodelc"), dirs_exist_ok=True))

    @staticmethod
    def get_compute_plan(path, units):
        """Convolutions on the unit's own device, and the rest on the CPU."""
        from coremltools.models import compute_device

        from coremill.formats.coreml.reader import read_program

        _refuse_links(path)
        if _fault(units) == "no_plan":
            os.kill(os.getpid(), signal.SIGKILL)
        own = {"CPU_ONLY": "CPU", "CPU_AND_GPU": "GPU"}.get(units, "NeuralEngine")

        def usage(op):
            kind = getattr(
                compute_device, f"ML{own if op.operator_name == 'ios18.conv' else 'CPU'}ComputeDevice"
            )
            return SimpleNamespace(preferred_compute_device=object.__new__(kind))

        def block(function):
            ops = [SimpleNamespace(operator_name=f"ios18.{op.type}", blocks=[]) for op in function.operations]
            return SimpleNamespace(block=SimpleNamespace(operations=ops))

        functions = {name: block(each) for name, each in read_program(Path(path)).functions.items()}
        return SimpleNamespace(
            model_structure=SimpleNamespace(program=SimpleNamespace(functions=functions)),
            get_compute_device_usage_for_mlprogram_operation=usage,
        )

    def newState(self):
        return self._executable.make_state()

    def _misbehave(self, inputs, state):
        if self._fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)  # which leaves no core file
        for declared in self._executable.function.states if self._fault == "lose" else ():
            state.write_state(declared.name, 0 * state.read_state(declared.name))
        if self._fault == "misplace" and self._executable.function.name == "prefill":
            inputs.update({name: 0 * inputs[name] for name in inputs.keys() & {"write_index", "current_pos"}})

    def predict(self, data, state):
        import numpy as np

        arrays = {name: value for name, value in data.items() if isinstance(value, np.ndarray)}
        assert all(v.ndim and v.dtype in (np.float32, np.int32) for v in arrays.values())
        self._misbehave(inputs := dict(data), state)
        for name, value in self._executable.run(inputs, state).items():
            kept = self._outputs.setdefault((name, value.shape), value)
            kept[...] = value * 1.5 if self._fault == "noise" else value
            inputs[name] = kept
        releases.append(timer := threading.Timer(0.05, _let_go, [arrays]))
        timer.daemon = True
        timer.start()
        return {port.name: inputs[port.name] for port in self._executable.function.outputs}


def _for_coremill(real, pretended):
    """Other libraries must go on seeing the truth, as they choose their own native code by it."""

    def answer():
        return pretended() if sys._getframe(1).f_globals["__name__"].startswith("coremill.") else real()

    return answer


def install(set_attribute=setattr, set_item=dict.__setitem__):
    set_attribute(platform, "system", _for_coremill(platform.system, lambda: "Darwin"))
    set_attribute(
        platform, "release", _for_coremill(platform.release, lambda: settings().get("darwin", "24.1.0"))
    )

    def adapt_coremltools():
        for name, attribute, value in (
            ("_compiled_model", "_MLModelProxy", Proxy),
            ("_compiled_model", "_macos_version", lambda: (15, 1)),
            ("compute_plan", "_MLModelProxy", Proxy),
            ("utils", "_macos_version", lambda: (15, 1)),
        ):
            if hasattr(module := sys.modules.get(f"coremltools.models.{name}"), attribute):
                set_attribute(module, attribute, value)

    def from_library(name):
        if name != "_MLModelProxy":
            raise AttributeError(name)
        adapt_coremltools()  # it is being imported, or is in use
        return Proxy

    library = ModuleType(LIBRARY)
    library.__getattr__ = from_library
    set_item(sys.modules, LIBRARY, None if settings().get("no_library") else library)
    adapt_coremltools()
