"""Element types, tensor types and opsets."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from coremill.formats.tensors import Shape


class Opset(enum.IntEnum):
    """A MIL opset. Its value is the specification version of a model that uses it."""

    IOS15 = 6
    IOS16 = 7
    IOS17 = 8
    IOS18 = 9
    IOS26 = 10

    @property
    def proto_name(self) -> str:
        """The opset's name in the protobuf, such as `CoreML8`."""
        return f"CoreML{self.value - 1}"

    @property
    def macos(self) -> int:
        """The first macOS version that has the opset."""
        ios = int(self.name[3:])
        return ios if ios >= 26 else ios - 3

    @property
    def label(self) -> str:
        """The OS versions, such as "iOS 18 / macOS 15"."""
        return f"iOS {self.name[3:]} / macOS {self.macos}"


class DataType(enum.Enum):
    """An element type, whose value is its name in MIL text. Types narrower than a byte unpack to one byte."""

    bits: int
    numpy: np.dtype[Any]

    BOOL = "bool", 8, np.bool_
    STRING = "string", 0, np.str_
    FP16 = "fp16", 16, np.float16
    FP32 = "fp32", 32, np.float32
    FP64 = "fp64", 64, np.float64
    BF16 = "bf16", 16, ml_dtypes.bfloat16
    INT8 = "int8", 8, np.int8
    INT16 = "int16", 16, np.int16
    INT32 = "int32", 32, np.int32
    INT64 = "int64", 64, np.int64
    UINT8 = "uint8", 8, np.uint8
    UINT16 = "uint16", 16, np.uint16
    UINT32 = "uint32", 32, np.uint32
    UINT64 = "uint64", 64, np.uint64
    INT4 = "int4", 4, np.int8
    UINT1 = "uint1", 1, np.uint8
    UINT2 = "uint2", 2, np.uint8
    UINT3 = "uint3", 3, np.uint8
    UINT4 = "uint4", 4, np.uint8
    UINT6 = "uint6", 6, np.uint8

    def __new__(cls, text: str, bits: int = 0, scalar: Any = None) -> DataType:
        member = object.__new__(cls)
        member._value_ = text
        member.bits = bits
        member.numpy = np.dtype(scalar)
        return member

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DataType:
        """Return the type for a numpy dtype."""
        return DataType.STRING if dtype.kind == "U" else _BY_NUMPY[dtype]

    @property
    def text(self) -> str:
        """The name in MIL text, such as `fp16`."""
        return str(self.value)

    @property
    def is_float(self) -> bool:
        """Whether it is a floating-point type."""
        return self in (DataType.FP16, DataType.FP32, DataType.FP64, DataType.BF16)

    @property
    def is_packed(self) -> bool:
        """Whether it is narrower than a byte."""
        return 0 < self.bits < 8

    @property
    def proto_name(self) -> str:
        """The name in the protobuf, such as `FLOAT16`."""
        return self.name.replace("FP", "FLOAT").replace("BF", "BFLOAT")


_BY_NUMPY = {member.numpy: member for member in DataType if not member.is_packed}


@dataclass(frozen=True, slots=True)
class TensorType:
    """An element type and a shape. None marks a dimension, or a whole shape, that is known only at run time."""

    dtype: DataType
    shape: tuple[int | None, ...] | None

    @property
    def is_static(self) -> bool:
        """Whether every dimension is known."""
        return self.shape is not None and None not in self.shape

    @property
    def static_shape(self) -> Shape:
        """The shape, which must be static."""
        assert self.shape is not None and None not in self.shape, self
        return tuple(size or 0 for size in self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.static_shape)

    @property
    def byte_count(self) -> int:
        """The number of bytes when stored."""
        return (self.size * self.dtype.bits + 7) // 8

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if n is None else str(n) for n in self.shape)
        return f"{self.dtype.text} [{sizes}]"
