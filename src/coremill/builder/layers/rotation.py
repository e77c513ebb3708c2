"""Rotate the residual stream by an orthogonal matrix Q, which spreads its outliers over all channels (QuaRot).

An RMS norm without its gain commutes with Q. So each gain and Q are folded into the weights, and the function stays
the same. Q is applied before the first layer and undone after the last, so embeddings and heads are left as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from coremill.builder.graph import Tensor
from coremill.builder.layers.linear import Linear
from coremill.formats.mil.views import ROTATION
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array, LazyTensor


@dataclass(frozen=True, eq=False)
class ResidualRotation:
    """The rotation Q. It is the Kronecker product of two small factors, so that it takes only kilobytes."""

    name: str
    factors: tuple[Array, Array]

    @staticmethod
    def of(hidden_size: int) -> ResidualRotation:
        """Make the seeded random rotation for a hidden size."""
        side = max(n for n in range(1, math.isqrt(hidden_size) + 1) if hidden_size % n == 0)
        random = np.random.default_rng(0)
        first, second = (np.linalg.qr(random.standard_normal((n, n)))[0] for n in (side, hidden_size // side))
        return ResidualRotation(ROTATION, (first.astype(np.float32), second.astype(np.float32)))

    @property
    def inverse(self) -> ResidualRotation:
        """The rotation that undoes this one."""
        return ResidualRotation("inverse", (self.factors[1].T, self.factors[0].T))

    def times(self, columns: Array) -> Array:
        """Return Q times a matrix of [hidden_size, n]."""
        first, second = self.factors
        grid = (first @ columns.reshape(len(first), -1)).reshape(len(first), len(second), -1)
        return np.asarray(second @ grid.swapaxes(0, 1).reshape(len(second), -1)).reshape(columns.shape)

    def around(self, square: Array) -> Array:
        """Return Q @ square @ Q.T, for a symmetric matrix."""
        return self.times(self.times(square).T)

    def __call__(self, residual: Tensor) -> Tensor:
        graph = residual.graph
        x = graph.forms.before_conv(residual)
        shape = x.shape
        x = x.reshape(1, len(self.factors[0]), -1, shape[3])
        for number, factor in enumerate(self.factors):
            name = f"{self.name}_{number}"
            if number:
                x = x.transpose(0, 2, 1, 3)
            x = x.pointwise(LazyTensor.of(name, factor), None, Part.EXACT)
            graph.label(x, name)
        return graph.forms.after_conv(x.reshape(*shape))

    def reading(self, gain: Callable[[], Array], linear: Linear) -> Linear:
        """Fold Q and the preceding norm's `gain` into a projection that reads the residual stream."""
        weight = linear.weight

        def read_rows(start: int, stop: int) -> Array:
            return np.ascontiguousarray(self.times((weight.read_rows(start, stop) * gain()).T).T)

        return replace(linear, weight=RotatedWeight.of_weight(weight, read_rows, self, "inputs"))

    def writing(self, linear: Linear) -> Linear:
        """Fold Q into a projection whose result is added to the residual stream."""

        def rotated(tensor: LazyTensor) -> LazyTensor:
            return RotatedWeight.of_weight(
                tensor, lambda a, b: self.times(tensor.floats())[a:b], self, "outputs"
            )

        return replace(linear, weight=rotated(linear.weight), bias=linear.bias and rotated(linear.bias))


@dataclass(frozen=True)
class RotatedWeight(LazyTensor):
    """A weight with Q folded into one side. It keeps its origin, as `verify` can rotate it back."""

    rotation: ResidualRotation
    side: Literal["inputs", "outputs"]

    @staticmethod
    def of_weight(
        source: LazyTensor,
        read_rows: Callable[[int, int], Array],
        rotation: ResidualRotation,
        side: Literal["inputs", "outputs"],
    ) -> RotatedWeight:
        """Make the rotated form of `source`, whose rows `read_rows` computes."""
        origin = source.origin
        return RotatedWeight(
            source.name, source.shape, read_rows, rotation, side, _picked=origin, _is_changed=origin is None
        )

    def blocks(self) -> Iterator[Array]:
        """Yield blocks of rows. Rotated outputs come as one block, as each row depends on all."""
        return iter([self.read()]) if self.side == "outputs" else super().blocks()
