"""Vision towers and their preprocessor settings. The host cuts the patches, so no tower needs a convolution."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor, concat
from coremill.builder.layers.context import Table
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderBlock, Rotation
from coremill.builder.layers.linear import Linear, to_channels, to_rows
from coremill.builder.layers.network import DeclareInput
from coremill.builder.layouts.bundle import POSITION_TABLES, BundleBuilder
from coremill.builder.layouts.components import component_function
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_conv
from coremill.errors import CoremillError, warn
from coremill.formats.manifest import Plan
from coremill.formats.manifest.recipes import VISION
from coremill.formats.mil import Function, Variable
from coremill.formats.tensors import LazyTensor
from coremill.pipelines.vision.recipe import POSITION_TABLE, Colour, GridRecipe, Pixels, TileRecipe
from coremill.utils.units import format_bytes

CHANNELS = 3
USUAL_PATCHES = 4096  # a megapixel. The cost of attention grows with the square of this
_LADDER = (1024, USUAL_PATCHES, 8192)
_MOST_PATCHES = 1 << 15  # attention sums a weight of up to 1 for each, in fp16


def _working_bytes(function: Function) -> int:
    """Return the most bytes that a function's inputs and results take at once, if each is freed after its last use."""
    live: set[Variable] = set(function.outputs)
    held = peak = sum(each.type.byte_count for each in live)
    for operation in reversed(function.operations):
        used = {each for each in operation.arguments() if isinstance(each, Variable)} - live
        made = live.intersection(operation.outputs)
        held += sum(each.type.byte_count for each in used)
        peak = max(peak, held)
        held -= sum(each.type.byte_count for each in made)
        live = (live | used) - made
    return peak


@dataclass(frozen=True)
class Tap:
    """A projector on the output of one of a tower's blocks, for a deepstack feature. Its norm sees joined patches."""

    block: int
    norm: Layer
    project: Layer


@dataclass(frozen=True)
class Tower:
    """A vision transformer, with the projector that merges its patches into the decoder's input embeddings."""

    embed: Linear
    blocks: tuple[EncoderBlock, ...]
    norm: Layer
    merged: int  # this many neighbouring patches are joined before `project`
    project: Layer
    taps: tuple[Tap, ...] = ()

    def _joined(self, x: Tensor) -> Tensor:
        return to_channels(to_rows(x).reshape(-1, self.merged * x.shape[1]))

    def __call__(
        self, pixels: Tensor, positions: Tensor, mask: Tensor | None = None, rotation: Rotation | None = None
    ) -> Tensor:
        """Encode patches, of which `pixels` and `positions` have a row each. The taps' features follow each vector."""
        x, features = self.embed(to_channels(pixels)) + to_channels(positions), list[Tensor]()
        for number, block in enumerate(self.blocks):
            with x.graph.scope(f"block_{number}"):
                x = block(x, mask, rotation)
                features += (
                    tap.project(tap.norm(self._joined(x))) for tap in self.taps if tap.block == number
                )
        vectors = self.project(self._joined(self.norm(x)))
        return concat([each.unscaled() for each in (vectors, *features)], 1) if features else vectors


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

    def _sizes(self, context: int, asked: int | tuple[int, ...] | None) -> list[int]:
        """Return the counts of patches to build, smallest first."""
        square = self.recipe.merge**2
        if asked is None:
            # A picture takes a quarter of a long context, and up to three quarters of a short one.
            tokens = max(context // 4, min(context * 3 // 4, USUAL_PATCHES // square))
            useful = min(self.recipe.patches, self.recipe.max_pixels // self.recipe.patch**2)
            most = square * max(1, min(useful // square, tokens))
            return [*(size for size in _LADDER if size * 3 <= most * 2 and size % square == 0), most]
        sizes = list(asked) if isinstance(asked, tuple) else [asked]
        for size in sizes:
            if size % square or size > _MOST_PATCHES:
                raise CoremillError(
                    f"`patches` is {size}. Give a multiple of {square}, up to {_MOST_PATCHES}."
                )
        if sizes[-1] // square >= context:
            raise CoremillError(
                f"{sizes[-1]} patches make {sizes[-1] // square} tokens, which fill a context of {context}. "
                "Lower `patches`, or raise `context`."
            )
        return sizes

    def add_to(self, bundle: BundleBuilder, options: ConvertOptions) -> None:
        """Add the tower's package, with a function and a plan for each count of `patches`."""
        *smaller, most = self._sizes(bundle.context, options.given.get("patches"))
        sizes = {"main": most} | {f"window_{size}": size for size in smaller}
        functions = (
            component_function(bundle, self.with_recipe(patches=n), name) for name, n in sizes.items()
        )
        calls = bundle.add_package(f"{VISION}.mlpackage", *functions)
        bundle.recipe = recipe = self.with_recipe(patches=most, windows=tuple(smaller)).recipe
        for size, call in zip(sizes.values(), calls, strict=True):
            bundle.plans[recipe.window_for(size)[0]] = Plan(1, (call,))
        for table in self.tables:
            bundle.add_table(table, POSITION_TABLES)
        built = bundle.programs[calls[0].package].functions
        needs = (
            f"{format_bytes(_working_bytes(built[name]))} at {sizes[name]:,}"
            for name in sorted(sizes, key=sizes.__getitem__)
        )
        bundle.remarks.append(
            f"While it reads a picture, the tower's tensors add {', '.join(needs)} patches."
        )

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
