"""How Idefics3 and SmolVLM are shown a picture, and asked about it."""

from coremill.formats.manifest.recipes import OcrPrompt, OcrPrompts, TileMarkup
from coremill.formats.models import surya

MARKUP = TileMarkup(
    tile="<fake_token_around_image><row_{row}_col_{column}>{image}",
    row_end="\n",
    tiles_end="\n",
    whole="<fake_token_around_image><global-img>{image}<fake_token_around_image>",
)
# Asked to "OCR" a picture, SmolVLM describes it. It has no tasks of its own.
OCR = OcrPrompts(OcrPrompt("Type out all the words in this image."), surya.TASKS)
