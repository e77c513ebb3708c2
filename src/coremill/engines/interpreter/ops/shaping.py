"""Ops that make tensors, or rearrange them whole."""

import numpy as np

from coremill.engines.interpreter.ops.slicing import crop
from coremill.engines.interpreter.ops.table import Scalar, choose, ints, moving_op, op
from coremill.formats.tensors import Array


@moving_op
def identity(x: Array) -> Array:
    """Return `x`."""
    return x


@moving_op
def reshape(x: Array, shape: Array) -> Array:
    """Reshape. A zero copies a size of `x`; since iOS 17 the ranks may differ, and axes pair from the right."""
    sizes = ints(shape)
    if 0 in sizes and x.size:
        inherited = ((1,) * len(sizes) + x.shape)[-len(sizes) :]
        sizes = tuple(size or old for size, old in zip(sizes, inherited, strict=True))
    return x.reshape(sizes)


@moving_op
def reshape_like(
    x: Array, ref_tensors: list[Array], begins: list[Array], ends: list[Array], end_masks: list[Array]
) -> Array:
    """Reshape to a shape that joins slices of other tensors' shapes."""
    parts = zip(ref_tensors, begins, ends, end_masks, strict=True)
    pieces = [like.shape[int(begin) : None if masked else int(end)] for like, begin, end, masked in parts]
    return x.reshape([size for piece in pieces for size in piece])


@moving_op
def expand_dims(x: Array, axes: Array) -> Array:
    """Insert axes of size 1."""
    return np.expand_dims(x, ints(axes))


@moving_op
def squeeze(x: Array, axes: Array | None = None) -> Array:
    """Remove axes of size 1. One of `axes` that is longer stays."""
    return x.squeeze(None if axes is None else tuple(axis for axis in ints(axes) if x.shape[axis] == 1))


@moving_op
def flatten2d(x: Array, axis: Array | int = 1) -> Array:
    """Flatten to a matrix, splitting the axes at `axis`."""
    return x.reshape(int(np.prod(x.shape[: int(axis)])), -1)


@moving_op
def transpose(x: Array, perm: Array) -> Array:
    """Permute the axes."""
    return x.transpose(ints(perm))


@moving_op
def concat(values: list[Array], axis: Array, interleave: bool = False) -> Array:
    """Join tensors along `axis`, end to end or interleaved."""
    values = [value if value.ndim else value[None] for value in values]
    if not interleave:
        return np.concatenate(values, int(axis))
    at, sizes = int(axis) % values[0].ndim, values[0].shape
    return np.stack(values, at + 1).reshape(*sizes[:at], -1, *sizes[at + 1 :])


@moving_op
def stack(values: list[Array], axis: Array) -> Array:
    """Join tensors along a new axis."""
    return np.stack(values, int(axis))


@moving_op
def split(
    x: Array, axis: Array, num_splits: Array | None = None, split_sizes: Array | None = None
) -> list[Array]:
    """Split along `axis`, evenly or into given sizes."""
    if split_sizes is not None:
        return np.split(x, np.cumsum(split_sizes)[:-1], int(axis))
    return np.split(x, int(num_splits or 0), int(axis))


@moving_op
def tile(x: Array, reps: Array) -> Array:
    """Repeat `x` along each axis."""
    return np.tile(x, ints(reps))


@moving_op
def pad(x: Array, pad: Array, mode: str = "constant", constant_val: Scalar = 0.0) -> Array:
    """Pad the last axes with a constant, a reflection or the edge."""
    widths = [(0, 0)] * (x.ndim - pad.size // 2) + pad.reshape(-1, 2).tolist()
    if mode == "constant":
        return np.pad(x, widths, constant_values=constant_val)
    return np.pad(x, widths, choose({"reflect": "reflect", "replicate": "edge"}, mode))


@moving_op
def reverse(x: Array, axes: Array | None = None) -> Array:
    """Reverse the order along `axes`."""
    return np.flip(x, None if axes is None else ints(axes))


@moving_op
def reverse_sequence(
    x: Array, lengths: Array, seq_axis: Array | int = 0, batch_axis: Array | int = 0
) -> Array:
    """Reverse the first `lengths[row]` steps of each row."""
    result = x.copy()
    source, target = (np.moveaxis(item, (int(batch_axis), int(seq_axis)), (0, 1)) for item in (x, result))
    for row, length in enumerate(ints(lengths)):
        target[row, :length] = source[row, :length][::-1]
    return result


@moving_op
def sliding_windows(x: Array, axis: Array, size: Array, stride: Array | int = 1) -> Array:
    """Return the windows along `axis`, with a new axis after it."""
    at = int(axis) % x.ndim
    windows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(x, int(size), at), -1, at + 1)
    return windows[*[slice(None)] * at, :: int(stride)]


