"""Read LFM2: gated short convolutions, with attention in a few layers."""

from dataclasses import dataclass

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext, Need
from coremill.builder.layers.decoder import Decoder, Mixer, PreNormBlock
from coremill.builder.layers.linear import Change, Linear
from coremill.builder.layers.mlp import GatedMlp, silu
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.readers import language_model, read_conv, read_embedding, read_linear, read_rms_norm
from coremill.pipelines.text.build.dense import read_attention, with_head_norms
from coremill.pipelines.text.build.short_conv import ShortConv

_KINDS = ("conv", "full_attention")


@dataclass(frozen=True)
class _GatedConv:
    project: Linear
    conv: ShortConv
    output: Linear

    @property
    def needs(self) -> tuple[Need, ...]:
        return (self.conv.state,)

    def with_ends(self, reading: Change, writing: Change) -> "_GatedConv":
        return _GatedConv(reading(self.project), self.conv, writing(self.output))

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        before, after, values = self.project(x).split(1, *[x.shape[1]] * 3)
        return self.output(after * self.conv(before * values, ctx))


def read_gated_conv(config: Config, weights: Weights, layer: int) -> Mixer:
    """Read a short convolution between two gates."""
    hidden = config.size("hidden_size")
    taps = config.size("conv_L_cache", 3)
    bias = config.flag("conv_bias")
    kernel = read_conv(weights / "conv", hidden, 1, taps)
    return _GatedConv(
        read_linear(weights / "in_proj", 3 * hidden, hidden, bias),
        ShortConv(layer, kernel.with_row_shape(taps), weights.take("conv.bias", hidden) if bias else None),
        read_linear(weights / "out_proj", hidden, hidden, bias),
    )


def read_mlp(hidden: int, weights: Weights) -> GatedMlp:
    """Read a SwiGLU whose projections are `w1`, `w3` and `w2`."""
    inner = weights.peek("w1.weight").shape[0]  # the config gives it only through a rounding rule
    gate, up = (read_linear(weights / name, inner, hidden) for name in ("w1", "w3"))
    return GatedMlp(gate, up, read_linear(weights / "w2", hidden, inner), silu)


def read(checkpoint: Checkpoint) -> Network:
    """Read an LFM2 checkpoint."""
    tied, weights = checkpoint.config.flag("tie_embedding", True), checkpoint.weights
    config = checkpoint.config.with_defaults(num_key_value_heads=8, rope_theta=1e6, tie_word_embeddings=tied)
    hidden = config.size("hidden_size")
    attending = config.numbers("full_attn_idxs", list(range(config.layer_count())))
    kinds = config.layer_types(_KINDS, lambda layer: _KINDS[layer in attending])

    def norm(weights: Weights, width: int = hidden) -> RmsNorm:
        return read_rms_norm(weights, width, config.number("norm_eps", 1e-5))

    def attention(weights: Weights, layer: int) -> Mixer:
        plain = read_attention(config, weights, layer, output="out_proj")
        return with_head_norms(plain, *(norm(weights / f"{n}_layernorm", plain.kv.head_dim) for n in "qk"))

    def block(weights: Weights, layer: int) -> PreNormBlock:
        if kinds[layer] == "conv":
            mixer: Mixer = read_gated_conv(config, weights / "conv", layer)
        else:
            mixer = attention(weights / "self_attn", layer)
        mlp = read_mlp(hidden, weights / "feed_forward")
        return PreNormBlock(norm(weights / "operator_norm"), mixer, norm(weights / "ffn_norm"), mlp)

    embedding = read_embedding(config, weights)
    blocks = tuple(block(weights / "layers" / layer, layer) for layer in range(len(kinds)))
    return language_model(config, weights, Decoder(embedding, blocks, norm(weights / "embedding_norm")))
