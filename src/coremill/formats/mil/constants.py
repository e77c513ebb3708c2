"""Constant tensors: in memory, mapped from a weight file, or made while they are written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from coremill.formats.mil.types import DataType, TensorType
from coremill.formats.tensors import Array
from coremill.formats.tensors.packing import pack_bits, unpack_bits


def to_storage(values: Array, dtype: DataType) -> Array:
    """Return `values` as the flat uint8 bytes that a file holds."""
    if dtype.is_packed:
        return pack_bits(values, dtype.bits)
    return np.ascontiguousarray(values, dtype.numpy).reshape(-1).view(np.uint8)


def from_storage(stored: Array, type: TensorType) -> Array:
    """Invert `to_storage`. The result is a view, unless the type is packed."""
    if not type.dtype.is_packed:
        return stored.view(type.dtype.numpy).reshape(type.static_shape)
    codes = unpack_bits(stored, type.dtype.bits, type.size).reshape(type.static_shape)
    return (codes << 4).view(np.int8) >> 4 if type.dtype is DataType.INT4 else codes


class Constant(ABC):
    """A constant tensor. It is compared by identity, so one that several functions hold is stored once."""

    type: TensorType

    @abstractmethod
    def array(self) -> Array:
        """Return the values as a numpy array, which must not be written to."""

    def storage(self) -> Iterable[Array]:
        """Return the stored bytes, in consecutive flat uint8 pieces."""
        return [to_storage(self.array(), self.type.dtype)]


class Immediate(Constant):
    """A constant that is held in memory."""

    def __init__(self, values: Array, dtype: DataType | None = None) -> None:
        self.type = TensorType(dtype or DataType.of(values.dtype), values.shape)
        self._values = values

    def array(self) -> Array:
        """Return the array itself."""
        return self._values


class Mapped(Constant):
    """A blob of a weight file. `stored` is its mapped bytes, and `offset` is where its record starts."""

    def __init__(self, type: TensorType, stored: Array, file: Path, offset: int) -> None:
        self.type = type
        self.stored = stored
        self.file = file
        self.offset = offset

    def array(self) -> Array:
        """Return the values, as a view of the file unless they are packed."""
        return from_storage(self.stored, self.type)

    def storage(self) -> Iterable[Array]:
        """Return the mapped bytes."""
        return [self.stored]


class Streamed(Constant):
    """A constant that is computed on demand. `produce` yields its stored bytes."""

    def __init__(self, type: TensorType, produce: Callable[[], Iterable[Array]]) -> None:
        self.type = type
        self._produce = produce

    def array(self) -> Array:
        """Compute all the values."""
        return from_storage(np.concatenate(list(self._produce())), self.type)

    def storage(self) -> Iterable[Array]:
        """Compute the stored bytes, a piece at a time."""
        return self._produce()
