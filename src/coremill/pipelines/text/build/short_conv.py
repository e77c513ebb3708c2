"""A short causal depthwise convolution, which carries its last inputs from one step to the next."""

from dataclasses import dataclass

import numpy as np

from coremill.builder.graph import Tensor, concat
from coremill.builder.layers.context import LayerContext, RecurrentState
from coremill.formats.tensors import LazyTensor


def _last_rows(rows: Tensor, count: int, valid: Tensor | None) -> Tensor:
    """Return the last `count` rows of (1, 1, count + T, channels) that are not padding."""
    tokens = rows.shape[2] - count
    if valid is None:
        return rows.slice(2, tokens, tokens + count)
    one, zero = (rows.graph.constant(np.full((1, 1, 1, 1), value)) for value in (1, 0))
    at_length = concat([one, valid], 3) - concat([valid, zero], 3)  # N13: a one-hot row in place of a gather
    return concat([at_length.matmul(rows.slice(2, row, row + tokens + 1)) for row in range(count)], 2)


@dataclass(frozen=True)
class ShortConv:
    """A causal depthwise convolution over a few tokens, whose last inputs are kept as a recurrent state."""

    layer: int
    taps: LazyTensor  # [channels, length], the oldest first
    bias: LazyTensor | None = None

    @property
    def state(self) -> RecurrentState:
        """The state, which holds one input for each tap, as in transformers. The wide axis is last (G10)."""
        channels, length = self.taps.shape
        return RecurrentState("conv_state", self.layer, (1, 1, length, channels))

    def _tap(self, index: int) -> LazyTensor:
        return self.taps.map(f"[:, {index}]", lambda rows: rows[:, index], ())

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        graph = x.graph
        tokens = x.shape[3]
        (channels, length) = self.taps.shape
        rows = concat([ctx.read_recurrent(self.state), x.transpose(0, 2, 3, 1)], 2)
        ctx.write_recurrent(self.state, _last_rows(rows, length, ctx.valid()))
        # N17: shifted multiply-adds along an axis that is not the last; a grouped conv falls to the CPU.
        total, *terms = (
            rows.slice(2, tap + 1, tap + 1 + tokens) * graph.weight(self._tap(tap), 1, 1, 1, channels)
            for tap in range(length)
        )
        total = sum(terms, total)
        if self.bias:
            total = total + graph.weight(self.bias, 1, 1, 1, channels)
        return total.transpose(0, 3, 1, 2)
