"""The ops in which each step of a layer is written. Devices treat equal arithmetic differently, so a layout chooses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from coremill.builder.graph.tensor import Tensor, concat
from coremill.formats.mil import Function
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """Reshape (1, heads * head_dim, 1, T) to (1, heads, T, head_dim)."""
    return x.reshape(1, -1, head_dim, x.shape[3]).transpose(0, 1, 3, 2)


class Forms:
    """The native forms, which other layouts override. The residual stream is (1, C, 1, T), as a conv takes it."""

    def from_rows(self, rows: Tensor) -> Tensor:
        """Convert a port's [..., T, C] to the residual stream's layout."""
        return rows.reshape(1, -1, 1, rows.shape[-1]).transpose(0, 3, 2, 1)

    def to_rows(self, x: Tensor) -> Tensor:
        """Convert the residual stream's layout to [1, T, C]."""
        return x.transpose(0, 3, 2, 1).reshape(1, x.shape[3], x.shape[1])

    def before_conv(self, x: Tensor) -> Tensor:
        """Convert the residual stream's layout to (1, C, 1, T)."""
        return x

    def after_conv(self, x: Tensor) -> Tensor:
        """Convert (1, C, 1, T) to the residual stream's layout."""
        return x

    def norm_axis(self, axis: int) -> int:
        """Return the axis that holds what the native forms keep on `axis`."""
        return axis

    def look_up(self, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Gather entries of `table` along `axis`."""
        return table.gather(indices, axis)

    def silu(self, x: Tensor) -> Tensor:
        """Apply SiLU."""
        # N7: the native op is coarse near zero, and x * sigmoid(x) is fused back into it.
        half = x * 0.5
        return half * (half.apply("tanh") + 1)

    def heads(
        self, x: Tensor, projections: Sequence[Callable[[Tensor], Tensor]], head_dim: int
    ) -> list[Tensor]:
        """Project the residual stream with each of `projections`, to (1, heads, T, head_dim)."""
        return [split_heads(project(x), head_dim) for project in projections]

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE to the whole last axis."""
        straight = x * cos
        first, second = x.split(3, *[x.shape[3] // 2] * 2)
        return straight + concat([-second, first], -1) * sin

    def from_state(self, layer: Tensor) -> Tensor:
        """Prepare one layer's cached keys or values, (1, num_kv_heads, context, head_dim), for `attend`."""
        return layer

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float = 1) -> Tensor:
        """Compute GQA and join the heads. It is written out, as the fused op is wrong on some devices (N9)."""
        _, heads, tokens, head_dim = q.shape
        _, num_kv_heads, length, _ = k.shape
        # G2: the queries that share a key head fold into the row axis, which keeps the rank at 4.
        scores = (q * scale).reshape(1, num_kv_heads, -1, head_dim).matmul(k, transpose_y=True)
        if mask is not None:
            scores = (scores if tokens == 1 else scores.reshape(1, heads, tokens, length)).unscaled() + mask
        weights = scores.apply("softmax", axis=-1).reshape(1, num_kv_heads, -1, length)
        return join_heads(weights.matmul(v).reshape(1, heads, tokens, -1))

    def project(self, x: Tensor, weight: LazyTensor, bias: LazyTensor | None, part: Part) -> Tensor:
        """Apply attention's output projection, in the residual stream's layout."""
        return x.pointwise(weight, bias, part)

    def arrange(self, function: Function) -> None:
        """Reorder a finished function's ops in place. The native forms leave them as they are."""


def join_heads(x: Tensor) -> Tensor:
    """Reshape (1, heads, T, head_dim) to (1, heads * head_dim, 1, T)."""
    return x.transpose(0, 1, 3, 2).reshape(1, -1, 1, x.shape[2])
