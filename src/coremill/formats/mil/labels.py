"""What the names of coremill's ops say: `layer_3_conv_17` is in block 3, and `layer_3_output` ends it."""

import re

from coremill.formats.mil.program import Function, Operation

ROTATION = "rotation"  # the convs `rotation_0` and `rotation_1` turn the residual, where it is turned
_LAYER = re.compile(r"layer_(\d{1,4})_(output$)?")


def layer_of(operation: Operation) -> int | None:
    return int(match[1]) if (match := _LAYER.match(operation.name)) else None


def layer_ended_by(operation: Operation) -> int | None:
    return int(match[1]) if (match := _LAYER.match(operation.name)) and match[2] else None


def layers_in(function: Function) -> list[int]:
    """Empty for a program from another tool."""
    return [layer for layer in map(layer_ended_by, function.operations) if layer is not None]
