"""Bidirectional transformer blocks, for encoders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coremill.builder.graph import Tensor, concat
from coremill.builder.graph.forms import join_heads, split_heads
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.rotary import rotate
from coremill.formats.tensors import LazyTensor

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each (1, 1, T, width)

_SCORES_AT_ONCE = 1 << 22  # a page has thousands of patches, and all heads' scores would take a gigabyte
_SCORES_OF_A_HEAD = 1 << 25  # past this, queries go in blocks. Smaller ones would take thousands more ops
WEIGHT_SUM = 64.0
_MASKED = 1e4  # N10: finite in fp16, even with a score added


def additive_mask(visible: Tensor) -> Tensor:
    """Turn a mask of 1 for visible keys and 0 for hidden ones into an additive mask."""
    return (visible - 1) * _MASKED


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """Return the softmax of the attention scores, times `WEIGHT_SUM`.

    It is written out and scaled because probabilities over thousands of keys underflow fp16's normal range (N8).
    """
    scores = q.matmul(k, transpose_y=True).unscaled()
    if mask is not None:
        scores = scores + mask
    weights = (scores - scores.largest(3)).apply("exp")
    return weights.combine("real_div", weights.sum(3) * (1 / WEIGHT_SUM))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Attend in even blocks of queries, so that the scores' memory does not grow with the square of the length."""
    count, mixed = q.shape[2], []
    step = math.ceil(count / math.ceil(count * k.shape[2] / _SCORES_OF_A_HEAD))
    for first in range(0, count, step):
        rows = (2, first, min(first + step, count))
        own_mask = mask.slice(*rows) if mask and mask.shape[2] > 1 else mask
        mixed.append(attention_weights(q.slice(*rows), k, own_mask).matmul(v))
    return concat(mixed, 2) * (1 / WEIGHT_SUM)


@dataclass(frozen=True)
class EncoderAttention:
    """Bidirectional multi-head attention, with optional RoPE."""

    q: Linear
    k: Linear
    v: Linear
    output: Linear
    heads: int

    def __call__(self, x: Tensor, mask: Tensor | None, rotation: Rotation | None) -> Tensor:
        head_dim = self.q.weight.shape[0] // self.heads
        q, k, v = (split_heads(part(x), head_dim) for part in (self.q, self.k, self.v))
        if rotation:
            q, k = self.rotated(q, rotation), self.rotated(k, rotation)
        return self.output(join_heads(self.mixed(q * head_dim**-0.5, k, v, mask)))

    def rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Apply RoPE to queries or keys."""
        return rotate(x, *rotation)

    def mixed(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Attend, a few heads at a time. The inputs and the result are (1, heads, T, head_dim)."""
        step, mixed = max(1, _SCORES_AT_ONCE // (q.shape[2] * k.shape[2])), []
        for first in range(0, self.heads, step):
            heads = (1, first, min(first + step, self.heads))
            own_mask = mask.slice(*heads) if mask and mask.shape[1] > 1 else mask
            queries, keys, values = (part.slice(*heads) for part in (q, k, v))
            mixed.append(_attend(queries, keys, values, own_mask))
        return concat(mixed, 1)


@dataclass(frozen=True)
class EncoderBlock:
    """A pre-norm encoder block."""

    attention_norm: Layer
    attention: EncoderAttention
    mlp_norm: Layer
    mlp: Layer

    def __call__(self, x: Tensor, mask: Tensor | None, rotation: Rotation | None) -> Tensor:
        x = self.attention(self.attention_norm(x), mask, rotation) + x
        return self.mlp(self.mlp_norm(x)) + x


class PostNormBlock(EncoderBlock):
    """An encoder block in which each norm follows its residual sum, as in BERT."""

    def __call__(self, x: Tensor, mask: Tensor | None, rotation: Rotation | None) -> Tensor:
        x = self.attention_norm(self.attention(x, mask, rotation) + x)
        return self.mlp_norm(self.mlp(x) + x)


def run_blocks(
    blocks: Sequence[EncoderBlock], x: Tensor, mask: Tensor | None = None, rotation: Rotation | None = None
) -> Tensor:
    """Build the blocks in order. `mask` is additive, (1, 1, T, T) or (1, 1, 1, T), or has a plane for each head."""
    for number, block in enumerate(blocks):
        with x.graph.scope(f"block_{number}"):
            x = block(x, mask, rotation)
    return x


def with_positions(x: Tensor, rows: LazyTensor) -> Tensor:
    """Add position embeddings, which are [steps, width]."""
    steps, width = rows.shape
    columns = LazyTensor(f"{rows.name} (transposed)", (width, steps), lambda a, b: rows.read().T[a:b])
    return x + x.graph.weight(columns, 1, width, 1, steps)
