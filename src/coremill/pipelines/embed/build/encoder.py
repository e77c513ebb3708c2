"""The parts that text encoders share. Their blocks take the place of a decoder's layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from coremill.builder.checkpoint import Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext, Need, Table
from coremill.builder.layers.decoder import Decoder, Layer
from coremill.builder.layers.encoder_block import EncoderBlock, with_positions
from coremill.builder.layers.rotary import Rotary
from coremill.errors import CoremillError
from coremill.formats.tensors import LazyTensor


def unchanged(x: Tensor) -> Tensor:
    """Return `x`, where a model has no norm."""
    return x


@dataclass(frozen=True)
class TextEncoderLayer:
    """An encoder block in the place of a decoder's layer."""

    block: EncoderBlock
    rotary: Rotary | None = None
    window: int | None = None  # a token sees those that are fewer than this many places away
    bias: Callable[[int], LazyTensor] | None = None  # on the scores of that many tokens, [heads, T, T]
    before: Layer = unchanged  # in the first layer, what the model does to its embeddings

    @property
    def needs(self) -> tuple[Need, ...]:
        """Any RoPE tables. It has no KV cache."""
        return (self.rotary,) if self.rotary else ()

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        mask = ctx.mask(self.window)
        if self.bias:
            bias = self.bias(x.shape[3])
            mask = mask + x.graph.weight(bias, 1, *bias.shape)
        return self.block(self.before(x), mask, ctx.rotary(self.rotary) if self.rotary else None)


def read_heads(config: Config, hidden: int, key: str = "num_attention_heads") -> int:
    """Return the number of attention heads, which must divide the hidden size."""
    if hidden % (heads := config.size(key)):
        raise CoremillError(f"{config.describe(key)} is {heads}, which does not divide {hidden}.")
    return heads


def read_table(weights: Weights, width: int) -> LazyTensor:
    """Read an embedding table, whose tensor decides its number of rows."""
    return weights.take("weight", weights.peek("weight").shape[0], width)


def second_type(types: LazyTensor) -> LazyTensor | None:
    """Return what token type 1 adds to an embedding over type 0, or None if there is only one type."""
    return (
        types.rows(1, 2).map(" - type 0", lambda row: row - types.floats()[0]) if types.shape[0] > 1 else None
    )


def with_learned_positions(positions: LazyTensor, norm: Layer) -> Layer:
    """Return the layer that adds position embeddings, and then a norm. A pass starts at 0, so they are constants."""
    return lambda x: norm(with_positions(x, positions.rows(0, x.shape[3])))


def assemble_encoder(
    words: LazyTensor,
    before: Layer,
    layers: Sequence[TextEncoderLayer],
    norm: Layer = unchanged,
    positions: int | None = None,
) -> Decoder:
    """Stack the layers on the token embeddings, which go through `before`. `positions` is the most tokens it takes."""
    blocks = replace(layers[0], before=before), *layers[1:]
    return Decoder(Table("embeddings", words), blocks, norm, bidirectional=True, positions=positions)
