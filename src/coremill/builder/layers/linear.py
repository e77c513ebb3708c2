"""Projections, and the moves between a port's layout and the one that they work in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from coremill.builder.graph import Tensor
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor


@dataclass(frozen=True)
class Linear:
    """A linear projection of (1, in, 1, T)."""

    weight: LazyTensor  # [out, in]
    bias: LazyTensor | None = None
    part: Part = Part.BODY

    def __call__(self, x: Tensor) -> Tensor:
        # N12: a 1x1 convolution is the projection best proven on the Neural Engine.
        return x.pointwise(self.weight, self.bias, self.part)

    def rows(self, first: int, last: int) -> Linear:
        """Return the projection to outputs `first` up to `last`."""
        bias = self.bias and self.bias.rows(first, last)
        return replace(self, weight=self.weight.rows(first, last), bias=bias)

    def split(self, *sizes: int) -> list[Linear]:
        """Split a fused projection into its parts."""
        return [self.rows(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


Change = Callable[[Linear], Linear]


def to_channels(rows: Tensor) -> Tensor:
    """Convert [..., T, C] to the residual stream's layout, which is natively (1, C, 1, T)."""
    return rows.graph.forms.from_rows(rows)


def to_rows(x: Tensor) -> Tensor:
    """Convert the residual stream to [1, T, C]. Ports keep the wide axis last, as Core ML pads that one (G10)."""
    return x.graph.forms.to_rows(x)
