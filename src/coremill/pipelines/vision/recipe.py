"""What a vision bundle's manifest holds, and the prompts of Surya and Idefics3."""

from typing import Annotated, Any, ClassVar

import msgspec

from coremill.formats.manifest.recipes import VISION, Count, Positive, Recipe, Side, old_recipe, window_plan

POSITION_TABLE = "patch_positions"
Colour = tuple[float, float, float]
Area = Annotated[int, msgspec.Meta(ge=1, le=1 << 28)]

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


class FirstResize(msgspec.Struct, frozen=True):
    """A resize that comes before the preprocessor's: with Lanczos, to multiples of `unit`, within an area."""

    unit: Side
    min_pixels: Area
    max_pixels: Area


class BlockRules(msgspec.Struct, frozen=True):
    """How Surya's replies become blocks. After a loop, the model is asked again at each of `temperatures`."""

    labels: dict[str, str]  # by the model's own word
    text_labels: tuple[str, ...]  # such a block is dropped where the picture is blank
    skipped_labels: tuple[str, ...]  # such a block gets no text
    temperatures: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)]
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)]


class OcrPrompts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the model is asked about a picture: by default, and for each named task."""

    default: OcrPrompt
    tasks: dict[str, OcrPrompt]
    resize: FirstResize | None = None
    blocks: BlockRules | None = None

    def __post_init__(self) -> None:
        if self.blocks and self.tasks.keys() != {"page", "block", "layout", "table"}:
            raise ValueError("blocks needs the tasks page, block, layout and table, and no other")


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
    windows: tuple[Count, ...] = ()  # smaller counts of patches that have a plan of their own
    deepstack: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0  # the `extra_embeddings` that follow each vector

    def window_for(self, patches: int) -> tuple[str, int]:
        """Return the smallest plan that holds so many patches, and how many it takes."""
        size = min((size for size in self.windows if size >= patches), default=None)
        return (window_plan(VISION, size), size) if size else (VISION, self.patches)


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
_RENAMED = {"Equation-Block": "Equation", "Code-Block": "Code", "Image": "Picture", "Complex-Block": "Figure"}
_LABELS = (
    "Text Section-Header Page-Header Page-Footer Caption Footnote Bibliography List-Group Table Table-Of-Contents "
    "Form Chemical-Block Figure Diagram Blank-Page"
)
# The constants of Surya's own client, surya-ocr 0.22.1.
SURYA_OCR = OcrPrompts(
    SURYA_TASKS["page"],
    SURYA_TASKS,
    FirstResize(unit=28, min_pixels=1792 * 28, max_pixels=3072 * 2048),
    BlockRules(
        labels={label: label.replace("-", "") for label in _LABELS.split()} | _RENAMED,
        text_labels=(
            "Text",
            "SectionHeader",
            "PageHeader",
            "PageFooter",
            "Caption",
            "Footnote",
            "Bibliography",
            "Code",
        ),
        skipped_labels=("Picture", "Figure", "Diagram", "BlankPage"),
        temperatures=(0.2, 0.4, 0.6),
        top_p=0.95,
    ),
)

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
    prompts = OcrPrompts(SURYA_TASKS["page"], SURYA_TASKS)
    implied: dict[str, Any] = {"ocr": prompts, "turn": QWEN_TURN, "head_dim": recipe.get("head_width")}
    if recipe.get("kind") == "tiles":
        implied = {"ocr": OcrPrompts(OcrPrompt("OCR this image."), SURYA_TASKS), "markup": IDEFICS3_MARKUP}
    return values | {"pipeline": "vision", "recipe": msgspec.to_builtins(implied) | recipe}
