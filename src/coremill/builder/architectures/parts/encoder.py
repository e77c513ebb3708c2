"""The blocks of a vision or audio encoder, which differ between families only in their names."""

from dataclasses import dataclass

from coremill.builder.architectures.parts.basic import read_layer_norm, read_linear
from coremill.builder.checkpoint import Weights
from coremill.builder.layers.encoder_block import EncoderAttention, EncoderBlock
from coremill.builder.layers.mlp import Activation, Mlp
from coremill.formats.mil.weights import Part


@dataclass(frozen=True)
class BlockNames:
    """`qkv` names three projections, or one that is fused."""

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
