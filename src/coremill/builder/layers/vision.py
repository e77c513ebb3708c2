"""Vision towers. The host cuts the picture into patches, so no tower needs a strided or 3-D convolution."""

from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import Table
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderBlock, Rotation, run_blocks
from coremill.builder.layers.linear import Linear, to_channels, to_rows
from coremill.builder.layers.network import DeclareInput
from coremill.formats.manifest.recipes import POSITION_TABLE, VISION, GridRecipe, TileRecipe
from coremill.formats.tensors import LazyTensor


@dataclass(frozen=True)
class Tower:
    embed: Linear
    blocks: tuple[EncoderBlock, ...]
    norm: Layer
    merged: int  # this many neighbouring patches are joined before `project`
    project: Layer

    def __call__(
        self, pixels: Tensor, positions: Tensor, mask: Tensor | None = None, rotation: Rotation | None = None
    ) -> Tensor:
        """`pixels` and `positions` have a row for each patch."""
        x = run_blocks(self.blocks, self.embed(to_channels(pixels)) + to_channels(positions), mask, rotation)
        return self.project(to_channels(to_rows(self.norm(x)).reshape(-1, self.merged * x.shape[1])))


@dataclass(frozen=True)
class GridEncoder:
    """One graph for pictures of any shape: all that depends on the shape is an input."""

    tower: Tower
    positions: LazyTensor  # a square grid's rows
    recipe: GridRecipe
    name: str = VISION

    @property
    def tables(self) -> tuple[Table, ...]:
        return (Table(POSITION_TABLE, self.positions),)

    def with_recipe(self, **changes: Any) -> Self:
        return replace(self, recipe=msgspec.structs.replace(self.recipe, **changes))

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        patches = self.recipe.patches
        pixels = given("pixels", (1, patches, self.tower.embed.weight.shape[1]))
        positions = given("positions", (1, patches, self.positions.shape[1]))
        cos, sin = (given(name, (1, 1, patches, self.recipe.head_dim)) for name in ("cos", "sin"))
        mask = None if self.recipe.fixed_size else given("mask", (1, 1, 1, patches))
        return {"vectors": self.tower(pixels, positions, mask, (cos, sin))}


@dataclass(frozen=True)
class TileEncoder:
    """Reads one square tile."""

    tower: Tower
    positions: LazyTensor  # in the order of the patches
    recipe: TileRecipe
    name: str = VISION
    tables: tuple[Table, ...] = ()

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        patches, width = self.positions.shape
        pixels = given("pixels", (1, patches, self.tower.embed.weight.shape[1]))
        return {"vectors": self.tower(pixels, pixels.graph.weight(self.positions, 1, patches, 1, width))}
