"""Llama, and the many models that keep its class, such as SmolLM2, TinyLlama and Plapre."""

from functools import partial

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.network import Network
from coremill.pipelines.text.build.dense import read_attention, read_dense_model, read_gated_mlp


def read_text_model(config: Config, weights: Weights) -> Network:
    bias = config.flag("attention_bias")
    attention = partial(read_attention, config, bias=bias, output_bias=bias)
    return read_dense_model(config, weights, attention, partial(read_gated_mlp, bias=config.flag("mlp_bias")))


def read(checkpoint: Checkpoint) -> Network:
    return read_text_model(checkpoint.config, checkpoint.weights)
