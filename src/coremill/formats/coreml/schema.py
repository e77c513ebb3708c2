"""Apple's protobuf message classes, without importing the rest of coremltools.

`import coremltools` also imports torch when it is installed, which costs seconds and hundreds of MiB.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from coremill.errors import CoremillError
from coremill.utils.threads import once

_ALIAS = "_coremill_coreml_proto"

# The element types that a model's inputs and outputs can have, as FeatureTypes.proto names them.
FEATURE_TYPES = {"fp16": "FLOAT16", "fp32": "FLOAT32", "fp64": "DOUBLE", "int32": "INT32", "int8": "INT8"}


@once
def messages(module: str) -> Any:
    """Import one generated protobuf module: `Model`, `MIL` or `FeatureTypes`."""
    if _ALIAS not in sys.modules:
        spec = importlib.util.find_spec("coremltools")
        if spec is None or spec.origin is None:
            raise CoremillError("coremltools is not installed. Run `pip install coremltools`.")
        package = ModuleType(_ALIAS)
        package.__path__ = [str(Path(spec.origin).parent / "proto")]
        sys.modules[_ALIAS] = package
    return importlib.import_module(f"{_ALIAS}.{module}_pb2")
