"""The geometry of a grid of patches."""

import math

import numpy as np

from coremill.formats.tensors import Array
from coremill.pipelines.vision.recipe import FirstResize, GridRecipe

Size = tuple[int, int]  # height, width


def patch_order(rows: int, columns: int, merge: int) -> Array:
    """Return raster indices, ordered so that the patches which merge into one embedding are neighbours."""
    squares = np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge)
    return squares.transpose(0, 2, 1, 3).reshape(-1)


def first_size(size: Size, rule: FirstResize) -> Size:
    """Return the size to which Surya's client resizes a picture before it sends it."""
    area = size[0] * size[1]
    scale = math.sqrt(min(max(area, rule.min_pixels), rule.max_pixels) / area)
    rows, columns = (max(1, round(side * scale / rule.unit)) for side in size)
    # Where rounding up passed the limit, take a unit from the side that keeps the shape better.
    while rows * columns > max(1, rule.max_pixels // rule.unit**2):
        smaller = [(r, c) for r, c in ((rows - 1, columns), (rows, columns - 1)) if r and c]
        rows, columns = min(smaller, key=lambda grid: abs(grid[1] / grid[0] - size[1] / size[0]))
    return rows * rule.unit, columns * rule.unit


def _scaled_to_at_most(size: Size, pixels: int, unit: int) -> Size:
    shrink = math.sqrt(size[0] * size[1] / pixels)
    longest = max(1, pixels // unit**2)  # reached only when the other side is held at one unit
    height, width = (unit * min(longest, max(1, math.floor(side / shrink / unit))) for side in size)
    return height, width


def natural_size(size: Size, settings: GridRecipe) -> Size:
    """Return the size to which the model's own preprocessor would resize a picture."""
    unit = settings.patch * settings.merge
    height, width = (round(side / unit) * unit for side in size)
    if height * width > settings.max_pixels:
        return _scaled_to_at_most(size, settings.max_pixels, unit)
    if height * width < max(1, settings.min_pixels):
        growth = math.sqrt(max(1, settings.min_pixels) / (size[0] * size[1]))
        height, width = (math.ceil(side * growth / unit) * unit for side in size)
    return height, width


def fitted_size(size: Size, settings: GridRecipe) -> Size:
    """Return the natural size if the package has room for it, or else the nearest that it takes."""
    natural, room = natural_size(size, settings), settings.patches * settings.patch**2
    if settings.fixed_size:
        return settings.fixed_size
    if natural[0] * natural[1] <= room:
        return natural
    return _scaled_to_at_most(size, room, settings.patch * settings.merge)


def _interpolation(count: int, side: int) -> Array:
    """Return linear interpolation weights as [count, side], with the corners aligned."""
    places = np.linspace(0, side - 1, count)
    return np.asarray(np.maximum(0, 1 - np.abs(places[:, None] - np.arange(side))), np.float32)


def position_inputs(size: Size, table: Array, settings: GridRecipe) -> dict[str, Array]:
    """Return each patch's position embedding, interpolated from the square table, and its 2-D RoPE angles."""
    rows, columns = size[0] // settings.patch, size[1] // settings.patch
    order, side = patch_order(rows, columns, settings.merge), math.isqrt(len(table))
    by_row = (_interpolation(rows, side) @ table.reshape(side, -1)).reshape(rows, side, -1)
    positions = (_interpolation(columns, side) @ by_row).reshape(rows * columns, -1)[order]
    dims = settings.head_dim // 4
    frequencies = settings.rope_theta ** -(np.arange(dims) / dims)
    angles = np.tile(np.hstack([np.outer(place, frequencies) for place in np.divmod(order, columns)]), 2)
    return {"positions": positions, "cos": np.cos(angles), "sin": np.sin(angles)}
