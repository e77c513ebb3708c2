"""A whole function as a list of jobs over planned memory, played by one call into machine code.

A token of a small decoder is some 1,500 ops. Between two products the weights have swept the caches, and each
numpy call then costs microseconds, during which the other cores wait.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coremill.engines.interpreter.kernels import vectors
from coremill.engines.interpreter.kernels.jit import Routine
from coremill.engines.interpreter.kernels.pool import ENTRY_WORDS, shared_pool
from coremill.engines.interpreter.schedule import Schedule
from coremill.formats.tensors import Array, Shape

_ABSOLUTE, _WORDS, _ARENA, _FIRST_ARGUMENT = range(4)  # what an address may count from


@dataclass(eq=False)
class Allocation:
    """A block of floats: one of the call's arguments, a constant, or a part of the arena that is placed last."""

    base: int
    start: int = 0  # bytes
    size: int = 0
    first_use: int = 0
    last_use: float = 0


@dataclass(frozen=True, slots=True)
class View:
    """A strided view of memory. `offset` and `strides` count floats, and it moves `per_index` with the call's index."""

    memory: Allocation
    shape: Shape
    strides: Shape
    offset: int = 0
    per_index: int = 0

    @staticmethod
    def dense(memory: Allocation, shape: Shape, offset: int = 0) -> View:
        """Return a contiguous view."""
        return View(memory, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    @property
    def is_dense(self) -> bool:
        """Whether the view is contiguous."""
        expected = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    def transposed(self, order: Sequence[int]) -> View:
        """Return the view with its axes permuted."""
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def swapped(self) -> View:
        """Return the view with its last two axes exchanged."""
        return self.transposed((*range(len(self.shape) - 2), -1, -2))

    def sliced(self, index: Sequence[slice | int]) -> View:
        """Return a slice of the view."""
        shape = []
        strides = []
        offset = self.offset
        for part, size, stride in zip(index, self.shape, self.strides, strict=True):
            taken = range(size)[part]
            offset += (taken if isinstance(taken, int) else taken.start) * stride
            if not isinstance(taken, int):
                shape.append(len(taken))
                strides.append(taken.step * stride)
        return View(self.memory, tuple(shape), tuple(strides), offset)

    def reshaped(self, shape: Shape) -> View | None:
        """Return the view in another shape of the same size, or None if values would have to move."""
        runs = merged_axes([self])
        strides = []
        left = 1
        for size in shape:
            if left == 1 and size > 1:
                left, (stride,) = runs.pop(0)
            if left % size:
                return None
            left //= size
            strides.append(stride * left if size > 1 else 0)
        return View(self.memory, shape, tuple(strides), self.offset)

    def broadcast(self, shape: Shape) -> View:
        """Return the view broadcast to `shape`."""
        if shape == self.shape:
            return self
        own = (stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(own))


def merged_axes(views: Sequence[View]) -> list[tuple[int, list[int]]]:
    """Return the size of each axis and each view's stride on it, with as few axes as the views allow."""
    axes: list[tuple[int, list[int]]] = []
    for size, *strides in zip(views[0].shape, *(view.strides for view in views), strict=True):
        if size > 1 and axes and axes[-1][1] == [stride * size for stride in strides]:
            axes[-1] = axes[-1][0] * size, strides
        elif size > 1:
            axes.append((size, strides))
    return axes


Word = int | View | list[int | View]  # a view stands for its address, and a list for that of a descriptor


@dataclass(frozen=True)
class Tape:
    """A recorded function. It holds nothing of any one call, so threads can share it."""

    words: Array
    entries: int
    places: Array  # of the words that are addresses,
    bases: Array  # what each counts from,
    per_index: Array  # and how far it moves with the index
    arena_bytes: int
    outputs: list[View]
    index_argument: int | None  # a function may take one integer, which says where it writes to its states
    last_index: float
    kept: list[Any]  # whatever the words point into
    look_ups: Schedule | None = None  # it runs first, and its results are more arguments

    def _index(self, arguments: Sequence[Array]) -> int:
        return 0 if self.index_argument is None else int(arguments[self.index_argument].item())

    def takes(self, arguments: Sequence[Array]) -> bool:
        """Return whether the call's write index is within the states."""
        return 0 <= self._index(arguments) <= self.last_index

    def play(self, arguments: Sequence[Array]) -> list[Array]:
        """Run the tape on the inputs, in their declared types and shapes, followed by the states' own buffers."""
        if self.look_ups:
            arguments = [*arguments, *self.look_ups.run(arguments, None)]
        arrays = [
            vectors.widen(a) if a.dtype == np.float16 else np.require(a, None, ["C", "A"]) for a in arguments
        ]
        words, arena = self.words.copy(), vectors.aligned_empty((self.arena_bytes,), np.uint8)
        bases = np.array([0, words.ctypes.data, arena.ctypes.data, *(each.ctypes.data for each in arrays)])
        words[self.places] += bases[self.bases] + self.per_index * self._index(arguments)
        shared_pool().play(words, self.entries)
        return [np.ndarray(view.shape, np.float32, arena, view.memory.start) for view in self.outputs]


class TapeWriter:
    """Collects a tape's jobs, and plans its memory."""

    def __init__(self) -> None:
        self.kept: list[Any] = []
        self._entries: list[list[Word]] = []
        self._arena: list[Allocation] = []

    def argument(self, number: int, shape: Shape) -> View:
        """Return a view of one of the call's arguments."""
        return View.dense(Allocation(_FIRST_ARGUMENT + number), shape)

    def constant(self, values: Array) -> View:
        """Return a view of a constant, which the tape keeps alive."""
        dense = np.require(values, np.float32, ["C", "A"])
        self.kept.append(dense)
        return View.dense(Allocation(_ABSOLUTE, dense.ctypes.data), values.shape)

    def new(self, shape: Shape) -> View:
        """Return a view of new memory in the arena."""
        size = -(-4 * math.prod(shape) // vectors.LINE_BYTES) * vectors.LINE_BYTES
        self._arena.append(Allocation(_ARENA, size=size, first_use=len(self._entries)))
        return View.dense(self._arena[-1], shape)

    def add(
        self, routine: Routine | int, units: int, piece: int, *arguments: Word, following: int = 0
    ) -> None:
        """Append a job for the pool: `routine(*arguments, first, last)` over `units`, `piece` at a time."""
        for argument in arguments:
            for word in argument if isinstance(argument, list) else (argument,):
                if isinstance(word, View):
                    word.memory.last_use = len(self._entries)
        address = routine if isinstance(routine, int) else routine.address
        self._entries.append([address, units, piece, *arguments, *[0] * (4 - len(arguments)), following])

    def _place(self) -> int:
        """Place the blocks in the arena, and return its size. A block reuses the latest freed one of its size."""
        ending = defaultdict[float, list[Allocation]](list)
        free = defaultdict[int, list[int]](list)
        total = done = 0
        for memory in self._arena:
            for entry in range(done, memory.first_use):
                for ended in ending.pop(entry, ()):
                    free[ended.size].append(ended.start)
            done = memory.first_use
            if free[memory.size]:
                memory.start = free[memory.size].pop()
            else:
                memory.start, total = total, total + memory.size
            ending[max(memory.last_use, memory.first_use)].append(memory)
        return total

    def finish(self, outputs: list[View], index_argument: int | None, last_index: float) -> Tape:
        """Return the tape. Each of `outputs` must be a view as `new` gave it."""
        for view in outputs:
            view.memory.last_use = math.inf
        arena_bytes, moved = self._place(), []
        words: list[Any] = [word for entry in self._entries for word in entry]
        assert len(words) == ENTRY_WORDS * len(self._entries)
        for place, word in enumerate(words):  # descriptors go on the end, and are visited in their turn
            if isinstance(word, list):
                words[place] = 8 * len(words)
                words += word
                moved.append((place, _WORDS, 0))
            elif isinstance(word, View):
                words[place] = word.memory.start + 4 * word.offset
                moved.append((place, word.memory.base, 4 * word.per_index))
        places, bases, per_index = np.array(moved, np.int64).reshape(-1, 3).T.copy()
        return Tape(
            np.array(words, np.int64),
            len(self._entries),
            places,
            bases,
            per_index,
            arena_bytes,
            outputs,
            index_argument,
            last_index,
            self.kept,
        )
