"""A mixer that keeps a fixed-size recurrent state in place of keys and values."""

import math
from dataclasses import dataclass, replace

import numpy as np

from coremill.builder.graph import Tensor, concat
from coremill.builder.graph.forms import join_heads, split_heads
from coremill.builder.layers import delta_rule
from coremill.builder.layers.context import LayerContext, Need, RecurrentState
from coremill.builder.layers.linear import Change, Linear
from coremill.builder.layers.mlp import Activation, silu
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.layers.short_conv import ShortConv
from coremill.formats.tensors import LazyTensor

# N8: queries, keys and values are small, and their products would fall under fp16's normal range.
_LIFT = 64.0
_L2_EPSILON = 1e-6
_FULL_DECAY = -32.0  # nothing is left at this log-decay, and sums of it stay finite


def _log_decay(x: Tensor, rates: LazyTensor) -> Tensor:
    """rates * softplus(x), written out because the native op gives zero for large inputs (N5).

    It is worked out times `_LIFT`, as a slow decay starts from a number under fp16's normal range (N8).
    """
    limits = rates.map(" (as limits)", lambda rate: _FULL_DECAY / np.minimum(rate, -1 / 16))
    rate, limit = (x.graph.weight(each, 1, rates.size, 1, 1) for each in (rates, limits))
    root = (x.apply("abs") * -0.5).apply("exp")
    small = root * _LIFT * root
    rounded = small * (1 / _LIFT) + 1
    lost = small - (rounded - 1) * _LIFT  # what adding 1 rounded away, which is most of a slow decay
    coarse = (x.apply("relu") + rounded.apply("log", epsilon=0.0)).combine("minimum", limit)
    return (coarse * _LIFT + lost) * rate * (1 / _LIFT)


def _unit_length(lifted: Tensor) -> Tensor:
    width = lifted.shape[3]  # N1: through the RMS norm, which squares nothing
    return RmsNorm(None, _L2_EPSILON * _LIFT**2 / width)(lifted, axis=3) * (1 / math.sqrt(width))


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return concat([x] * (heads // x.shape[1]), 2).reshape(1, heads, *x.shape[2:])


@dataclass(frozen=True)
class GatedDelta:
    project: Linear  # queries, keys and values
    conv: ShortConv
    activation: Activation
    beta: Linear
    dt: Linear
    rates: LazyTensor  # each value head's log-decay for a unit of time, so below zero
    gate: Linear
    norm: RmsNorm
    output: Linear
    num_k_heads: int
    head_k_dim: int
    head_v_dim: int

    @property
    def needs(self) -> tuple[Need, ...]:
        return self.conv.state, self.state

    @property
    def state(self) -> RecurrentState:
        shape = (1, self.rates.size, self.head_k_dim, self.head_v_dim)
        return RecurrentState("recurrent_state", self.conv.layer, shape, scale=_LIFT)

    def with_ends(self, reading: Change, writing: Change) -> "GatedDelta":
        project, beta, dt, gate = map(reading, (self.project, self.beta, self.dt, self.gate))
        return replace(self, project=project, beta=beta, dt=dt, gate=gate, output=writing(self.output))

    def _gates(self, x: Tensor, ctx: LayerContext) -> tuple[Tensor, Tensor]:
        g, beta = _log_decay(self.dt(x), self.rates), self.beta(x).apply("sigmoid")
        if (valid := ctx.valid()) is not None:
            g, beta = g * valid, beta * valid
        return split_heads(g, 1), split_heads(beta, 1)

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        heads, key_channels = self.rates.size, self.num_k_heads * self.head_k_dim
        mixed = self.activation(self.conv(self.project(x), ctx)).rescaled(self.conv.taps.name) * _LIFT
        spec = replace(self.state, scale=_LIFT * mixed.scale)
        *qk, v = mixed.split(1, key_channels, key_channels, heads * self.head_v_dim)
        q, k = (_repeat_heads(_unit_length(split_heads(a, self.head_k_dim)), heads) for a in qk)
        rule = delta_rule.one_step if x.shape[3] == 1 else delta_rule.in_blocks
        read, state = rule(
            ctx.read_recurrent(spec).stored_at(*mixed.scale_keys),
            q,
            k,
            split_heads(v, self.head_v_dim),
            *self._gates(x, ctx),
        )
        ctx.write_recurrent(spec, state.as_stored())
        # The values are lifted and the queries were not divided by the root of their width: epsilon follows.
        norm = replace(self.norm, epsilon=self.norm.epsilon * _LIFT**2 * self.head_k_dim)
        return self.output(join_heads(norm(read, axis=3)) * silu(self.gate(x)))
