"""Vision towers and their preprocessor settings. The host cuts the patches, so no tower needs a convolution."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import Table
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderBlock, Rotation, run_blocks
from coremill.builder.layers.linear import Linear, to_channels, to_rows
from coremill.builder.layers.network import DeclareInput
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.components import add_component
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_conv
from coremill.errors import CoremillError, warn
from coremill.formats.manifest.recipes import VISION
from coremill.formats.tensors import LazyTensor
from coremill.pipelines.vision.recipe import POSITION_TABLE, Colour, GridRecipe, Pixels, TileRecipe

CHANNELS = 3
_MOST_PATCHES = 16384  # G6: the longest axis that every Neural Engine takes


@dataclass(frozen=True)
class Tower:
    """A vision transformer, with the projector that merges its patches into the decoder's input embeddings."""

    embed: Linear
    blocks: tuple[EncoderBlock, ...]
    norm: Layer
    merged: int  # this many neighbouring patches are joined before `project`
    project: Layer

    def __call__(
        self, pixels: Tensor, positions: Tensor, mask: Tensor | None = None, rotation: Rotation | None = None
    ) -> Tensor:
        """Encode patches. `pixels` and `positions` have a row for each."""
        x = run_blocks(self.blocks, self.embed(to_channels(pixels)) + to_channels(positions), mask, rotation)
        return self.project(to_channels(to_rows(self.norm(x)).reshape(-1, self.merged * x.shape[1])))


@dataclass(frozen=True)
class GridEncoder:
    """A vision encoder for pictures of any shape. All that depends on the shape is an input, so one graph serves."""

    tower: Tower
    positions: LazyTensor  # a square grid's rows
    recipe: GridRecipe
    name: str = VISION

    @property
    def tables(self) -> tuple[Table, ...]:
        """The position embeddings, which the host interpolates for each picture."""
        return (Table(POSITION_TABLE, self.positions),)

    def with_recipe(self, **changes: Any) -> Self:
        """Return a copy with some of its recipe's fields changed."""
        return replace(self, recipe=msgspec.structs.replace(self.recipe, **changes))

    def add_to(self, bundle: BundleBuilder, options: ConvertOptions) -> None:
        """Add the tower at the size of `patches`. By default, a picture leaves a quarter of the context for text."""
        patches = options.patches
        square = self.recipe.merge**2
        if patches is None:
            useful = min(self.recipe.patches, self.recipe.max_pixels // self.recipe.patch**2)
            patches = square * max(1, min(useful // square, bundle.context * 3 // 4))
        elif patches % square or patches > _MOST_PATCHES:
            raise CoremillError(
                f"`patches` is {patches}. Give a multiple of {square}, up to {_MOST_PATCHES}."
            )
        elif patches // square >= bundle.context:
            raise CoremillError(
                f"{patches} patches make {patches // square} tokens, which fill a context of {bundle.context}. "
                "Lower `patches`, or raise `context`."
            )
        add_component(bundle, self.with_recipe(patches=patches))

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        patches = self.recipe.patches
        pixels = given("pixels", (1, patches, self.tower.embed.weight.shape[1]))
        positions = given("positions", (1, patches, self.positions.shape[1]))
        cos, sin = (given(name, (1, 1, patches, self.recipe.head_dim)) for name in ("cos", "sin"))
        mask = None if self.recipe.fixed_size else given("mask", (1, 1, 1, patches))
        return {"vectors": self.tower(pixels, positions, mask, (cos, sin))}


@dataclass(frozen=True)
class TileEncoder:
    """A vision encoder for one square tile of a fixed size."""

    tower: Tower
    positions: LazyTensor  # in the order of the patches
    recipe: TileRecipe
    name: str = VISION
    tables: tuple[Table, ...] = ()

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        patches, width = self.positions.shape
        pixels = given("pixels", (1, patches, self.tower.embed.weight.shape[1]))
        return {"vectors": self.tower(pixels, pixels.graph.weight(self.positions, 1, patches, 1, width))}


def read_preprocessor(checkpoint: Checkpoint, usual: dict[str, object]) -> Config:
    """Read the image processor's config, from either of its files. `usual` is for a checkpoint with neither."""
    combined = checkpoint.folder / "processor_config.json"
    own = checkpoint.folder / "preprocessor_config.json"
    if combined.exists() and (processor := Config.read(combined)).has("image_processor"):
        return processor.section("image_processor")
    if own.exists():
        return Config.read(own)
    warn(
        f"{checkpoint.location.name} has no {own.name}, so images will be prepared as for this family's "
        "published models. Add the model's own file if it differs."
    )
    return Config(usual, own)


def _colour(config: Config, key: str, default: Colour) -> Colour:
    single = isinstance(config.values.get(key), int | float)
    values = [config.values[key]] * CHANNELS if single else config.numbers(key, list(default))
    if len(values) != CHANNELS or (key == "image_std" and min(values) <= 0):
        raise CoremillError(f"{config.describe(key)} is {values}. Restore the model's own three values.")
    return float(values[0]), float(values[1]), float(values[2])


def read_pixels(config: Config, mean: Colour, std: Colour, resample: int) -> Pixels:
    """Read how pixels are rescaled and normalised. The other arguments are the family's defaults."""
    normalize, resample = config.flag("do_normalize", True), config.integer("resample", resample)
    if resample > 5:
        raise CoremillError(f"{config.describe('resample')} is {resample}, and Pillow's filters are 0 to 5.")
    return Pixels(
        config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1.0,
        _colour(config, "image_mean", mean) if normalize else (0.0, 0.0, 0.0),
        _colour(config, "image_std", std) if normalize else (1.0, 1.0, 1.0),
        resample,
    )


def read_patch_projection(weights: Weights, width: int, *kernel: int) -> Linear:
    """Read the patch embedding's convolution as a linear layer over flattened, channel-first patches."""
    weight = read_conv(weights, width, CHANNELS, *kernel)
    return Linear(weight.with_row_shape(CHANNELS * math.prod(kernel)), weights.take("bias", width))


def head_count(config: Config, key: str, multiple: int = 1) -> int:
    """Return the number of heads, and check that the head dimension is a multiple of `multiple`."""
    heads, width = config.size(key), config.size("hidden_size")
    if width % (heads * multiple):
        raise CoremillError(f"{config.describe(key)} is {heads}, which does not suit a width of {width}.")
    return heads
