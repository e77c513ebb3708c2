"""Read Llama, and the architectures that differ from it in a detail: Mistral, SmolLM3 and Phi-3."""

from dataclasses import replace
from functools import partial

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.context import KVSpec
from coremill.builder.layers.mlp import GatedMlp
from coremill.builder.layers.network import Network
from coremill.builder.readers import read_linear
from coremill.errors import CoremillError
from coremill.pipelines.text.build.dense import (
    assemble_attention,
    head_geometry,
    read_attention,
    read_dense_model,
    read_fused_mlp,
    read_gated_mlp,
)
from coremill.pipelines.text.build.rotary import read_rotary, rope_section

_KINDS = ("full_attention", "sliding_attention")


def read_text_model(config: Config, weights: Weights) -> Network:
    """Read a Llama decoder from its text config."""
    bias = config.flag("attention_bias")
    attention = partial(read_attention, config, bias=bias, output_bias=bias)
    return read_dense_model(config, weights, attention, partial(read_gated_mlp, bias=config.flag("mlp_bias")))


def read_llama(checkpoint: Checkpoint) -> Network:
    """Read Llama, and the many models that keep its class, such as SmolLM2, MiniCPM5 and Plapre."""
    return read_text_model(checkpoint.config, checkpoint.weights)


def read_mistral(checkpoint: Checkpoint) -> Network:
    """Read Mistral: Llama with a sliding window on every layer."""
    config = checkpoint.config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    window = config.size("sliding_window") if config.has("sliding_window") else None

    def attention(weights: Weights, layer: int) -> Attention:
        return replace(read_attention(config, weights, layer), window=window)

    return read_dense_model(config, checkpoint.weights, attention)


def read_smollm3(checkpoint: Checkpoint) -> Network:
    """Read SmolLM3: Llama with no RoPE in every fourth layer."""
    config = checkpoint.config.with_defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    layers, interval = config.layer_count(), config.size("no_rope_layer_interval", 4)
    rotates = config.numbers("no_rope_layers", [(layer + 1) % interval for layer in range(layers)])
    if len(rotates) < layers:
        raise CoremillError(
            f"{config.describe('no_rope_layers')} must have an entry for each of {layers} layers."
        )
    sliding = config.flag("use_sliding_window") and config.has("sliding_window")
    types = config.layer_types(_KINDS, lambda layer: _KINDS[sliding and not rotates[layer]])
    bias = config.flag("attention_bias")

    def attention(weights: Weights, layer: int) -> Attention:
        plain = read_attention(config, weights, layer, bias, output_bias=bias)
        window = config.size("sliding_window") if types[layer] == "sliding_attention" else None
        return replace(plain if rotates[layer] else plain.without_rotation(), window=window)

    mlp = partial(read_gated_mlp, bias=config.flag("mlp_bias"))
    return read_dense_model(config, checkpoint.weights, attention, mlp)


def _read_mlp(config: Config, weights: Weights) -> GatedMlp:
    return read_fused_mlp(
        config, weights / "gate_up_proj", weights / "down_proj", config.size("intermediate_size")
    )


def read_phi3(checkpoint: Checkpoint) -> Network:
    """Read Phi-3 and Phi-4: Llama with fused projections."""
    config = checkpoint.config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    hidden = config.size("hidden_size")
    num_heads, num_kv_heads, head_dim = head_geometry(config)
    rope = rope_section(config)
    if rope.has("short_factor"):  # early releases call this kind `su` or `yarn`
        rope = replace(rope, values={**rope.values, "rope_type": "longrope"})
    window = config.size("sliding_window") if config.has("sliding_window") else None

    def attention(weights: Weights, layer: int) -> Attention:
        sizes = num_heads * head_dim, num_kv_heads * head_dim, num_kv_heads * head_dim
        q, k, v = read_linear(weights / "qkv_proj", sum(sizes), hidden).split(*sizes)
        output = read_linear(weights / "o_proj", hidden, num_heads * head_dim)
        spec, rotary = KVSpec(layer, num_kv_heads, head_dim), read_rotary(rope, head_dim)
        return replace(assemble_attention(spec, q, k, v, output, rotary), window=window)

    return read_dense_model(config, checkpoint.weights, attention, _read_mlp)
