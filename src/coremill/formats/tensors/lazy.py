"""A tensor that is read a few rows at a time, so that no weight is ever held whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

BLOCK_VALUES = 1 << 18  # a block and its temporaries stay in the CPU's cache


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose `read_rows(start, stop)` reads a range of its first axis. Equal names mean equal values."""

    name: str
    shape: Shape
    read_rows: Callable[[int, int], Array]
    _picked: tuple[int, Array] | None = field(default=None, kw_only=True, compare=False)
    _is_changed: bool = field(default=False, kw_only=True)

    @property
    def origin(self) -> tuple[int, Array] | None:
        """The row count of the checkpoint's tensor, and which of its rows this holds. None if the values were
        changed.
        """
        return None if self._is_changed else self._picked or (self.shape[0], np.arange(self.shape[0]))

    def _selection(self, name: str, rows: Array, read_rows: Callable[[int, int], Array]) -> LazyTensor:
        origin = self.origin
        picked = (origin[0], origin[1][rows]) if origin else None
        shape = (len(rows), *self.shape[1:])
        return LazyTensor(name, shape, read_rows, _picked=picked, _is_changed=not picked)

    @staticmethod
    def of(name: str, values: Array) -> LazyTensor:
        """Wrap an array that is already in memory."""
        rows = np.atleast_1d(values)
        return LazyTensor(name, rows.shape, lambda start, stop: rows[start:stop])

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def read(self) -> Array:
        """Read the whole tensor."""
        return self.read_rows(0, self.shape[0])

    def floats(self) -> Array:
        """Read the whole tensor as float32."""
        return self.read().astype(np.float32)

    def blocks(self) -> Iterator[Array]:
        """Yield consecutive blocks of rows, each small enough for the CPU's cache."""
        step = max(1, BLOCK_VALUES // max(1, math.prod(self.shape[1:])))
        for start in range(0, self.shape[0], step):
            yield self.read_rows(start, min(start + step, self.shape[0]))

    def take(self, indices: Array) -> Array:
        """Read the rows at `indices` as float32, each distinct row once."""
        distinct, places = np.unique(indices, return_inverse=True)
        rows = np.empty((len(distinct), *self.shape[1:]), np.float32)
        for place, index in enumerate(distinct.tolist()):
            rows[place] = self.read_rows(index, index + 1)[0]
        return rows[places]

    def rows(self, first: int, last: int) -> LazyTensor:
        """Return the lazy slice `[first:last]`."""
        if (first, last) == (0, self.shape[0]):
            return self
        return self._selection(
            f"{self.name}[{first}:{last}]",
            np.arange(first, last),
            lambda start, stop: self.read_rows(first + start, first + stop),
        )

    def pick_rows(self, label: str, indices: Array) -> LazyTensor:
        """Return a lazy tensor of the rows at `indices`, in that order."""
        name = f"{self.name}[{label}]"
        return self._selection(name, indices, lambda start, stop: self.take(indices[start:stop]))

    def map(self, label: str, change: Callable[[Array], Array], row_shape: Shape | None = None) -> LazyTensor:
        """Apply `change`, which must treat each row alone, to float32 rows as they are read."""
        return LazyTensor(
            f"{self.name}{label}",
            self.shape if row_shape is None else (self.shape[0], *row_shape),
            lambda start, stop: change(self.read_rows(start, stop).astype(np.float32)),
            _is_changed=True,
        )

    def scaled(self, factor: float) -> LazyTensor:
        """Return the tensor times `factor`."""
        return self if factor == 1 else self.map(f"*{factor:g}", lambda rows: rows * np.float32(factor))

    def with_row_shape(self, *row_shape: int) -> LazyTensor:
        """Return the tensor with each row reshaped."""
        return replace(
            self,
            shape=(self.shape[0], *row_shape),
            read_rows=lambda start, stop: self.read_rows(start, stop).reshape(stop - start, *row_shape),
        )
