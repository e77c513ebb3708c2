"""Gemma's blocks: a norm on both sides of each branch, and in Gemma 4 a third branch fed by the token."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext, Need, Table
from coremill.builder.layers.decoder import Layer, Mixer
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import Activation
from coremill.formats.tensors import LazyTensor


@dataclass(frozen=True)
class SandwichBlock:
    before_mixer: Layer
    mixer: Mixer
    after_mixer: Layer
    before_mlp: Layer
    mlp: Layer
    after_mlp: Layer

    @property
    def needs(self) -> tuple[Need, ...]:
        return self.mixer.needs

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = self.after_mixer(self.mixer(self.before_mixer(x), ctx)) + x
        return self.after_mlp(self.mlp(self.before_mlp(x))) + x


@dataclass(frozen=True)
class PerLayerInput:
    """Gemma 4's per-layer input: a projection of the token's embedding, plus its row of a second table.

    The projection and the table cover all layers, and `share` is this layer's columns. Each layer computes
    only those, so a chunk needs the host's rows and nothing from the chunk before it.
    """

    table: Table
    project: Linear
    norm: Layer
    share: range

    def __call__(self, ctx: LayerContext) -> Tensor:
        first, last, embeddings = self.share.start, self.share.stop, ctx.embeddings()
        projected = self.project.rows(first, last)(embeddings) * embeddings.shape[1] ** -0.5
        return (self.norm(projected) + ctx.rows(self.table).slice(1, first, last)) * 2**-0.5


@dataclass(frozen=True)
class PerLayerBranch:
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
    core: SandwichBlock
    per_layer: PerLayerBranch | None
    scalar: LazyTensor

    @property
    def needs(self) -> tuple[Need, ...]:
        return self.core.needs

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = self.core(x, ctx)
        if self.per_layer:
            x = self.per_layer(x, ctx) + x
        return x * x.graph.weight(self.scalar, *[1] * len(x.shape))
