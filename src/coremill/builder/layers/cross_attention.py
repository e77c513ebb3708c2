"""The blocks of a decoder that attends over an encoder's output, as Whisper's does."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor, concat
from coremill.builder.graph.forms import join_heads, split_heads
from coremill.builder.layers.context import EncoderKV, LayerContext, Need, Table
from coremill.builder.layers.decoder import Layer, Mixer
from coremill.builder.layers.encoder_block import WEIGHT_SUM, attention_weights
from coremill.builder.layers.linear import Linear


@dataclass(frozen=True)
class CrossAttention:
    q: Linear
    kv: EncoderKV
    output: Linear
    alignment_heads: tuple[int, ...] = ()  # those that follow the time at which a token is spoken

    @property
    def needs(self) -> tuple[Need, ...]:
        return (self.kv,)

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        keys, values = ctx.encoder_kv(self.kv)
        queries = split_heads(self.q(x), self.kv.head_dim) * self.kv.head_dim**-0.5
        weights = attention_weights(queries, keys, None)
        if self.alignment_heads:
            ctx.show_alignment(self.kv, concat([weights.slice(1, h, h + 1) for h in self.alignment_heads], 1))
        return self.output(join_heads(weights.matmul(values) * (1 / WEIGHT_SUM)))


@dataclass(frozen=True)
class CrossBlock:
    """Pre-norm self-attention, cross-attention and feed-forward. The first block adds learned `positions`."""

    mixers: tuple[tuple[Layer, Mixer], ...]  # each with its norm
    mlp_norm: Layer
    mlp: Layer
    positions: Table | None = None

    @property
    def needs(self) -> tuple[Need, ...]:
        return tuple(need for _, mixer in self.mixers for need in mixer.needs)

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        if self.positions:
            x = x + ctx.position_rows(self.positions)
        for norm, mixer in self.mixers:
            x = mixer(norm(x), ctx) + x
        return self.mlp(self.mlp_norm(x)) + x
