"""Phi-3 and Phi-4: Llama with fused projections."""

from dataclasses import replace

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.context import KVSpec
from coremill.builder.layers.mlp import GatedMlp
from coremill.builder.layers.network import Network
from coremill.builder.readers import read_activation, read_linear
from coremill.pipelines.text.build.dense import assemble_attention, head_geometry, read_dense_model
from coremill.pipelines.text.build.rotary import read_rotary, rope_section


def _read_mlp(config: Config, weights: Weights) -> GatedMlp:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    gate, up = read_linear(weights / "gate_up_proj", 2 * inner, hidden).split(inner, inner)
    return GatedMlp(gate, up, read_linear(weights / "down_proj", hidden, inner), read_activation(config))


def read(checkpoint: Checkpoint) -> Network:
    config = checkpoint.config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    hidden, (num_heads, num_kv_heads, head_dim) = config.size("hidden_size"), head_geometry(config)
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
