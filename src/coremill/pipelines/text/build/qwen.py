"""Read Qwen2, Qwen2.5 and Qwen3."""

from dataclasses import replace

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.network import Network
from coremill.builder.layers.rotary import Rotary
from coremill.builder.readers import read_rms_norm
from coremill.pipelines.text.build.dense import (
    late_layer_windows,
    read_attention,
    read_dense_model,
    with_head_norms,
)


def read_text_model(config: Config, weights: Weights, rotary: Rotary | None = None) -> Network:
    """Read a Qwen3 decoder from its text config. `rotary` replaces the config's RoPE."""
    config = config.with_defaults(head_dim=128)
    windows, bias = late_layer_windows(config), config.flag("attention_bias")

    def attention(weights: Weights, layer: int) -> Attention:
        plain = read_attention(config, weights, layer, bias, output_bias=bias, rotary=rotary)
        head_dim, epsilon = plain.kv.head_dim, config.number("rms_norm_eps", 1e-6)
        norms = (read_rms_norm(weights / name, head_dim, epsilon) for name in ("q_norm", "k_norm"))
        return replace(with_head_norms(plain, *norms), window=windows[layer])

    return read_dense_model(config, weights, attention)


def read_qwen3(checkpoint: Checkpoint) -> Network:
    """Read Qwen3: Llama with an RMSNorm on each query and key head."""
    return read_text_model(checkpoint.config, checkpoint.weights)


def read_qwen2(checkpoint: Checkpoint) -> Network:
    """Read Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""
    config = checkpoint.config
    windows = late_layer_windows(config)

    def attention(weights: Weights, layer: int) -> Attention:
        return replace(read_attention(config, weights, layer, bias=True), window=windows[layer])

    return read_dense_model(config, checkpoint.weights, attention)
