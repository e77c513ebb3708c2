"""Resize and cut a picture into a tower's inputs, as transformers' preprocessors do, and encode it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from coremill.errors import CoremillError, warn
from coremill.formats.manifest.recipes import VISION, filled
from coremill.formats.manifest.roles import MASK_VALUE
from coremill.formats.tensors import Array
from coremill.media.images import Page
from coremill.pipelines.vision.patch_grid import (
    Size,
    first_size,
    fitted_size,
    natural_size,
    patch_order,
    position_inputs,
)
from coremill.pipelines.vision.recipe import POSITION_TABLE, FirstResize, GridRecipe, TileRecipe, VisionRecipe
from coremill.runtime.marks import Verbatim
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens, fill_placeholders, require_finite_embeddings
from coremill.runtime.tables import Tables
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils import progress

_LONGEST_TILED_EDGE = 4096


def token_text(tokenizer: Tokenizer, id: int) -> str:
    """Return the text of one token, even a special one."""
    return tokenizer.decode([id], keep_special=True)


def framed(tokenizer: Tokenizer, recipe: GridRecipe, count: int = 1) -> str:
    """Return `count` placeholders between the special tokens that start and end a picture."""
    start, pad, end = (token_text(tokenizer, id) for id in (recipe.start_id, recipe.image_id, recipe.end_id))
    return start + pad * count + end


def _resized(picture: Image.Image, size: Size, recipe: VisionRecipe) -> Image.Image:
    return picture.resize(size[::-1], Image.Resampling(recipe.pixels.resample))


def _patch_rows(picture: Image.Image, recipe: VisionRecipe, frames: int = 1) -> Array:
    """Normalise a picture, and cut it into [patches, channel * frame * y * x]."""
    pixels, patch = recipe.pixels, recipe.patch
    rows, columns = picture.height // patch, picture.width // patch
    levels = ((np.arange(256)[:, None] * pixels.rescale - pixels.mean) / pixels.std).astype(np.float32)
    values = levels[np.asarray(picture), np.arange(3)].reshape(rows, patch, columns, patch, 3)
    patches = values.transpose(0, 2, 4, 1, 3).reshape(rows * columns, 3, 1, patch * patch)
    ordered = patches[patch_order(rows, columns, recipe.merge)]
    return np.repeat(ordered, frames, axis=2).reshape(rows * columns, -1)


@dataclass(frozen=True)
class GridView:
    """A picture as one grid of patches. Its tokens have a row and a column as their M-RoPE positions."""

    recipe: GridRecipe
    picture: Image.Image
    is_natural: bool  # whether the model's own preprocessor would choose this size

    @staticmethod
    def of(page: Page, recipe: GridRecipe, first: FirstResize | None = None) -> "GridView":
        """Resize a page for the bundle, and warn if that is not the model's own size for it."""
        picture = page.picture
        if first and not recipe.fixed_size:
            picture = picture.resize(first_size(picture.size[::-1], first)[::-1], Image.Resampling.LANCZOS)
        size = picture.height, picture.width
        (height, width), natural = fitted_size(size, recipe), natural_size(size, recipe)
        if (height, width) != natural:
            needed = natural[0] * natural[1] // recipe.patch**2
            cause = (
                'is stretched to {}, the one size that this layout takes. `layout="native"` takes any shape.'
                if recipe.fixed_size
                else f"needs {needed} patches and this bundle takes {recipe.patches}, so it is scaled down "
                "to {}. Convert with a larger `patches` to keep more detail."
            )
            warn(
                f"{page.name} ({page.picture.width}x{page.picture.height}) {cause.format(f'{width}x{height}')}"
            )
        return GridView(recipe, _resized(picture, (height, width), recipe), (height, width) == natural)

    @property
    def _grid(self) -> Size:
        unit = self.recipe.patch * self.recipe.merge
        return self.picture.height // unit, self.picture.width // unit

    @property
    def vector_count(self) -> int:
        """How many input embeddings the picture gives."""
        return math.prod(self._grid)

    @property
    def plan(self) -> str:
        """The smallest of the encoder's plans that holds the picture."""
        return self.recipe.window_for(self.vector_count * self.recipe.merge**2)[0]

    def inputs(self, tables: Tables) -> Iterator[dict[str, Array]]:
        """Yield the inputs of the encoder's one call, padded to its number of patches."""
        recipe = self.recipe
        pixels = _patch_rows(self.picture, recipe, recipe.frames)
        if recipe.fixed_size:  # the package holds the rest
            yield {"pixels": pixels}
            return
        size, padding = (
            (self.picture.height, self.picture.width),
            recipe.window_for(len(pixels))[1] - len(pixels),
        )
        real = {"pixels": pixels, **position_inputs(size, tables[POSITION_TABLE].floats(), recipe)}
        mask = np.pad(np.zeros(len(pixels), np.float32), (0, padding), constant_values=MASK_VALUE)
        yield {"mask": mask, **{name: np.pad(rows, ((0, padding), (0, 0))) for name, rows in real.items()}}

    def markup(self, tokenizer: Tokenizer) -> str:
        """Return the text that replaces the one placeholder that a chat template writes."""
        return token_text(tokenizer, self.recipe.image_id) * self.vector_count

    def prompt_ids(self, tokenizer: Tokenizer, instruction: str) -> list[int]:
        """Return the token ids of a user's turn with the picture and an instruction."""
        recipe = self.recipe
        content = Verbatim(framed(tokenizer, recipe, self.vector_count) + tokenizer.guard(instruction))
        if tokenizer.has_chat_template:
            return tokenizer.encode_chat([{"role": "user", "content": content}])
        return tokenizer.encode_rendered(filled(recipe.turn, content=content))

    def positioned(self, tokens: Tokens) -> Tokens:
        """Give the picture's tokens M-RoPE positions. The text after it continues from its longer side."""
        places = np.flatnonzero(tokens.ids == self.recipe.image_id)
        first, after = int(places[0]), int(places[-1]) + 1
        if after - first != len(places):
            raise CoremillError("The image's placeholders must follow one another, with no text between.")
        positions = tokens.positions.copy()
        positions[:, first:after] = first + np.indices((1, *self._grid)).reshape(3, -1)
        positions[:, after:] -= len(places) - max(self._grid)
        return replace(tokens, positions=positions)


