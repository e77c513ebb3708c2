"""Make an engine from its name."""

import os

from coremill.engines import COMPUTE_UNITS, ENGINE_NAMES, apple
from coremill.engines.base import Engine
from coremill.engines.coreml import CoreML
from coremill.engines.interpreter.engine import Interpreter
from coremill.engines.interpreter.numerics import NEURAL_ENGINE, Numerics
from coremill.errors import CoremillError, warn

_DEFAULT = "COREMILL_ENGINE"  # the variable that says what `auto` means
_NUMERICS = {"portable": Numerics(), "fp16": Numerics(rounds=True), "ane-sim": NEURAL_ENGINE}


def select_engine(name: str = "auto", compute_units: str | None = None) -> Engine:
    """Return the engine `name`. For "auto", that is COREMILL_ENGINE's, or else Core ML where it can run."""
    if name not in ENGINE_NAMES:
        raise CoremillError(f"There is no engine {name!r}. Choose from: {', '.join(ENGINE_NAMES)}.")
    if compute_units not in (None, *COMPUTE_UNITS):
        raise CoremillError(f"{compute_units!r} is no compute unit. Choose from: {', '.join(COMPUTE_UNITS)}.")
    is_mac = apple.is_mac()
    is_named = name != "auto"
    if not is_named and (name := os.environ.get(_DEFAULT) or name) not in ENGINE_NAMES:
        raise CoremillError(f"{_DEFAULT} is {name!r}. Unset it, or choose from: {', '.join(ENGINE_NAMES)}.")
    if name == "auto":
        name = "coreml" if is_mac else "portable"
        if is_mac and (cause := apple.obstacle()):
            name = "portable"
            warn(f"Core ML is not used, so the portable engine runs on the CPU. {cause}")
    elif is_named and name != "coreml" and compute_units is not None:
        warn(f"Compute units apply only to the coreml engine, so {name} runs on the CPU.")
    if name != "coreml":
        return Interpreter(name, _NUMERICS[name])
    if not is_mac:
        raise CoremillError("The coreml engine needs macOS. Use the engine portable, fp16 or ane-sim.")
    apple.require_library()
    return CoreML(compute_units)


def portable_interpreter() -> Interpreter:
    """Return the `portable` engine, which can also run a function that is only in memory."""
    return Interpreter("portable", _NUMERICS["portable"])
