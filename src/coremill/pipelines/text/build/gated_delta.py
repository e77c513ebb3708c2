"""Gated DeltaNet: linear attention, which keeps a fixed-size recurrent state in place of a KV cache."""

import math
from dataclasses import dataclass, replace

import numpy as np

from coremill.builder.graph import Tensor, concat
from coremill.builder.graph.forms import join_heads, split_heads
from coremill.builder.layers.context import LayerContext, Need, RecurrentState
from coremill.builder.layers.linear import Change, Linear
from coremill.builder.layers.mlp import Activation, silu
from coremill.builder.layers.norms import RmsNorm
from coremill.formats.tensors import Array, LazyTensor
from coremill.pipelines.text.build.short_conv import ShortConv

SUB_BLOCK = 8  # the size that others have run on a Neural Engine; longer ones lose precision in fp16
_ROW, _COLUMN = np.indices((SUB_BLOCK, SUB_BLOCK))

# N8: queries, keys and values are small, and their products would fall under fp16's normal range.
_LIFT = 64.0
_L2_EPSILON = 1e-6
_FULL_DECAY = -32.0  # nothing is left at this log-decay, and sums of it stay finite


def _exp_minus_one(x: Tensor) -> Tensor:
    """Compute exp(x) - 1 for x <= 0, without losing precision near zero."""
    half = (x * 0.5).apply("tanh")
    tiny = x.combine("maximum", -(2.0**-12))  # here the answer is x itself, and half of x may be lost (N8)
    return half.combine("real_div", half * -0.5 + 0.5).combine("minimum", tiny)


def _updated(state: Tensor, decay: Tensor, written: Tensor) -> Tensor:
    # fp16 rounds a slow decay's factor to 1, and the state would drift. So the loss is summed with what is
    # written, and only then meets the state.
    return state + (state * decay + written)


def one_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the gated delta rule to one token. Returns its output and the new state."""
    predicted, from_state = (concat([k, q], 2).matmul(state) * g.apply("exp")).split(2, 1, 1)
    delta = (v - predicted) * beta
    output = from_state + q.matmul(k, transpose_y=True) * delta
    return output, _updated(state, _exp_minus_one(g), k.transpose(0, 1, 3, 2) * delta)


def _square(like: Tensor, v: Array) -> Tensor:
    return like.graph.constant(v[None, None])


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """Invert the identity plus the strictly lower triangle of `matrix`.

    Diagonal blocks are inverted at sizes 2, 4 and 8. Powers of the matrix would cancel badly when keys
    repeat, as they do on a blank page, and would multiply a tensor by itself (S13).
    """

    def corners(size: int) -> Tensor:
        under = (_ROW // size == _COLUMN // size + 1) & (_COLUMN // size % 2 == 0)
        return matrix * _square(matrix, np.where(under, -1, 0))

    identity = _square(matrix, _ROW == _COLUMN)
    inverse = corners(1) + identity
    size = 2
    while size < SUB_BLOCK:
        inverse = (inverse.matmul(corners(size)) + identity).matmul(inverse)
        size *= 2
    return inverse


def in_blocks(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the gated delta rule to T tokens, in sub-blocks. Returns their outputs and the new state.

    A token with zero `g` and `beta`, such as padding, leaves the state unchanged.
    """
    _, heads, tokens, _ = k.shape
    count = -(-tokens // SUB_BLOCK)
    q, k, v, g, beta = (
        x.pad(2, count * SUB_BLOCK).reshape(heads, count, SUB_BLOCK, -1) for x in (q, k, v, g, beta)
    )
    # Each sum of decays is a product with a triangle, never a difference, so no exponent is above zero.
    up_to = _square(g, _ROW >= _COLUMN)
    since_start = up_to.matmul(g).apply("exp")
    until_end = _square(g, _ROW < _COLUMN).matmul(g).apply("exp")
    between = up_to.matmul(g * _square(g, _ROW > _COLUMN)).apply("exp") * up_to

    k_beta = k * beta  # `t` is the paper's T, which solves for the updates of a sub-block at once
    t = _unit_lower_inverse(k_beta.matmul(k, transpose_y=True) * between)
    parts = v * beta, k_beta * since_start, q * since_start, k * until_end, t
    decay = _exp_minus_one(g.sum(2))

    state = state.reshape(heads, 1, *state.shape[2:])
    from_state, deltas = [], []
    for block in range(count):
        v_block, w_block, q_block, k_block, t_block = (x.slice(1, block, block + 1) for x in parts)
        from_state.append(q_block.matmul(state))
        deltas.append(t_block.matmul(v_block - w_block.matmul(state)))
        written = k_block.matmul(deltas[-1], transpose_x=True)
        state = _updated(state, decay.slice(1, block, block + 1), written)
    within = (q.matmul(k, transpose_y=True) * between).matmul(concat(deltas, 1))
    outputs = (concat(from_state, 1) + within).reshape(1, heads, count * SUB_BLOCK, -1)
    return outputs.slice(2, 0, tokens), state.reshape(1, heads, *state.shape[2:])


def _log_decay(x: Tensor, rates: LazyTensor) -> Tensor:
    """Compute rates * softplus(x), written out because the native op gives zero for large inputs (N5).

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
    """A Gated DeltaNet layer: a short convolution, the gated delta rule, and a gated RMSNorm."""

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
        """The states that it keeps between steps: the convolution's and its own."""
        return self.conv.state, self.state

    @property
    def state(self) -> RecurrentState:
        """The recurrent state, [1, value heads, head_k_dim, head_v_dim]."""
        shape = (1, self.rates.size, self.head_k_dim, self.head_v_dim)
        return RecurrentState("recurrent_state", self.conv.layer, shape, scale=_LIFT)

    def with_ends(self, reading: Change, writing: Change) -> "GatedDelta":
        """Return a copy with `reading` applied to its input projections, and `writing` to its output projection."""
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
        rule = one_step if x.shape[3] == 1 else in_blocks
        state = ctx.read_recurrent(spec).stored_at(*mixed.scale_keys)
        read, state = rule(state, q, k, split_heads(v, self.head_v_dim), *self._gates(x, ctx))
        ctx.write_recurrent(spec, state.as_stored())
        # The values are lifted and the queries were not divided by the root of their width: epsilon follows.
        norm = replace(self.norm, epsilon=self.norm.epsilon * _LIFT**2 * self.head_k_dim)
        return self.output(join_heads(norm(read, axis=3)) * silu(self.gate(x)))
