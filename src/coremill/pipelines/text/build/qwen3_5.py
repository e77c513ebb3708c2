"""Read Qwen3.5's decoder: Gated DeltaNet layers, with gated attention in every few."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.attention import GatedAttention
from coremill.builder.layers.context import KVSpec
from coremill.builder.layers.decoder import Decoder, PreNormBlock
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import OnePlusRmsNorm, RmsNorm
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import (
    language_model,
    read_activation,
    read_conv,
    read_embedding,
    read_linear,
    read_rms_norm,
)
from coremill.errors import CoremillError
from coremill.formats.mil.weights import Part
from coremill.pipelines.text.build.dense import (
    assemble_attention,
    head_geometry,
    read_gated_mlp,
    with_head_norms,
)
from coremill.pipelines.text.build.gated_delta import GatedDelta
from coremill.pipelines.text.build.rotary import read_three_axis_rotary, rope_section
from coremill.pipelines.text.build.short_conv import ShortConv

# S13: graphs like the delta rule's have failed to load beside a state.
_PREFERENCES = ConvertOptions(fit_range=True, cache="io")

_KINDS = ("linear_attention", "full_attention")
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

ReadNorm = Callable[[Weights, int], RmsNorm]


def _saved_by_mlx(delta_layer: Weights) -> bool:
    """Whether MLX saved the layer. It stores the convolution as [channels, taps, 1], and adds 1 to its norms."""
    shape = delta_layer.peek("conv1d.weight").shape
    return len(shape) == 3 and shape[2] == 1 and shape[1] > 1


def _read_attention(config: Config, weights: Weights, layer: int, norm: ReadNorm) -> GatedAttention:
    hidden = config.size("hidden_size")
    num_heads, num_kv_heads, head_dim = head_geometry(config)
    bias = config.flag("attention_bias")
    fused = read_linear(weights / "q_proj", 2 * num_heads * head_dim, hidden, bias)

    def half(label: str, index: int) -> Linear:  # each head has its query rows, then its gate rows
        rows = np.arange(2 * num_heads * head_dim).reshape(num_heads, 2, head_dim)[:, index].reshape(-1)
        return Linear(fused.weight.pick_rows(label, rows), fused.bias and fused.bias.pick_rows(label, rows))

    plain = assemble_attention(
        KVSpec(layer, num_kv_heads, head_dim),
        half("queries", 0),
        read_linear(weights / "k_proj", num_kv_heads * head_dim, hidden, bias),
        read_linear(weights / "v_proj", num_kv_heads * head_dim, hidden, bias),
        read_linear(weights / "o_proj", hidden, num_heads * head_dim, bias),
        read_three_axis_rotary(rope_section(config), head_dim, [11, 11, 10]),
    )
    norms = norm(weights / "q_norm", head_dim), norm(weights / "k_norm", head_dim)
    return GatedAttention(with_head_norms(plain, *norms), half("gates", 1))


def _read_delta(config: Config, weights: Weights, layer: int) -> GatedDelta:
    hidden, taps = config.size("hidden_size"), config.size("linear_conv_kernel_dim")
    num_k_heads, head_k_dim = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, head_v_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    if heads % num_k_heads:
        raise CoremillError(
            f"{config.describe('linear_num_key_heads')} is {num_k_heads}, which does not divide {heads}."
        )
    channels = 2 * num_k_heads * head_k_dim + heads * head_v_dim
    kernel = read_conv(weights / "conv1d", channels, 1, taps)
    return GatedDelta(
        project=read_linear(weights / "in_proj_qkv", channels, hidden),
        conv=ShortConv(layer, kernel.with_row_shape(taps)),
        activation=read_activation(config),
        beta=Linear(weights.take("in_proj_b.weight", heads, hidden), part=Part.EXACT),
        dt=Linear(
            weights.take("in_proj_a.weight", heads, hidden), weights.take("dt_bias", heads), Part.EXACT
        ),
        rates=weights.take("A_log", heads).map(" (as rates)", lambda logs: -np.exp(logs)),
        gate=read_linear(weights / "in_proj_z", heads * head_v_dim, hidden),
        norm=read_rms_norm(weights / "norm", head_v_dim, config.number("rms_norm_eps", 1e-6)),
        output=read_linear(weights / "out_proj", hidden, heads * head_v_dim),
        num_k_heads=num_k_heads,
        head_k_dim=head_k_dim,
        head_v_dim=head_v_dim,
    )


def read_text_model(config: Config, weights: Weights) -> Network:
    """Read Qwen3.5's decoder from its text config."""
    config = config.with_defaults(**_DEFAULTS)
    hidden, interval = config.size("hidden_size"), config.size("full_attention_interval", 4)
    kinds = config.layer_types(_KINDS, lambda layer: _KINDS[(layer + 1) % interval == 0])
    layers = [weights / "layers" / layer for layer in range(len(kinds))]
    is_delta = [kind == "linear_attention" for kind in kinds]
    shifted = any(
        _saved_by_mlx(w / "linear_attn") for w, delta in zip(layers, is_delta, strict=True) if delta
    )

    def norm(weights: Weights, width: int) -> RmsNorm:
        weight = weights.take("weight", width)
        return (RmsNorm if shifted else OnePlusRmsNorm)(weight, config.number("rms_norm_eps", 1e-6))

    def block(layer: int, weights: Weights) -> PreNormBlock:
        return PreNormBlock(
            norm(weights / "input_layernorm", hidden),
            _read_delta(config, weights / "linear_attn", layer)
            if is_delta[layer]
            else _read_attention(config, weights / "self_attn", layer, norm),
            norm(weights / "post_attention_layernorm", hidden),
            read_gated_mlp(config, weights / "mlp"),
        )

    embedding = read_embedding(config, weights)
    blocks = tuple(block(*numbered) for numbered in enumerate(layers))
    network = language_model(config, weights, Decoder(embedding, blocks, norm(weights / "norm", hidden)))
    return replace(network, preferences=_PREFERENCES)


def read(checkpoint: Checkpoint) -> Network:
    """Read a text-only Qwen3.5 checkpoint."""
    return read_text_model(checkpoint.config, checkpoint.weights)
