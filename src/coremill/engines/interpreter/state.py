"""The interpreter's states."""

import mmap
from collections.abc import Iterable

import numpy as np

from coremill.engines.base import State
from coremill.engines.interpreter.numerics import working_dtype
from coremill.errors import CoremillError
from coremill.formats import mil
from coremill.formats.tensors import Array


def _zeros(type: mil.TensorType) -> Array:
    """Small pages that are made on first write, so that the empty part of a cache costs no memory."""
    dtype = working_dtype(type.dtype)
    pages = mmap.mmap(-1, max(1, type.size * dtype.itemsize), flags=mmap.MAP_PRIVATE)
    if (advice := getattr(mmap, "MADV_NOHUGEPAGE", None)) is not None:
        pages.madvise(advice)
    return np.frombuffer(pages, dtype, type.size).reshape(type.static_shape)


class ArrayState(State):
    def __init__(self, declared: Iterable[mil.Variable]) -> None:
        self._types = {state.name: state.type for state in declared}
        self._buffers = {name: _zeros(type) for name, type in self._types.items()}

    def _buffer(self, name: str) -> Array:
        if name not in self._buffers:
            raise CoremillError(
                f"This state holds no {name!r}, only: {', '.join(self._buffers) or 'nothing'}. "
                "Make it with a function that declares that name."
            )
        return self._buffers[name]

    def buffer_for(self, declared: mil.Variable) -> Array:
        buffer = self._buffer(declared.name)
        if self._types[declared.name] != declared.type:
            raise CoremillError(
                f"State {declared.name!r} is declared as {declared.type}, but the one given is "
                f"{self._types[declared.name]}. Make it with this function's make_state()."
            )
        return buffer

    def read_state(self, name: str) -> Array:
        return self._buffer(name).copy()

    def write_state(self, name: str, value: Array) -> None:
        buffer, type = self._buffer(name), self._types[name]
        if np.shape(value) != buffer.shape:
            raise CoremillError(
                f"State {name!r} is declared as {type}, but was given shape {list(np.shape(value))}."
            )
        with np.errstate(over="ignore"):
            buffer[...] = np.asarray(value).astype(type.dtype.numpy)
