"""One plain numpy function for each op. Importing a family enters its ops in the table."""

from coremill.engines.interpreter.ops import (  # noqa: F401
    activations,
    compression,
    convolution,
    elementwise,
    gathering,
    linear,
    normalization,
    recurrent,
    reductions,
    resizing,
    shaping,
    slicing,
)
from coremill.engines.interpreter.ops.table import OPS

__all__ = ["OPS"]
