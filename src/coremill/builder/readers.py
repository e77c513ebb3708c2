"""Read the layers that many architectures share from a checkpoint."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from coremill.builder.checkpoint import Config, Weights
from coremill.builder.layers.context import Table
from coremill.builder.layers.decoder import Decoder
from coremill.builder.layers.encoder_block import EncoderAttention, EncoderBlock
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import BY_CONFIG_NAME, Activation, Mlp
from coremill.builder.layers.network import Network, VocabularyHead
from coremill.builder.layers.norms import LayerNorm, RmsNorm
from coremill.errors import CoremillError, warn
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor


def read_linear(
    weights: Weights, rows: int, columns: int, bias: bool = False, part: Part = Part.BODY
) -> Linear:
    """Read a projection of [rows, columns]."""
    return Linear(weights.take("weight", rows, columns), weights.take("bias", rows) if bias else None, part)


def _is_channels_last(weights: Weights, rows: int, channels: int, *kernel: int) -> bool:
    """Return whether a convolution's weight is stored channels last, as MLX has it."""
    return weights.peek("weight").shape == (rows, *kernel, channels) != (rows, channels, *kernel)


def read_conv(weights: Weights, rows: int, channels: int, *kernel: int) -> LazyTensor:
    """Read a convolution's weight as [rows, channels, *kernel], in whichever order it is stored."""
    if not _is_channels_last(weights, rows, channels, *kernel):
        return weights.take("weight", rows, channels, *kernel)
    stored = weights.take("weight", rows, *kernel, channels)
    row_shape = (channels, *kernel)
    if channels == 1:  # no value moves
        return stored.with_row_shape(*row_shape)
    return stored.map(" (channels first)", lambda values: np.moveaxis(values, -1, 1), row_shape)


def read_rms_norm(weights: Weights, width: int, epsilon: float) -> RmsNorm:
    """Read an RMSNorm."""
    return RmsNorm(weights.take("weight", width), epsilon)


def read_layer_norm(weights: Weights, width: int, epsilon: float) -> LayerNorm:
    """Read a LayerNorm."""
    return LayerNorm(weights.take("weight", width), weights.take("bias", width), epsilon)


def read_activation(config: Config, key: str = "hidden_act", default: str = "silu") -> Activation:
    """Return the activation that the config names."""
    return BY_CONFIG_NAME[config.choice(key, BY_CONFIG_NAME, default)]


def read_embedding(config: Config, weights: Weights, scale: float = 1.0) -> Table:
    """Read the token embeddings. The tensor decides the vocabulary, as configs go stale when tokens are added."""
    name = "embed_tokens.weight"
    rows = weights.take(name, weights.peek(name).shape[0], config.size("hidden_size"))
    return Table("embeddings", rows, scale)


def _read_head(config: Config, weights: Weights, embedding: Table, cap: float | None) -> VocabularyHead:
    tied, table = config.flag("tie_word_embeddings"), embedding.rows
    if not weights.has("lm_head.weight"):
        if not tied:
            raise CoremillError(
                f"{weights.source} has no lm_head.weight, and its config does not tie the head to the embeddings. "
                'If the model was trained tied, set "tie_word_embeddings": true in config.json.'
            )
        weight = replace(table, name=f"{table.name} (as the head)")
        return VocabularyHead(Linear(weight, part=Part.HEAD), cap, lambda: True)
    weight = weights.take("lm_head.weight", *table.shape)

    @cache
    def is_tied() -> bool:
        pairs = zip(weight.blocks(), table.blocks(), strict=True)
        return tied and all(np.array_equal(own, shared) for own, shared in pairs)

    def warn_if_untied() -> None:
        if tied and not is_tied():
            warn(
                f"{config.file} ties the head to the embeddings, but a different head is stored. It is used."
            )

    weights.value_checks.append(warn_if_untied)
    return VocabularyHead(Linear(weight, part=Part.HEAD), cap, is_tied)


def language_model(
    config: Config, weights: Weights, decoder: Decoder, logit_cap: float | None = None
) -> Network:
    """Return a network of `decoder` and its vocabulary head, tied or stored."""
    return Network(decoder, (_read_head(config, weights, decoder.embedding, logit_cap),))


@dataclass(frozen=True)
class BlockNames:
    """The names of an encoder block's modules in a checkpoint. `qkv` names three projections, or one fused."""

    norms: tuple[str, str]
    mlp: tuple[str, str]
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.out_proj"
    unbiased: tuple[str, ...] = ()  # those of `qkv` that have no bias


def read_encoder_blocks(
    layers: Weights,
    names: BlockNames,
    *,
    count: int,
    hidden_size: int,
    intermediate_size: int,
    num_heads: int,
    activation: Activation,
    epsilon: float,
    kind: type[EncoderBlock] = EncoderBlock,
    part: Part = Part.BODY,
) -> tuple[EncoderBlock, ...]:
    """Read `count` encoder blocks that have LayerNorms and a plain MLP."""

    def block(weights: Weights) -> EncoderBlock:
        sizes = [hidden_size] * (3 // len(names.qkv))
        stored = (
            read_linear(weights / name, sum(sizes), hidden_size, name not in names.unbiased, part=part)
            for name in names.qkv
        )
        q, k, v = (each for projection in stored for each in projection.split(*sizes))
        output = read_linear(weights / names.output, hidden_size, hidden_size, bias=True, part=part)
        up = read_linear(weights / names.mlp[0], intermediate_size, hidden_size, bias=True, part=part)
        down = read_linear(weights / names.mlp[1], hidden_size, intermediate_size, bias=True, part=part)
        first, second = (read_layer_norm(weights / name, hidden_size, epsilon) for name in names.norms)
        return kind(first, EncoderAttention(q, k, v, output, num_heads), second, Mlp(up, down, activation))

    return tuple(block(layers / number) for number in range(count))
