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
    """Return the scale key of the residual stream where it enters `layer`, or the final norm."""
    return f"the input of layer {layer}"


class Mixer(Protocol):
    """Anything that lets tokens see each other: attention, a recurrence, or a whole block."""

    @property
    def needs(self) -> tuple[Need, ...]:
        """What it will ask its context for, so that a layout can declare the ports first."""

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor: ...


@runtime_checkable
class ResidualBranch(Protocol):
    """A mixer or an MLP that meets the residual stream only through projections, so QuaRot can rotate it."""

    def with_ends(self, reading: Change, writing: Change) -> Any:
        """Return it with `reading` applied to its input projections, and `writing` to its output projection."""


@dataclass(frozen=True)
class PreNormBlock:
    """A transformer block with a norm before its mixer and before its MLP."""

    mixer_norm: Layer
    mixer: Mixer
    mlp_norm: Layer
    mlp: Layer

    @property
    def needs(self) -> tuple[Need, ...]:
        """What the mixer asks its context for."""
        return self.mixer.needs

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = self.mixer(self.mixer_norm(x), ctx) + x
        return self.mlp(self.mlp_norm(x)) + x

    def rotated(self, rotation: ResidualRotation) -> "PreNormBlock | None":
        """Return the block with its norm gains and the rotation folded into its weights, or None if that is not
        exact.
        """
        parts: list[Any] = []
        for norm, branch in ((self.mixer_norm, self.mixer), (self.mlp_norm, self.mlp)):
            if not (isinstance(norm, RmsNorm) and norm.weight and isinstance(branch, ResidualBranch)):
                return None
            rotated = branch.with_ends(partial(rotation.reading, norm.gain), rotation.writing)
            parts += [RmsNorm(None, norm.epsilon), rotated]
        return PreNormBlock(*parts)


@dataclass(frozen=True)
class Decoder:
    """The stack of blocks that tokens go through. With `bidirectional` it is a text encoder, which has no cache."""

    embedding: Table
    blocks: tuple[Mixer, ...]
    norm: Layer
    bidirectional: bool = False
    positions: int | None = None  # how many it has, if they are learned
    rotation: ResidualRotation | None = None  # of the residual stream (QuaRot)

    @property
    def hidden_size(self) -> int:
        """The width of the residual stream."""
        return self.embedding.rows.shape[1]

    @property
    def layers(self) -> range:
        """The indices of all layers."""
        return range(len(self.blocks))

    def needs(self, kind: type[Kind], layers: range | None = None) -> list[Kind]:
        """Return the distinct needs of one kind, such as `KVSpec`, of these layers or of all, in order."""
        chosen = self.layers if layers is None else layers
        asked = (need for layer in chosen for need in self.blocks[layer].needs)
        return list(dict.fromkeys(need for need in asked if isinstance(need, kind)))

    def rotated(self) -> "Decoder | None":
        """Return the same function with its residual stream rotated, or None if that is not exact, as with
        post-norms.
        """
        rotation = ResidualRotation.of(self.hidden_size)
        blocks = [
            block.rotated(rotation) if isinstance(block, PreNormBlock) else None for block in self.blocks
        ]
        rotated = tuple(filter(None, blocks))
        return replace(self, blocks=rotated, rotation=rotation) if len(rotated) == len(blocks) else None

    def run(self, x: Tensor, ctx: LayerContext, layers: range) -> Tensor:
        """Build the blocks of `layers` on the residual stream `x`."""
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
