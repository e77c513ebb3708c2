"""Cut a long picture, such as a receipt, into strips that a model can read, and join their texts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from coremill.pipelines.vision.recipe import GridRecipe, VisionRecipe
from coremill.pipelines.vision.run.blocks import PageBlock, overlap

_LEAST_RATIO = 3  # of a picture's sides
_BLANK_CONTRAST = 24  # grey levels between neighbouring pixels
_BOX = re.compile(r'(bbox=")(\d+) (\d+) (\d+) (\d+)')  # Surya's, from 0 to 1000


@dataclass(frozen=True)
class Strip:
    """Part of a picture. `box` is its left, top, right and bottom. It `overlaps` the one before, or meets it."""

    box: tuple[int, int, int, int]
    overlaps: bool = False


def _readable_length(across: int, recipe: VisionRecipe) -> int:
    """Return how long a strip of that width can be before it is scaled down."""
    if not isinstance(recipe, GridRecipe):
        return (recipe.split and recipe.longest_edge) or recipe.tile
    room = recipe.patches * recipe.patch**2
    return min(room, recipe.max_pixels) // max(across, recipe.patch * recipe.merge)


def cut_strips(picture: Image.Image, recipe: VisionRecipe) -> Iterator[Strip]:
    """Yield the whole picture, or its strips. A cut goes between lines of text where it can, and else overlaps."""
    is_tall = picture.height > picture.width
    across, length = sorted(picture.size)
    longest = max(_readable_length(across, recipe), across * 3 // 2, 256)
    if length <= max(_LEAST_RATIO * across, longest * 4 // 3):
        yield Strip((0, 0, *picture.size))
        return
    grey = np.asarray(picture.convert("L"))
    lines = grey if is_tall else grey.T
    start, overlaps = 0, False
    while True:
        end, next_overlaps = length, False
        if length - start > longest * 4 // 3:
            first = start + longest * 3 // 4
            edges = np.abs(np.diff(lines[first : start + longest].astype(np.int16))) > _BLANK_CONTRAST
            # An edge that runs the whole way, such as that of the paper, is in every line.
            ink = edges.sum(axis=1) - edges.sum(axis=1).min()
            busy = np.convolve(ink, np.hanning(17), "same")[8:-8]
            end = first + 8 + len(busy) - 1 - int(busy[::-1].argmin())
            next_overlaps = bool(edges[end - first].sum() > 4 or busy.min() > 0)
        yield Strip((0, start, across, end) if is_tall else (start, 0, end, across), overlaps)
        if end == length:
            return
        start, overlaps = end - next_overlaps * (longest // 16), next_overlaps


def place_boxes(text: str, strip: Strip, size: tuple[int, int]) -> str:
    """Make the boxes in a strip's text relative to the whole picture."""

    def placed(found: re.Match[str]) -> str:
        corners = []
        for index, value in enumerate(found.groups()[1:]):
            low, high = strip.box[index % 2 :: 2]
            corners.append(round((1000 * low + int(value[:4]) * (high - low)) / size[index % 2]))
        return found[1] + " ".join(map(str, corners))

    return _BOX.sub(placed, text)


def place_blocks(blocks: Sequence[PageBlock], strip: Strip, earlier: Sequence[PageBlock]) -> list[PageBlock]:
    """Move a strip's blocks onto the whole picture, after the `earlier` ones, less those that both strips show."""
    moved = (block.moved(*strip.box[:2]) for block in blocks)
    new = (b for b in moved if not any(b.html == old.html and overlap(b.bbox, old.bbox) for old in earlier))
    return [replace(block, reading_order=order) for order, block in enumerate(new, len(earlier))]


def without_overlap(earlier: str, text: str) -> str:
    """Return `text` without the words at its start that `earlier` ends with."""
    before = earlier.split()
    words = list(re.finditer(r"\S+", text))
    for count in range(min(len(before), len(words)) // 2, 1, -1):
        if before[-count:] == [word[0] for word in words[:count]]:
            return text[words[count - 1].end() :].lstrip()
    return text
