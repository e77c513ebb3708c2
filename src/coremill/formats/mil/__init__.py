"""An ML Program in memory. Every reader produces it, and the writer and the engines consume it."""

from coremill.formats.mil.constants import Constant, Immediate, Mapped, Streamed
from coremill.formats.mil.program import Argument, Block, Flexibility, Function, Operation, Program, Variable
from coremill.formats.mil.types import DataType, Opset, TensorType

__all__ = [
    "Argument",
    "Block",
    "Constant",
    "DataType",
    "Flexibility",
    "Function",
    "Immediate",
    "Mapped",
    "Operation",
    "Opset",
    "Program",
    "Streamed",
    "TensorType",
    "Variable",
]
