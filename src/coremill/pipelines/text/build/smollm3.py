"""SmolLM3: Llama with no rotation in every fourth layer."""

from dataclasses import replace
from functools import partial

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.network import Network
from coremill.errors import CoremillError
from coremill.pipelines.text.build.dense import read_attention, read_dense_model, read_gated_mlp

_KINDS = ("full_attention", "sliding_attention")


def read(checkpoint: Checkpoint) -> Network:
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
