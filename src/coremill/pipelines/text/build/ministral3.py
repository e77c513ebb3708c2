"""Read Ministral 3: Mistral with YaRN, and with queries that grow past the trained length."""

from dataclasses import dataclass, replace

import numpy as np

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.network import Network
from coremill.builder.layers.rotary import Rotary
from coremill.formats.tensors import Array
from coremill.pipelines.text.build.dense import read_attention, read_dense_model
from coremill.pipelines.text.build.llama import read_mistral
from coremill.pipelines.text.build.rotary import rope_section

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True, kw_only=True)
class _GrowingRotary(Rotary):
    """RoPE whose tables also multiply by 1 + beta * ln(1 + position // period), as in Llama 4."""

    beta: float
    period: int

    def tables(self, length: int) -> tuple[Array, Array]:
        growth = (1 + self.beta * np.log1p(np.arange(length) // self.period)).astype(np.float32)[:, None]
        cos, sin = super().tables(length)
        return cos * growth, sin * growth


def read(checkpoint: Checkpoint) -> Network:
    """Read a text-only Ministral 3 checkpoint."""
    config = checkpoint.config.with_defaults(
        num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5, rope_parameters=_ROPE
    )
    rope = rope_section(config)
    trained = rope.size("original_max_position_embeddings")
    beta = rope.number("llama_4_scaling_beta") if rope.values.get("llama_4_scaling_beta") else 0
    window = config.size("sliding_window") if config.has("sliding_window") else None
    options = checkpoint.options

    def for_queries(rotary: Rotary) -> Rotary:
        """Queries need tables of their own only in a context that was asked to pass the trained length."""
        if beta and "context" in options.given and max(options.ladder) > trained:
            return _GrowingRotary(**vars(rotary), beta=beta, period=trained)
        return rotary

    def attention(weights: Weights, layer: int) -> Attention:
        plain = read_attention(config, weights, layer)
        assert plain.q.rotary
        return replace(plain, q=replace(plain.q, rotary=for_queries(plain.q.rotary)), window=window)

    network = read_dense_model(config, checkpoint.weights, attention)
    assert network.decoder
    if beta and "context" not in options.given:  # the default context then stays within it
        return replace(network, decoder=replace(network.decoder, positions=trained))
    return network


def read_multimodal(checkpoint: Checkpoint) -> Network:
    """Read the text model of a `mistral3` checkpoint, which is how Ministral 3 and Mistral Small 3 are published."""
    checkpoint.weights.ignore("vision_tower.*", "multi_modal_projector.*")
    config = checkpoint.config.with_defaults(tie_word_embeddings=True).text_section()
    readers = {"ministral3": read, "mistral": read_mistral}
    return readers[config.choice("model_type", readers, "mistral")](replace(checkpoint, config=config))
