"""The decoder that an architecture returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar, runtime_checkable

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext, Need, Table
from coremill.builder.layers.linear import Change
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.layers.rotation import ResidualRotation

Layer = Callable[[Tensor], Tensor]
Kind = TypeVar("Kind", bound=Need)


def residual_key(layer: int) -> str:
    """The key of the scale that range fitting gives the residual that enters `layer`, or the final norm."""
    return f"the input of layer {layer}"


class Mixer(Protocol):
    """Anything that lets tokens see each other: attention, a recurrence, or a whole block."""

    @property
    def needs(self) -> tuple[Need, ...]:
        """What it will ask its context for, so that a layout can declare the ports first."""

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor: ...


@runtime_checkable
class ResidualBranch(Protocol):
    """A mixer or an MLP that meets the residual only through projections."""

    def with_ends(self, reading: Change, writing: Change) -> Any:
        """With those changed that read its input, and the one that gives its result."""


@dataclass(frozen=True)
class PreNormBlock:
    mixer_norm: Layer
    mixer: Mixer
    mlp_norm: Layer
    mlp: Layer

    @property
    def needs(self) -> tuple[Need, ...]:
        return self.mixer.needs

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = self.mixer(self.mixer_norm(x), ctx) + x
        return self.mlp(self.mlp_norm(x)) + x

    def rotated(self, rotation: ResidualRotation) -> "PreNormBlock | None":
        parts: list[Any] = []
        for norm, branch in ((self.mixer_norm, self.mixer), (self.mlp_norm, self.mlp)):
            if not (isinstance(norm, RmsNorm) and norm.weight and isinstance(branch, ResidualBranch)):
                return None
            turned = branch.with_ends(partial(rotation.reading, norm.gain), rotation.writing)
            parts += [RmsNorm(None, norm.epsilon), turned]
        return PreNormBlock(*parts)


@dataclass(frozen=True)
class Decoder:
    """The stack of blocks that tokens go through. With `bidirectional` it is a text encoder, which has no cache."""

    embedding: Table
    blocks: tuple[Mixer, ...]
    norm: Layer
    bidirectional: bool = False
    positions: int | None = None  # how many it has, if they are learned
    rotation: ResidualRotation | None = None  # of the residual between the layers

    @property
    def hidden_size(self) -> int:
        return self.embedding.rows.shape[1]

    @property
    def layers(self) -> range:
        return range(len(self.blocks))

    def needs(self, kind: type[Kind], layers: range | None = None) -> list[Kind]:
        """The KV specs, recurrent states or rotaries of these layers or of all, in order and each once."""
        asked = (
            need for layer in (self.layers if layers is None else layers) for need in self.blocks[layer].needs
        )
        return list(dict.fromkeys(need for need in asked if isinstance(need, kind)))

    def rotated(self) -> "Decoder | None":
        """The same function with its residual turned. None if that is not exact, as where a norm follows a branch."""
        rotation = ResidualRotation.of(self.hidden_size)
        blocks = [
            block.rotated(rotation) if isinstance(block, PreNormBlock) else None for block in self.blocks
        ]
        turned = tuple(filter(None, blocks))
        return replace(self, blocks=turned, rotation=rotation) if len(turned) == len(blocks) else None

    def run(self, x: Tensor, ctx: LayerContext, layers: range) -> Tensor:
        if self.rotation and layers.start == 0:
            x = self.rotation(x)
        x = x.rescaled(residual_key(layers.start))
        for layer in layers:
            with x.graph.scope(f"layer_{layer}"):
                x = self.blocks[layer](x, ctx).rescaled(residual_key(layer + 1))
            x.graph.label(x, f"layer_{layer}_output")
        if self.rotation and layers.stop == len(self.blocks):
            x = self.rotation.inverse(x).rescaled(residual_key(layers.stop))
        return x
