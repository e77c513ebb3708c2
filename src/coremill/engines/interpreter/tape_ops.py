"""Tensor ops on views of memory, each written to a tape as jobs for the kernels.

The kernels check nothing, so each shape is worked out here. An op that they cannot run raises `UnsuitedError`.
"""

import math
from collections.abc import Sequence

from coremill.engines.interpreter.kernels import masked_attention, strided
from coremill.engines.interpreter.kernels.attention import LANES, Product, softmax_routine
from coremill.engines.interpreter.kernels.jit import Routine
from coremill.engines.interpreter.kernels.matrix import FEW_TOKENS, LEAST_TILE_TOKENS, PackedMatrix, Tile
from coremill.engines.interpreter.kernels.norms import Norm
from coremill.engines.interpreter.kernels.pool import shared_pool
from coremill.engines.interpreter.tape import Allocation, TapeWriter, View, Word, merged_axes
from coremill.formats.tensors import Shape

_WORTH_SHARING = 1 << 14  # values in one op, or products


class UnsuitedError(Exception):
    """The kernels cannot run an op, so its function runs from a schedule instead."""


def require(condition: object) -> None:
    """Raise `UnsuitedError` unless `condition` holds."""
    if not condition:
        raise UnsuitedError


def _memory_order(view: View) -> list[int]:
    """Return a view's axes from the slowest to the fastest."""
    return sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])


