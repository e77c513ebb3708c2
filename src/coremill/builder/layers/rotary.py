"""Rotary position embedding (RoPE). Angles are computed ahead in float64, as fp16 cannot hold them (N14)."""

from dataclasses import dataclass

import numpy as np

from coremill.builder.graph import Tensor, concat
from coremill.errors import UnsupportedError
from coremill.formats.tensors import Array


@dataclass(frozen=True)
class Rotary:
    """The settings of one RoPE."""

    frequencies: tuple[float, ...]  # one for each pair of dims
    gain: float = 1.0
    axes: tuple[int, ...] = ()  # the position axis that each frequency follows, when there are several
    longest_context: int | None = None  # past it, the model changes its frequencies

    @property
    def dim(self) -> int:
        """The number of dims of a head that are rotated."""
        return 2 * len(self.frequencies)

    def tables(self, length: int) -> tuple[Array, Array]:
        """Return the cosines and sines, each [length, dim], with the angles written twice."""
        if self.longest_context and length > self.longest_context:
            raise UnsupportedError(
                f"This model changes its rotary frequencies after {self.longest_context} tokens, which a "
                f"fixed table cannot do. Use `context={self.longest_context}` or less."
            )
        angles = np.tile(np.outer(np.arange(length), self.frequencies), 2)
        cos, sin = self.gain * np.cos(angles), self.gain * np.sin(angles)
        return cos.astype(np.float32), sin.astype(np.float32)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to the first dims of (1, heads, T, head_dim). Dim i pairs with i plus half the rotary dim."""
    head_dim, dim = x.shape[-1], cos.shape[-1]
    if dim < head_dim:
        return concat([rotate(x.slice(3, 0, dim), cos, sin), x.slice(3, dim, head_dim)], 3)
    return x.graph.forms.rotate(x, cos, sin)