@moving_op
def depth_to_space(x: Array, block_size: Array) -> Array:
    """Move blocks of channels into the height and width."""
    batch, _, height, width = x.shape
    n = int(block_size)
    blocks = x.reshape(batch, n, n, -1, height, width)
    return blocks.transpose(0, 3, 4, 1, 5, 2).reshape(batch, -1, height * n, width * n)


@moving_op
def space_to_depth(x: Array, block_size: Array) -> Array:
    """Move blocks of the height and width into the channels."""
    batch, channels, height, width = x.shape
    n = int(block_size)
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(batch, -1, height // n, width // n)


@moving_op
def pixel_shuffle(x: Array, upscale_factor: Array) -> Array:
    """Move channels into the height and width, in torch's order."""
    batch, _, height, width = x.shape
    n = int(upscale_factor)
    blocks = x.reshape(batch, -1, n, n, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(batch, -1, height * n, width * n)


@moving_op
def pixel_unshuffle(x: Array, downscale_factor: Array) -> Array:
    """Move the height and width into the channels, in torch's order."""
    batch, channels, height, width = x.shape
    n = int(downscale_factor)
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(batch, -1, height // n, width // n)


@moving_op
def space_to_batch(x: Array, block_shape: Array, paddings: Array) -> Array:
    """Pad, and move blocks of the height and width into the batch."""
    x = pad(x, paddings)
    batch, channels, height, width = x.shape
    down, across = ints(block_shape)
    blocks = x.reshape(batch, channels, height // down, down, width // across, across)
    return blocks.transpose(3, 5, 0, 1, 2, 4).reshape(-1, channels, height // down, width // across)


@moving_op
def batch_to_space(x: Array, block_shape: Array, crops: Array) -> Array:
    """Move blocks of the batch into the height and width, and crop."""
    _, channels, height, width = x.shape
    down, across = ints(block_shape)
    blocks = x.reshape(down, across, -1, channels, height, width).transpose(2, 3, 4, 0, 5, 1)
    return crop(blocks.reshape(-1, channels, height * down, width * across), crops[0], crops[1])


@op
def shape(x: Array) -> Array:
    """Return the shape of `x`."""
    return np.array(x.shape)


@op
def fill(shape: Array, value: Scalar = 0.0) -> Array:
    """Return a tensor of `shape` that holds `value`."""
    return np.full(ints(shape), value)


@op
def fill_like(ref_tensor: Array, value: Scalar = 0.0) -> Array:
    """Return a tensor of another's shape that holds `value`."""
    return np.full(ref_tensor.shape, value)


@op
def range_1d(start: Array, end: Array, step: Array) -> Array:
    """Return evenly spaced values from `start` up to `end`."""
    return np.arange(start.item(), end.item(), step.item())


@op
def one_hot(
    indices: Array,
    one_hot_vector_size: Array,
    axis: Array | int = -1,
    on_value: Scalar = 1,
    off_value: Scalar = 0,
) -> Array:
    """Encode `indices` as one-hot vectors along `axis`."""
    is_on = indices[..., None] == np.arange(int(one_hot_vector_size))
    return np.moveaxis(np.where(is_on, on_value, off_value), -1, int(axis))


@op
def band_part(x: Array, lower: Array | int = -1, upper: Array | int = -1) -> Array:
    """Keep a band around each matrix's diagonal. A negative bound keeps that whole side."""
    below = np.arange(x.shape[-2])[:, None] - np.arange(x.shape[-1])
    return np.where(((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper)), x, 0)


@op
def non_zero(x: Array) -> Array:
    """Return the coordinates of the nonzero elements."""
    return np.argwhere(x)
