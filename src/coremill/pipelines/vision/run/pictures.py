"""The images in a conversation. Each is resized and encoded once, however often it comes again."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coremill.errors import ContextFullError, OptionError
from coremill.formats.tensors import Array
from coremill.media.images import Page, page_of
from coremill.pipelines.vision.recipe import GridRecipe, VisionRecipe
from coremill.pipelines.vision.run.views import (
    View,
    framed,
    image_vectors,
    token_text,
    view_of,
    with_image,
)
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens

_KEPT_BYTES = 256 << 20
_KEPT_PICTURES = 64


@dataclass
class Picture:
    """A resized picture, with its input embeddings once they have been computed."""

    view: View
    vectors: Array | None = None


class Pictures:
    """The `ImageReader` of a vision bundle, with a cache of the pictures that it has seen."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._recipe: VisionRecipe = runner.manifest.recipe
        self.placeholder = token_text(runner.tokenizer, self._recipe.image_id)
        # What stands for an image where the template writes nothing for one.
        recipe = self._recipe
        self.inline = framed(runner.tokenizer, recipe) if isinstance(recipe, GridRecipe) else self.placeholder
        self._known: dict[object, Picture] = {}  # the least recently used is first
        self._lock = threading.Lock()

    def _picture(self, page: Page) -> Picture:
        key = page.picture.size, hashlib.blake2b(page.picture.tobytes()).digest()
        with self._lock:
            picture = self._known.pop(key, None)
        picture = picture or Picture(view_of(page, self._recipe))
        with self._lock:
            self._known[key] = picture
            while len(self._known) > _KEPT_PICTURES or self._held_bytes() > _KEPT_BYTES:
                del self._known[next(iter(self._known))]
        return picture

    def _held_bytes(self) -> int:
        return sum(
            4 * each.view.picture.width * each.view.picture.height
            + (0 if each.vectors is None else each.vectors.nbytes)
            for each in self._known.values()
        )

    def read(self, parts: Sequence[Mapping[str, Any]]) -> list[Picture]:
        """Return the picture of each image part, unless together they overfill the context."""
        pictures, context = list[Picture](), self._runner.manifest.context
        for part in parts:
            pictures.append(self._picture(page_of(part)))
            needed = sum(picture.view.vector_count for picture in pictures)
            if needed > context:
                raise ContextFullError(
                    f"The images take at least {needed} tokens, but this bundle's context is {context}. "
                    "Send fewer, or convert again with a larger `context`."
                )
        return pictures

    def expand(self, rendered: str, pictures: Sequence[Picture]) -> str:
        """Give each image as many placeholders as it has vectors."""
        first, *rest = rendered.split(self.placeholder)
        if len(rest) != len(pictures):
            raise OptionError(
                f"The chat template shows {len(rest)} of the {len(pictures)} images. Put them in user messages.",
                "messages",
            )
        markups = (picture.view.markup(self._runner.tokenizer) for picture in pictures)
        return first + "".join(markup + text for markup, text in zip(markups, rest, strict=True))

    def place(self, tokens: Tokens, pictures: Sequence[Picture]) -> Tokens:
        """Encode the pictures, and put their embeddings and positions at their placeholders."""
        places = np.flatnonzero(tokens.ids == self._recipe.image_id)
        pieces = []
        start = 0
        ends = places[np.cumsum([picture.view.vector_count for picture in pictures]) - 1] + 1
        for picture, end in zip(pictures, ends, strict=True):
            if picture.vectors is None:
                picture.vectors = image_vectors(self._runner, picture.view)
            pieces.append(with_image(Tokens.of(tokens.ids[start:end]), picture.view, picture.vectors))
            start = end
        return Tokens.joined([*pieces, Tokens.of(tokens.ids[start:])])