def _shorter_side(size: Size, longest: int) -> int:
    """Return the shorter side of `size`, rounded down, once its longer side is scaled to `longest`."""
    ratio = size[1] / size[0]
    return int(longest / ratio if size[1] >= size[0] else longest * ratio)


def _oriented(like: Size, longer: int, shorter: int) -> Size:
    return (shorter, longer) if like[1] >= like[0] else (longer, shorter)


def _with_longest_edge(size: Size, longest: int) -> Size:
    shorter = _shorter_side(size, longest)
    size = _oriented(size, longest, max(1, shorter + shorter % 2))
    if longest <= _LONGEST_TILED_EDGE:
        return size
    return _oriented(size, _LONGEST_TILED_EDGE, max(1, _shorter_side(size, _LONGEST_TILED_EDGE)))


def _in_whole_tiles(size: Size, tile: int) -> Size:
    longer = math.ceil(max(size) / tile) * tile
    return _oriented(size, longer, max(1, math.ceil(_shorter_side(size, longer) / tile)) * tile)


@dataclass(frozen=True)
class TileView:
    """A picture as rows of tiles, and then whole as one more. Its tokens are positioned as text is."""

    recipe: TileRecipe
    picture: Image.Image
    rows: int
    columns: int
    plan = VISION

    @staticmethod
    def of(page: Page, recipe: TileRecipe) -> "TileView":
        """Resize a page to whole tiles, as Idefics3's preprocessor does."""
        picture, tile = page.picture, recipe.tile
        if recipe.longest_edge:
            picture = _resized(picture, _with_longest_edge(picture.size[::-1], recipe.longest_edge), recipe)
        if recipe.split:
            picture = _resized(picture, _in_whole_tiles(picture.size[::-1], tile), recipe)
            if max(picture.size) > tile:
                return TileView(recipe, picture, picture.height // tile, picture.width // tile)
        return TileView(recipe, picture, 0, 0)

    @property
    def _vectors_per_tile(self) -> int:
        return (self.recipe.tile // (self.recipe.patch * self.recipe.merge)) ** 2

    @property
    def vector_count(self) -> int:
        """How many input embeddings the picture gives."""
        return (self.rows * self.columns + 1) * self._vectors_per_tile

    def inputs(self, tables: Tables) -> Iterator[dict[str, Array]]:
        """Yield the encoder's inputs for each tile, and then for the whole picture."""
        tile = self.recipe.tile
        for row, column in np.ndindex(self.rows, self.columns):
            left, top = column * tile, row * tile
            crop = self.picture.crop((left, top, left + tile, top + tile))
            yield {"pixels": _patch_rows(crop, self.recipe)}
        yield {"pixels": _patch_rows(_resized(self.picture, (tile, tile), self.recipe), self.recipe)}

    def markup(self, tokenizer: Tokenizer) -> str:
        """Return the text that replaces the one placeholder that a chat template writes."""
        markup = self.recipe.markup
        pads = token_text(tokenizer, self.recipe.image_id) * self._vectors_per_tile
        rows = [
            "".join(filled(markup.tile, row=row + 1, column=n + 1, image=pads) for n in range(self.columns))
            + markup.row_end
            for row in range(self.rows)
        ]
        return "".join(rows) + markup.tiles_end * bool(rows) + filled(markup.whole, image=pads)

    def prompt_ids(self, tokenizer: Tokenizer, instruction: str) -> list[int]:
        """Return the token ids of a user's turn with the picture and an instruction."""
        image = token_text(tokenizer, self.recipe.image_id)
        content = [{"type": "image"}, {"type": "text", "text": instruction}]
        text = tokenizer.render([{"role": "user", "content": content}])
        return tokenizer.encode_rendered(text.replace(image, self.markup(tokenizer), 1))

    def positioned(self, tokens: Tokens) -> Tokens:
        """Return the tokens unchanged, as tiles need no positions of their own."""
        return tokens


View = GridView | TileView


def view_of(page: Page, recipe: VisionRecipe, first: FirstResize | None = None) -> View:
    """Resize a page in the way that a recipe calls for. A grid can have another resize `first`."""
    return GridView.of(page, recipe, first) if isinstance(recipe, GridRecipe) else TileView.of(page, recipe)


def image_vectors(runner: Runner, view: View) -> Array:
    """Encode a picture into input embeddings, as float32 [vectors, width]. Any deepstack features widen each."""
    runner.manifest.plan(view.plan)  # raises if the bundle lacks it
    activity, pieces = "Encoding the image", list[Array]()
    for given in view.inputs(runner.tables):
        progress.report(activity, sum(map(len, pieces)), view.vector_count)
        vectors = runner.run(view.plan, Step.of_inputs(given)).result("vectors")
        pieces.append(vectors.reshape(-1, vectors.shape[-1]))
    progress.report(activity, view.vector_count, view.vector_count)
    return np.concatenate(pieces, dtype=np.float32)[: view.vector_count]


def with_deepstack(tokens: Tokens, recipe: VisionRecipe) -> Tokens:
    """Part each of the tower's vectors into its input embedding and its deepstack features, which are as wide."""
    if not (isinstance(recipe, GridRecipe) and recipe.deepstack):
        return tokens
    return replace(
        tokens, vectors={at: each.reshape(1 + recipe.deepstack, -1) for at, each in tokens.vectors.items()}
    )


def with_image(tokens: Tokens, view: View, vectors: Array) -> Tokens:
    """Put a picture's embeddings and positions at its placeholders."""
    require_finite_embeddings(vectors, "image", VISION)
    placed = fill_placeholders(tokens, view.recipe.image_id, vectors, "image")
    return view.positioned(with_deepstack(placed, view.recipe))
