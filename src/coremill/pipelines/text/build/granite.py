"""Read Granite: Llama with a multiplier on its embeddings, attention scores, residual branches and logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.context import LayerContext, Need
from coremill.builder.layers.decoder import PreNormBlock
from coremill.builder.layers.linear import Change
from coremill.builder.layers.mlp import GatedMlp
from coremill.builder.layers.network import Network
from coremill.pipelines.text.build.dense import (
    read_attention,
    read_dense_model,
    read_fused_mlp,
    read_gated_mlp,
)


@dataclass(frozen=True)
class _Multiplied:
    """A mixer, an MLP or a norm whose result is multiplied."""

    inner: Any
    factor: float

    @property
    def needs(self) -> tuple[Need, ...]:
        return tuple(self.inner.needs)

    def with_ends(self, reading: Change, writing: Change) -> "_Multiplied":
        return replace(self, inner=self.inner.with_ends(reading, writing))

    def __call__(self, x: Tensor, ctx: LayerContext | None = None) -> Tensor:
        result: Tensor = self.inner(x, ctx) if ctx else self.inner(x)
        return result * self.factor


def _read(
    checkpoint: Checkpoint, rotates: bool, mlp: Callable[[Config, Weights], GatedMlp], mlp_name: str
) -> Network:
    config = checkpoint.config
    bias, residual = config.flag("attention_bias"), config.number("residual_multiplier", 1)

    def attention(weights: Weights, layer: int) -> Attention:
        plain = read_attention(config, weights, layer, bias, output_bias=bias)
        return replace(
            plain if rotates else plain.without_rotation(), scale=config.number("attention_multiplier", 1)
        )

    def multiplied(block: Any) -> PreNormBlock:
        mixer, feed_forward = _Multiplied(block.mixer, residual), _Multiplied(block.mlp, residual)
        return PreNormBlock(block.mixer_norm, mixer, block.mlp_norm, feed_forward)

    network = read_dense_model(config, checkpoint.weights, attention, mlp, mlp_name)
    assert network.decoder
    # The logits' divisor goes before the head, whose weight can then be shared with the embeddings.
    classes = str(config.values.get("architectures") or "ForCausalLM")
    gives_logits = "ForCausalLM" in classes and checkpoint.options.layout != "embedding"
    decoder = replace(
        network.decoder,
        embedding=replace(network.decoder.embedding, scale=config.number("embedding_multiplier", 1)),
        blocks=tuple(map(multiplied, network.decoder.blocks)),
        norm=_Multiplied(network.decoder.norm, 1 / config.number("logits_scaling", 1) if gives_logits else 1),
    )
    return replace(network, decoder=decoder)


def read(checkpoint: Checkpoint) -> Network:
    """Read a dense Granite checkpoint."""
    return _read(checkpoint, True, partial(read_gated_mlp, bias=checkpoint.config.flag("mlp_bias")), "mlp")


def read_hybrid(checkpoint: Checkpoint) -> Network:
    """Read the dense releases of Granite 4.0, which keep the hybrid's class but have no Mamba layer and no expert."""
    config = checkpoint.config.with_defaults(num_local_experts=8)
    config.refuse("num_local_experts", "a mixture of experts")
    config.layer_types(("attention", "full_attention"), lambda layer: "mamba")

    def mlp(config: Config, weights: Weights) -> GatedMlp:
        inner = config.size("shared_intermediate_size", 1024)
        return read_fused_mlp(config, weights / "input_linear", weights / "output_linear", inner)

    return _read(checkpoint, config.values.get("position_embedding_type") == "rope", mlp, "shared_mlp")
