"""Mistral: Llama with a sliding window on every layer."""

from dataclasses import replace

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.network import Network
from coremill.pipelines.text.build.dense import read_attention, read_dense_model


def read(checkpoint: Checkpoint) -> Network:
    config = checkpoint.config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    window = config.size("sliding_window") if config.has("sliding_window") else None

    def attention(weights: Weights, layer: int) -> Attention:
        return replace(read_attention(config, weights, layer), window=window)

    return read_dense_model(config, checkpoint.weights, attention)
