"""The blocks and checkpoint readers that Gemma 2, 3 and 4 are built from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from coremill.builder.checkpoint import Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext, Need, Table
from coremill.builder.layers.decoder import Decoder, Layer, Mixer
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import Activation
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.readers import language_model, read_activation, read_embedding
from coremill.formats.tensors import LazyTensor
from coremill.pipelines.text.build.dense import read_gated_mlp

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


@dataclass(frozen=True)
class SandwichBlock:
    """A decoder block with a norm both before and after its attention and its MLP."""

    before_mixer: Layer
    mixer: Mixer
    after_mixer: Layer
    before_mlp: Layer
    mlp: Layer
    after_mlp: Layer

    @property
    def needs(self) -> tuple[Need, ...]:
        """What its attention needs from the layout."""
        return self.mixer.needs

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = self.after_mixer(self.mixer(self.before_mixer(x), ctx)) + x
        return self.after_mlp(self.mlp(self.before_mlp(x))) + x


@dataclass(frozen=True)
class PerLayerInput:
    """Gemma 4's per-layer input: a projection of the token's embedding, plus its row of any second table.

    The projection and the table cover all layers, and `share` is this layer's columns. Each layer computes
    only those, so a chunk needs the host's rows and nothing from the chunk before it.
    """

    table: Table | None
    project: Linear
    norm: Layer
    share: range

    def __call__(self, ctx: LayerContext) -> Tensor:
        first = self.share.start
        last = self.share.stop
        embeddings = ctx.embeddings()
        projected = self.project.rows(first, last)(embeddings) * embeddings.shape[1] ** -0.5
        if self.table is None:
            return self.norm(projected)
        return (self.norm(projected) + ctx.rows(self.table).slice(1, first, last)) * 2**-0.5


@dataclass(frozen=True)
class PerLayerBranch:
    """The gated residual branch that adds Gemma 4's per-layer input."""

    gate: Linear
    activation: Activation
    input: PerLayerInput
    output: Linear
    norm: Layer

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        given = self.input(ctx)  # first, as a layout may have no port for it
        return self.norm(self.output(self.activation(self.gate(x)) * given))


@dataclass(frozen=True)
class Gemma4Block:
    """A Gemma 4 block: a sandwich block, an optional per-layer branch, and a learned output scale."""

    core: SandwichBlock
    per_layer: PerLayerBranch | None
    scalar: LazyTensor

    @property
    def needs(self) -> tuple[Need, ...]:
        """What its attention needs from the layout."""
        return self.core.needs

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = self.core(x, ctx)
        if self.per_layer:
            x = self.per_layer(x, ctx) + x
        return x * x.graph.weight(self.scalar, *[1] * len(x.shape))


def read_layer_types(config: Config, period: int) -> list[str]:
    """Return each layer's attention type. By default, one in every `period` is full and the rest slide."""
    return config.layer_types((FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % period else FULL)


def read_window(config: Config, layer_type: str) -> int | None:
    """Return the sliding window of a layer type, or None for full attention."""
    return config.size("sliding_window") if layer_type == SLIDING else None


def read_offset_norm(config: Config, width: int, weights: Weights) -> RmsNorm:
    """Read an RMSNorm that stores its gain less 1, as in Gemma 2 and 3."""
    gain = weights.take("weight", width).map("+1", lambda stored: stored + 1)
    return RmsNorm(gain, config.number("rms_norm_eps"))


def read_gemma_activation(config: Config) -> Activation:
    """Return the MLP's activation, which defaults to GELU's tanh approximation."""
    return read_activation(config, "hidden_activation", "gelu_pytorch_tanh")


def read_sandwich_block(
    config: Config, weights: Weights, attention: Mixer, norm: Callable[[Weights], Layer]
) -> SandwichBlock:
    """Read the four norms and the MLP around an attention layer."""
    return SandwichBlock(
        norm(weights / "input_layernorm"),
        attention,
        norm(weights / "post_attention_layernorm"),
        norm(weights / "pre_feedforward_layernorm"),
        replace(read_gated_mlp(config, weights / "mlp"), activation=read_gemma_activation(config)),
        norm(weights / "post_feedforward_layernorm"),
    )


def assemble_model(config: Config, weights: Weights, blocks: list[Mixer], norm: Layer) -> Network:
    """Put blocks between Gemma's scaled embeddings and its LM head, with any logit soft cap."""
    embedding = read_embedding(config, weights, scale=config.size("hidden_size") ** 0.5)
    cap = config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else None
    return language_model(config, weights, Decoder(embedding, tuple(blocks), norm), cap)
