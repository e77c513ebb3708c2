"""Read BERT and RoBERTa: learned positions, bidirectional attention, and post-norm blocks."""

import re
from dataclasses import dataclass

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext, Need, Table
from coremill.builder.layers.decoder import Decoder, Layer
from coremill.builder.layers.encoder_block import EncoderBlock, PostNormBlock
from coremill.builder.layers.network import Network
from coremill.builder.readers import BlockNames, read_activation, read_encoder_blocks, read_layer_norm
from coremill.errors import CoremillError
from coremill.formats.tensors import LazyTensor

_NAMES = BlockNames(
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    mlp=("intermediate.dense", "output.dense"),
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
)


@dataclass(frozen=True)
class TextEncoderLayer:
    """An encoder block in the place of a decoder's layer."""

    block: EncoderBlock

    @property
    def needs(self) -> tuple[Need, ...]:
        """Nothing, as it has no KV cache."""
        return ()

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        return self.block(x, ctx.mask(None), None)


@dataclass(frozen=True)
class FirstTextEncoderLayer(TextEncoderLayer):
    """The first layer, which adds position embeddings and a norm. A pass starts at 0, so they are constants."""

    positions: LazyTensor  # [positions, width]
    norm: Layer

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        _, width, _, tokens = x.shape
        rows = self.positions.rows(0, tokens)
        channels = LazyTensor(
            f"{rows.name}.T", (width, tokens), lambda start, stop: rows.read().T[start:stop]
        )
        return super().__call__(self.norm(x + x.graph.weight(channels, *x.shape)), ctx)


def own_name(name: str) -> str:
    """Return a tensor's name without a task model's prefix, and without TensorFlow's names for a norm."""
    name = re.sub(r"^(ro)?berta?\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def read_encoder(config: Config, weights: Weights, first_position: int = 0) -> Network:
    """Read a BERT-style encoder whose positions start at row `first_position` of their table."""
    config.choice("position_embedding_type", ["absolute"], "absolute")
    config.refuse("is_decoder", "a causal mask")
    hidden, inner, heads = map(config.size, ("hidden_size", "intermediate_size", "num_attention_heads"))
    if hidden % heads:
        raise CoremillError(
            f"{config.describe('num_attention_heads')} is {heads}, which does not divide {hidden}."
        )
    epsilon = config.number("layer_norm_eps", 1e-12)
    first, *rest = read_encoder_blocks(
        weights / "encoder.layer",
        _NAMES,
        count=config.layer_count(),
        hidden_size=hidden,
        intermediate_size=inner,
        num_heads=heads,
        activation=read_activation(config, default="gelu"),
        epsilon=epsilon,
        kind=PostNormBlock,
    )
    tables = weights / "embeddings"
    count = config.integer("max_position_embeddings", 512, first_position + 1)
    words = tables.take("word_embeddings.weight", tables.peek("word_embeddings.weight").shape[0], hidden)
    types = tables.take("token_type_embeddings.weight", config.size("type_vocab_size", 2), hidden)
    positions = tables.take("position_embeddings.weight", count, hidden).rows(first_position, count)
    positions = positions.map(" + type 0", lambda rows: rows + types.floats()[0])
    norm = read_layer_norm(tables / "LayerNorm", hidden, epsilon)
    blocks = FirstTextEncoderLayer(first, positions, norm), *map(TextEncoderLayer, rest)
    weights.ignore("pooler.*", "cls.*", "lm_head.*", "embeddings.position_ids", "embeddings.token_type_ids")
    table = Table("embeddings", words)
    return Network(Decoder(table, blocks, lambda x: x, bidirectional=True, positions=count - first_position))


def read(checkpoint: Checkpoint) -> Network:
    """Read a BERT checkpoint."""
    return read_encoder(checkpoint.config, checkpoint.weights)


def read_roberta(checkpoint: Checkpoint) -> Network:
    """Read RoBERTa or XLM-RoBERTa, whose positions count from after the padding token's id."""
    config = checkpoint.config
    return read_encoder(config, checkpoint.weights, config.integer("pad_token_id", 1) + 1)
