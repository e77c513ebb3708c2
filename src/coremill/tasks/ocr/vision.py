"""A bundle's vision package: from a picture to vectors in a prompt."""

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import VISION, GridRecipe, VisionRecipe
from coremill.formats.tensors import Array
from coremill.media.images import Page
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens, fill_placeholders
from coremill.tasks.ocr.image_views import GridView, TileView, View
from coremill.utils import progress


def vision_recipe(manifest: Manifest) -> VisionRecipe:
    if manifest.settings.vision is None:
        raise manifest.cannot("read images")
    return manifest.settings.vision


def view_of(page: Page, recipe: VisionRecipe) -> View:
    return GridView.of(page, recipe) if isinstance(recipe, GridRecipe) else TileView.of(page, recipe)


def image_vectors(runner: Runner, view: View) -> Array:
    """float32 [vectors, the decoder's width]"""
    activity, pieces = "Encoding the image", list[Array]()
    for given in view.inputs(runner.tables):
        progress.report(activity, sum(map(len, pieces)), view.vector_count)
        vectors = runner.run(VISION, Step.of_inputs(given)).result("vectors")
        pieces.append(vectors.reshape(-1, vectors.shape[-1]))
    progress.report(activity, view.vector_count, view.vector_count)
    return np.concatenate(pieces, dtype=np.float32)[: view.vector_count]


def with_image(tokens: Tokens, view: View, vectors: Array) -> Tokens:
    if not np.isfinite(vectors).all():
        raise CoremillError(
            "The image's vectors are not finite, most likely from an fp16 overflow in the vision package. "
            '`verify(image=...)` names the op; converting with `precision="fp32"` avoids it.'
        )
    return view.positioned(fill_placeholders(tokens, view.recipe.image_id, vectors, "image"))
