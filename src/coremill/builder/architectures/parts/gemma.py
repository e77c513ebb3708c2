"""What Gemma 3 and Gemma 4 spell alike."""

from collections.abc import Callable
from dataclasses import replace

from coremill.builder.architectures.parts.dense import read_gated_mlp
from coremill.builder.checkpoint import Config, Weights
from coremill.builder.layers.decoder import Decoder, Layer, Mixer
from coremill.builder.layers.gemma import SandwichBlock
from coremill.builder.layers.mlp import Activation
from coremill.builder.layers.network import Network
from coremill.builder.readers import language_model, read_activation, read_embedding

FULL, SLIDING = "full_attention", "sliding_attention"
# Multimodal checkpoints leave out whatever equals these.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}


def read_layer_types(config: Config, period: int) -> list[str]:
    return config.layer_types((FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % period else FULL)


def read_window(config: Config, layer_type: str) -> int | None:
    return config.size("sliding_window") if layer_type == SLIDING else None


def read_gemma_activation(config: Config) -> Activation:
    return read_activation(config, "hidden_activation", "gelu_pytorch_tanh")


def read_sandwich_block(
    config: Config, weights: Weights, attention: Mixer, norm: Callable[[Weights], Layer]
) -> SandwichBlock:
    return SandwichBlock(
        norm(weights / "input_layernorm"),
        attention,
        norm(weights / "post_attention_layernorm"),
        norm(weights / "pre_feedforward_layernorm"),
        replace(read_gated_mlp(config, weights / "mlp"), activation=read_gemma_activation(config)),
        norm(weights / "post_feedforward_layernorm"),
    )


def assemble_model(config: Config, weights: Weights, blocks: list[Mixer], norm: Layer) -> Network:
    embedding = read_embedding(config, weights, scale=config.size("hidden_size") ** 0.5)
    cap = config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else None
    return language_model(config, weights, Decoder(embedding, tuple(blocks), norm), cap)
