"""Resize and resample images."""

import numpy as np

from coremill.engines.interpreter.ops.table import Scalar, choose, ints, op
from coremill.errors import UnsupportedError
from coremill.formats.tensors import Array, Shape

# Where output pixels `i` fall among the input's, when `old` pixels become `new`.
_GRIDS = {
    "DEFAULT": lambda i, old, new: i * old / new,
    "STRICT_ALIGN_CORNERS": lambda i, old, new: i * (old - 1) / max(new - 1, 1),
    "ALIGN_CORNERS": lambda i, old, new: i * (old - 1) / (new - 1) if new > 1 else i + (old - 1) / 2,
    "OFFSET_CORNERS": lambda i, old, new: (i + 0.5) * max(1, old - 1) / new,
    "UNALIGN_CORNERS": lambda i, old, new: (i + 0.5) * old / new - 0.5,
}


def _nearest(x: Array, sizes: Shape, within_pixel: float) -> Array:
    """Resize the last axes to `sizes`. A new pixel copies the old one under its corner (0) or centre (0.5)."""
    for axis, new in enumerate(sizes, -len(sizes)):
        x = x.take(((np.arange(new) + within_pixel) * x.shape[axis] / new).astype(np.intp), axis)
    return x


def _linear(x: Array, sizes: Shape, sampling_mode: str) -> Array:
    for axis, new in enumerate(sizes, -len(sizes)):
        old = x.shape[axis]
        places = np.clip(choose(_GRIDS, sampling_mode)(np.arange(new), old, new), 0, old - 1)
        below = places.astype(np.intp)
        share = (places - below).astype(np.float32).reshape(-1, *[1] * (-axis - 1))
        x = x.take(below, axis) * (1 - share) + x.take(below + 1, axis, mode="clip") * share
    return x


def _scaled(x: Array, height: Scalar, width: Scalar) -> Shape:
    return int(np.float32(height) * x.shape[-2]), int(np.float32(width) * x.shape[-1])


@op
def resize_nearest_neighbor(x: Array, target_size_height: Array, target_size_width: Array) -> Array:
    """Resize to a given size by the nearest pixel."""
    return _nearest(x, (int(target_size_height), int(target_size_width)), 0.5)


@op
def upsample_nearest_neighbor(
    x: Array, scale_factor_height: Scalar = 1, scale_factor_width: Scalar = 1
) -> Array:
    """Scale by given factors, by the nearest pixel."""
    return _nearest(x, _scaled(x, scale_factor_height, scale_factor_width), 0)


@op
def resize_bilinear(
    x: Array, target_size_height: Scalar = 1, target_size_width: Scalar = 1, sampling_mode: str = "DEFAULT"
) -> Array:
    """Resize to a given size by bilinear interpolation."""
    return _linear(x, (int(target_size_height), int(target_size_width)), sampling_mode)


@op
def upsample_bilinear(
    x: Array,
    scale_factor_height: Scalar = 1,
    scale_factor_width: Scalar = 1,
    align_corners: bool = True,
    half_pixel_centers: bool = True,
) -> Array:
    """Scale by given factors, by bilinear interpolation."""
    mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    return _linear(x, _scaled(x, scale_factor_height, scale_factor_width), mode)


@op
def resize(
    x: Array,
    shape: Array,
    resized_dims: Array,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Array:
    """Resize the last `resized_dims` axes. A size of 0 keeps the old one."""
    count = int(resized_dims)
    is_linear = choose({"LINEAR": True, "NEAREST_NEIGHBOR": False}, interpolation_mode)
    sizes = tuple(new or old for new, old in zip(ints(shape)[-count:], x.shape[-count:], strict=True))
    if not is_linear and sampling_mode != "DEFAULT":
        raise UnsupportedError(
            f"coremill does not know how Core ML finds the nearest pixel under {sampling_mode}."
        )
    return _linear(x, sizes, sampling_mode) if is_linear else _nearest(x, sizes, 0.5)


def _mirrored(places: Array, period: int) -> Array:
    return np.asarray(np.minimum(places % period, -places % period))


_EDGES = {
    "constant": lambda places, size: places,
    "border": lambda places, size: np.clip(places, 0, size - 1),
    "reflection": lambda places, size: _mirrored(places, max(1, 2 * size - 2)),
    "symmetric": lambda places, size: np.clip(_mirrored(places + 0.5, 2 * size) - 0.5, 0, size - 1),
}


@op
def resample(
    x: Array,
    coordinates: Array,
    sampling_mode: str,
    padding_mode: str,
    padding_value: Array,
    coordinates_mode: str,
    align_corners: bool,
) -> Array:
    """Sample an image at given coordinates, as torch's `grid_sample` does."""
    height, width = x.shape[-2:]
    coordinates = coordinates.astype(np.float32)
    if coordinates_mode != "unnormalized":
        lowest = choose({"normalized_minus_one_to_one": -1, "normalized_zero_to_one": 0}, coordinates_mode)
        shares, sizes = (coordinates - lowest) / (1 - lowest), np.array([width, height], np.float32)
        coordinates = shares * (sizes - 1) if align_corners else shares * sizes - 0.5
    edge = choose(_EDGES, padding_mode)
    across, down = edge(coordinates[..., 0], width), edge(coordinates[..., 1], height)
    framed = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=padding_value)

    def pixels(rows: Array, columns: Array) -> Array:
        rows, columns = (
            np.clip(at + 1, 0, n + 1).astype(np.intp) for at, n in ((rows, height), (columns, width))
        )
        return np.moveaxis(framed[np.arange(len(x))[:, None, None], :, rows, columns], -1, 1)

    if choose({"nearest": True, "bilinear": False}, sampling_mode):
        return pixels(np.round(down), np.round(across))
    top, left = np.floor(down), np.floor(across)
    low, right = (down - top)[:, None], (across - left)[:, None]
    upper, lower = (pixels(row, left) * (1 - right) + pixels(row, left + 1) * right for row in (top, top + 1))
    return np.asarray(upper * (1 - low) + lower * low)


@op
def affine(
    x: Array,
    transform_matrix: Array,
    output_height: Array,
    output_width: Array,
    sampling_mode: str,
    padding_mode: str,
    padding_value: Array,
    coordinates_mode: str,
    align_corners: bool,
) -> Array:
    """Warp an image by an affine transform."""
    across, down = np.meshgrid(np.linspace(-1, 1, int(output_width)), np.linspace(-1, 1, int(output_height)))
    grid = np.stack([across, down, np.ones_like(down)], -1) @ transform_matrix.reshape(-1, 1, 2, 3).mT
    return resample(x, grid, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners)