def _undoing(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class TapeOps(TapeWriter):
    """A tape writer with tensor ops, each of which returns a view of its result."""

    def __init__(self) -> None:
        super().__init__()
        self.states: set[Allocation] = set()
        self._copies: dict[View, View] = {}

    def _share(self, routine: Routine, units: int, work: int, *arguments: Word) -> None:
        piece = units if work < _WORTH_SHARING else max(1, units // (4 * shared_pool().size))
        self.add(routine, units, piece, *arguments)

    def new_like(self, shape: Shape, operands: Sequence[View]) -> View:
        """Return new memory for a result. A last axis of a few tokens fills no vector, so it stays where it lies."""
        for view in operands:
            if len(view.shape) == len(shape) and 1 < view.shape[-1] <= FEW_TOKENS and view.strides[-1] > 1:
                order = _memory_order(view)
                return self.new(tuple(shape[axis] for axis in order)).transposed(_undoing(order))
        return self.new(shape)

    def dense(self, view: View) -> View:
        """Return a contiguous view, copying if need be. Ops share a copy, unless it is of a state, which may change."""
        if view.is_dense:
            return view
        if view not in self._copies or view.memory in self.states:
            self._copies[view] = self.apply("copy", self.new(view.shape), view)
        return self._copies[view]

    def reshaped(self, view: View, shape: Shape) -> View:
        """Reshape a view, copying it if need be."""
        require(math.prod(shape) == math.prod(view.shape))
        return view.reshaped(shape) or self.reshaped(self.dense(view), shape)

    def apply(self, formula: str, target: View, *operands: View, smallest: float | None = None) -> View:
        """Write an elementwise op into `target`. `formula` and `smallest` are as `strided.elementwise` takes them."""
        views = [target, *(operand.broadcast(target.shape) for operand in operands)]
        if not target.is_dense:
            views = [view.transposed(_memory_order(target)) for view in views]
        axes, size = merged_axes(views), math.prod(target.shape)
        if not axes or axes[-1][1][0] != 1:
            axes.append((1, [1] * len(views)))
        steps = tuple(stride if stride in (0, 1) else None for stride in axes[-1][1][1:])
        if None in steps and formula != "copy" and not all(operand.is_dense for operand in operands):
            return self.apply(formula, target, *map(self.dense, operands), smallest=smallest)
        if size >= _WORTH_SHARING and len(axes) < strided.RANK - 1:  # so that there are units to share
            length, strides = axes[0]
            parts = math.gcd(axes[0][0], 8)
            part = length // parts
            axes[:1] = [(parts, [stride * part for stride in strides]), (part, strides)]
            axes[1:1] = [(1, [0] * len(views))] * (strided.RANK - len(axes))
        require(len(axes) <= strided.RANK)
        axes[:0] = [(1, [0] * len(views))] * (strided.RANK - len(axes))
        descriptor: list[int | View] = [length for length, _ in axes]
        for number, view in enumerate(views):
            descriptor += [view, *(4 * strides[number] for _, strides in axes)]
        self._share(strided.elementwise(formula, smallest, steps), axes[0][0] * axes[1][0], size, descriptor)
        return target

    def layer_norm(self, x: View, axis: int, epsilon: float) -> View:
        """Normalise along `axis`, with no gain."""
        if not (norm := Norm.of(x.shape, axis, epsilon)):
            order = sorted(range(len(x.shape)), key=lambda each: each == axis % len(x.shape))
            require(order[-1] != len(order) - 1)
            return self.layer_norm(x.transposed(order), -1, epsilon).transposed(_undoing(order))
        x, result = self.dense(x), self.new(x.shape)
        self._share(norm.routine, norm.units, math.prod(x.shape), 0, x, result)
        return result

    def softmax(self, x: View) -> View:
        """Take the softmax over the last axis."""
        require(x.shape[-1] >= LANES)
        x, result, size = self.dense(x), self.new(x.shape), math.prod(x.shape)
        self._share(softmax_routine(x.shape[-1]), size // x.shape[-1], size, 0, x, result)
        return result

    def times_weight(self, matrix: PackedMatrix, x: View) -> View:
        """Multiply a weight by [columns, tokens], giving [rows, tokens]. The tokens may have any shape."""
        tokens = math.prod(x.shape[1:])
        require(x.shape[0] == matrix.columns and (tokens <= FEW_TOKENS or tokens % LEAST_TILE_TOKENS == 0))
        if tokens <= FEW_TOKENS:
            order, count = (*range(1, len(x.shape)), 0), matrix.rows
            given = self.dense(x.transposed(order))
            result = self.new((*x.shape[1:], matrix.rows)).transposed(_undoing(order))
        else:
            count = -(-tokens // Tile.of(tokens).tokens)  # of panels
            given = self.dense(
                self.reshaped(x, (matrix.columns, count, tokens // count)).transposed((1, 0, 2))
            )
            result = self.new((matrix.rows, *x.shape[1:]))
        _, routine, rows, piece, descriptor, following = matrix.job_for(tokens).tolist()
        self.kept.append(matrix)
        self.add(routine, rows, piece, descriptor, given, result, count, following=following)
        return result

    def matmul(self, x: View, y: View, transposed: bool) -> View:
        """Multiply two activations. With `transposed`, `y`'s last two axes are swapped."""
        if transposed and y.shape[-2] == 1 < x.shape[-2]:  # as in pooling; the kernels want many columns
            return self.matmul(y, x, transposed).swapped()
        if not (product := Product.of(x.shape, y.shape, transposed)):
            raise UnsuitedError
        x = self.dense(x)
        y = self.dense(y.swapped() if product.turns_right else y)
        result = self.new(product.result)
        self._share(product.routine, product.units, math.prod(y.shape) * x.shape[-2], 0, x, result, y)
        return result

    def attention(self, q: View, k: View, v: View, mask: View) -> View:
        """Compute masked attention, giving [heads, queries, the width of `v`]."""
        q, k, v = (self.reshaped(each, (1, *each.shape)[-3:]) for each in (q, k, v))
        heads, rows, width = q.shape
        count, value_width = v.shape[1:]
        mask_rows = mask.shape[-2]
        require(k.shape == (heads, count, width) and v.shape[0] == heads)
        require(mask.shape[-1] == count <= masked_attention.MOST_KEYS and rows % mask_rows == 0)
        require(count % LANES == width % LANES == value_width % LANES == 0)
        tile = masked_attention.QUERY_TILE if mask_rows % masked_attention.QUERY_TILE == 0 else 1
        mask = self.dense(self.reshaped(mask, (mask_rows // tile, tile, count)).swapped())
        if tile == 1:
            k, v = (each if each.strides[-1] == 1 else self.dense(each) for each in (k, v))
        descriptor: list[int | View] = [rows, count, mask_rows, mask]
        for each in (k, v):
            descriptor += [each, *(4 * stride for stride in each.strides)]
        q, result = self.dense(q), self.new((heads, rows, value_width))
        routine = masked_attention.routine(tile > 1, width, value_width)
        self._share(routine, heads * rows // tile, math.prod(k.shape) * rows, descriptor, q, result)
        return result
