"""The pictures on which a vision tower is calibrated."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from coremill.builder.layers.network import Component
from coremill.conversion.calibration.samples import MOST_CALLS, CallInputs, Samples, built_in_text
from coremill.errors import without_warnings
from coremill.formats.tensors import Array
from coremill.media.images import Page, read_pages
from coremill.pipelines.vision.build.towers import GridEncoder, TileEncoder
from coremill.pipelines.vision.run.views import view_of, with_deepstack
from coremill.runtime.tables import Tables

_PATCHES = 1024  # the weights are the same at any size, and attention's cost is not
_PAGE_SIDE = 512


def _drawn_page(number: int) -> Page:
    """Draw a sample page: text on tinted paper, a ruled table, and a patch of noise in place of a photograph."""
    random = np.random.default_rng(number)
    picture = Image.new("RGB", (_PAGE_SIDE, _PAGE_SIDE), (255, 255 - 10 * number, 255 - 20 * number))
    noise = Image.fromarray(random.integers(256, size=(6 << number, 6 << number, 3), dtype=np.uint8))
    picture.paste(noise.resize((200, 140), Image.Resampling.BICUBIC), (290, 360))
    draw, size = ImageDraw.Draw(picture), 12 + 4 * number
    lines = textwrap.wrap(built_in_text()[1500 * number :][:1500], 900 // size)[: 320 // (size + 4)]
    draw.multiline_text((20, 20), "\n".join(lines), fill="black", font_size=size)
    for row in range(4):
        draw.rectangle((20, 360 + 35 * row, 260, 395 + 35 * row), outline="black")
    return Page(picture=picture, name="a built-in page")


class VisionSamples(Samples):
    """The user's pictures, or else four drawn pages."""

    medium = "image"

    def calls(self, component: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]]:
        """Return the tower at a size that is cheap to run, and its inputs."""
        assert isinstance(component, GridEncoder | TileEncoder)
        if isinstance(component, GridEncoder):
            component = component.with_recipe(patches=min(_PATCHES, component.recipe.patches))
        tables = Tables({table.name: table.rows for table in component.tables})
        pages = (page for file in files for page in read_pages(file)) if files else map(_drawn_page, range(4))
        with without_warnings():  # scaling down does no harm here
            views = [view_of(page, component.recipe) for page in islice(pages, MOST_CALLS)]
        calls = [list(view.inputs(tables)) for view in views]
        # A tiled picture's last call is the whole of it, so the calls are taken from the end.
        return component, [given for each in calls for given in each[-(MOST_CALLS // len(calls)) :]]

    def add_results(self, component: Component, results: Sequence[Array]) -> None:
        """Add a window for each of the tower's results, with any deepstack features apart."""
        super().add_results(component, results)
        self.steps, self.range_steps = (
            [replace(step, tokens=with_deepstack(step.tokens, self.manifest.recipe)) for step in steps]
            for steps in (self.steps, self.range_steps)
        )
