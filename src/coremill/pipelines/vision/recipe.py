"""What a vision bundle's manifest holds, and the prompts of Surya and Idefics3."""

from typing import Annotated, Any, ClassVar

import msgspec

from coremill.formats.manifest.recipes import Count, Recipe, Side, old_recipe

POSITION_TABLE = "patch_positions"
Colour = tuple[float, float, float]

_BOX = "x0 y0 x1 y1, normalized 0-1000"
QWEN_TURN = "<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"

SAMPLE_SIZE = (512, 512)
SAMPLE_LINES = "Invoice 123\nTotal $42.00"
SAMPLE_INSTRUCTION = "OCR this image to HTML."


class Pixels(msgspec.Struct, frozen=True):
    """Pixel preprocessing: 0 to 255 becomes (value * rescale - mean) / std. `resample` is Pillow's filter."""

    rescale: float
    mean: Colour
    std: Colour
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)]


class OcrPrompt(msgspec.Struct, frozen=True):
    """An instruction about a picture, and the default limit on its reply."""

    instruction: str
    max_tokens: Count | None = None


class OcrPrompts(msgspec.Struct, frozen=True):
    """What the model is asked about a picture: by default, and for each named task."""

    default: OcrPrompt
    tasks: dict[str, OcrPrompt]


class _VisionRecipe(Recipe, frozen=True):
    """What vision recipes share. Each square of `merge` by `merge` patches replaces one `image_id`."""

    pipeline: ClassVar[str] = "vision"

    image_id: int
    pixels: Pixels
    patch: Side
    merge: Side
    ocr: OcrPrompts


class GridRecipe(_VisionRecipe, frozen=True, tag="grid"):
    """A recipe that encodes a whole picture at once, in any shape of up to `patches`, or at `fixed_size`."""

    start_id: int
    end_id: int
    frames: Side  # a still picture is given this many times
    min_pixels: int
    max_pixels: int
    head_dim: Side
    rope_theta: float
    patches: Count
    turn: str  # around the user's {content}, for a model with no chat template
    fixed_size: tuple[Side, Side] | None = None  # height, width


class TileMarkup(msgspec.Struct, frozen=True):
    """What stands in a prompt for a picture. {image} is one tile's placeholders."""

    tile: str  # also has {row} and {column}, counted from 1
    row_end: str
    tiles_end: str  # left out when the picture is not split
    whole: str


class TileRecipe(_VisionRecipe, frozen=True, tag="tiles"):
    """A recipe that encodes each square tile of a picture, if it is `split`, and then the whole as one tile."""

    tile: Side
    longest_edge: Side | None
    split: bool
    markup: TileMarkup


VisionRecipe = GridRecipe | TileRecipe
# The model knows these exact words, and no others.
SURYA_TASKS = {
    "page": OcrPrompt(
        f"OCR this image to HTML. Each block is a div with data-label and data-bbox ({_BOX}).", 12288
    ),
    "block": OcrPrompt("OCR this block image to HTML.", 8192),
    "layout": OcrPrompt(
        'Output the layout of this image as JSON. Each entry is a dict with "label", "bbox", and "count" '
        f"fields. Bbox is {_BOX}.",
        3072,
    ),
    "table": OcrPrompt(
        'Output the table rows then columns as JSON. Each entry is a dict with "label" ("Row" or "Col") and '
        f'"bbox" ({_BOX}).',
        3072,
    ),
}
SURYA_OCR = OcrPrompts(SURYA_TASKS["page"], SURYA_TASKS)

IDEFICS3_MARKUP = TileMarkup(
    tile="<fake_token_around_image><row_{row}_col_{column}>{image}",
    row_end="\n",
    tiles_end="\n",
    whole="<fake_token_around_image><global-img>{image}<fake_token_around_image>",
)
# Asked to "OCR" a picture, SmolVLM describes it. It has no tasks of its own.
IDEFICS3_OCR = OcrPrompts(OcrPrompt("Type out all the words in this image."), SURYA_TASKS)


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of format 1 or 2 up to date. The first release left the prompts to the host."""
    recipe = old_recipe(values, "vision")
    if recipe is None:
        return values
    implied: dict[str, Any] = {"ocr": SURYA_OCR, "turn": QWEN_TURN, "head_dim": recipe.get("head_width")}
    if recipe.get("kind") == "tiles":
        implied = {"ocr": OcrPrompts(OcrPrompt("OCR this image."), SURYA_TASKS), "markup": IDEFICS3_MARKUP}
    return values | {"pipeline": "vision", "recipe": msgspec.to_builtins(implied) | recipe}
