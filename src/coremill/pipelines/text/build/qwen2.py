"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.network import Network
from coremill.pipelines.text.build.dense import late_layer_windows, read_attention, read_dense_model


def read(checkpoint: Checkpoint) -> Network:
    config = checkpoint.config
    windows = late_layer_windows(config)

    def attention(weights: Weights, layer: int) -> Attention:
        return replace(read_attention(config, weights, layer, bias=True), window=windows[layer])

    return read_dense_model(config, checkpoint.weights, attention)
