"""Convolution and pooling, over one to three spatial axes."""

import math
from dataclasses import dataclass

import numpy as np

from coremill.engines.interpreter.ops.activations import per_channel
from coremill.engines.interpreter.ops.table import ints, op
from coremill.formats.tensors import Array, Shape

Padding = list[tuple[int, int]]


def _per_axis(values: Array | None, rank: int) -> Shape:
    return (1,) * rank if values is None else ints(values)


def _pairs(pad: Array | None, rank: int) -> Padding:
    sides = (0,) * 2 * rank if pad is None else ints(pad)
    return list(zip(sides[::2], sides[1::2], strict=True))


@dataclass(frozen=True)
class _Window:
    sizes: Shape
    strides: Shape
    dilations: Shape

    @staticmethod
    def of(sizes: Shape, strides: Array | None, dilations: Array | None = None) -> "_Window":
        return _Window(sizes, _per_axis(strides, len(sizes)), _per_axis(dilations, len(sizes)))

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True))

    def padding(self, x: Array, pad_type: str, pad: Array | None) -> Padding:
        if pad_type in ("valid", "custom"):
            return _pairs(pad if pad_type == "custom" else None, len(self.sizes))
        if pad_type not in ("same", "same_lower"):
            raise ValueError(f"{pad_type!r} is not a kind of padding")
        axes = zip(x.shape[2:], self.spans, self.strides, strict=True)
        totals = [
            max(0, (math.ceil(size / stride) - 1) * stride + span - size) for size, span, stride in axes
        ]
        return [(n // 2, n - n // 2) if pad_type == "same" else (n - n // 2, n // 2) for n in totals]

    def views(self, x: Array, padding: Padding, fill: float = 0) -> Array:
        """Return every window of padded `x`, as [batch, channels, *positions, *window]."""
        if any(before or after for before, after in padding):
            x = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
        windows = np.lib.stride_tricks.sliding_window_view(x, self.spans, tuple(range(2, x.ndim)))
        return windows[:, :, *(slice(None, None, step) for step in (*self.strides, *self.dilations))]


def conv_columns(
    x: Array,
    sizes: Shape,
    strides: Array | None = None,
    pad_type: str = "valid",
    pad: Array | None = None,
    dilations: Array | None = None,
) -> Array:
    """Return a convolution's windows of `sizes`, as [batch, channels, *window, *positions] (im2col)."""
    window, rank = _Window.of(sizes, strides, dilations), x.ndim - 2
    views = window.views(x, window.padding(x, pad_type, pad))
    return views.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))


@op
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    strides: Array | None = None,
    pad_type: str = "valid",
    pad: Array | None = None,
    dilations: Array | None = None,
    groups: Array | int = 1,
) -> Array:
    """Convolve, as one matrix product over the windows."""
    columns = conv_columns(x, weight.shape[2:], strides, pad_type, pad, dilations)
    positions = columns.shape[x.ndim :]
    columns = columns.reshape(len(x), int(groups), -1, math.prod(positions))
    result = (weight.reshape(int(groups), -1, columns.shape[2]) @ columns).reshape(len(x), -1, *positions)
    return result if bias is None else result + per_channel(bias, result)


@op
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    pad: Array | None = None,
    output_shape: Array | None = None,
    pad_type: str = "valid",
    strides: Array | None = None,
    dilations: Array | None = None,
    groups: Array | int = 1,
) -> Array:
    """Apply a transposed convolution, one tap at a time."""
    window = _Window.of(weight.shape[2:], strides, dilations)
    sizes = x.shape[2:]
    count = int(groups)
    reach = [(size - 1) * stride + 1 for size, stride in zip(sizes, window.strides, strict=True)]
    full = [length + span - 1 for length, span in zip(reach, window.spans, strict=True)]
    crops = _pairs(pad if pad_type == "custom" else None, len(sizes))
    if output_shape is not None:
        wanted = list(ints(output_shape)[2:])
    elif pad_type == "same":
        wanted = [size * stride for size, stride in zip(sizes, window.strides, strict=True)]
    else:
        wanted = [length - sum(crop) for length, crop in zip(full, crops, strict=True)]
    starts = [before for before, _ in crops]
    if pad_type == "same":
        starts = [max(0, length - size) // 2 for length, size in zip(full, wanted, strict=True)]

    canvas_sizes = np.maximum(full, np.add(starts, wanted))
    canvas = np.zeros((len(x), weight.shape[1] * count, *canvas_sizes), np.float32)
    grouped = x.reshape(len(x), count, -1, math.prod(sizes))
    for tap in np.ndindex(*window.sizes):
        matrices = weight[:, :, *tap].reshape(count, -1, weight.shape[1]).mT
        axes = zip(tap, window.dilations, reach, window.strides, strict=True)
        places = (slice(at * step, at * step + length, stride) for at, step, length, stride in axes)
        canvas[:, :, *places] += (matrices @ grouped).reshape(len(x), -1, *sizes)
    result = canvas[:, :, *(slice(start, start + size) for start, size in zip(starts, wanted, strict=True))]
    return result if bias is None else result + per_channel(bias, result)


def _overhang(x: Array, window: _Window, padding: Padding) -> Padding:
    """Return the padding that `ceil_mode` adds, for a last window that starts before the padding at the end."""
    extra = []
    for size, span, stride, (before, after) in zip(
        x.shape[2:], window.spans, window.strides, padding, strict=True
    ):
        last = math.ceil((size + before + after - span) / stride) * stride
        if last >= size + before and before + after > 0:
            last -= stride
        extra.append((0, max(0, last + span - size - before - after)))
    return extra


def _pooled(x: Array, window: _Window, padding: Padding, ceil_mode: bool, fill: float = 0) -> Array:
    """Return each pooling window, flat, as [batch, channels, *positions, values]."""
    if ceil_mode:
        extra = _overhang(x, window, padding)
        padding = [(before, after + more) for (before, after), (_, more) in zip(padding, extra, strict=True)]
    views = window.views(x, padding, fill)
    return views.reshape(*views.shape[: x.ndim], -1)


@op
def max_pool(
    x: Array,
    kernel_sizes: Array,
    strides: Array | None = None,
    pad_type: str = "valid",
    pad: Array | None = None,
    ceil_mode: bool = False,
) -> Array:
    """Return the maximum of each window."""
    window = _Window.of(ints(kernel_sizes), strides)
    return np.asarray(_pooled(x, window, window.padding(x, pad_type, pad), ceil_mode, -np.inf).max(-1))


@op
def l2_pool(
    x: Array,
    kernel_sizes: Array,
    strides: Array | None = None,
    pad_type: str = "valid",
    pad: Array | None = None,
    ceil_mode: bool = False,
) -> Array:
    """Return the L2 norm of each window."""
    window = _Window.of(ints(kernel_sizes), strides)
    return np.asarray(np.sqrt(_pooled(x * x, window, window.padding(x, pad_type, pad), ceil_mode).sum(-1)))


@op
def avg_pool(
    x: Array,
    kernel_sizes: Array,
    strides: Array | None = None,
    pad_type: str = "valid",
    pad: Array | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Array:
    """Return the mean of each window."""
    window = _Window.of(ints(kernel_sizes), strides)
    padding = window.padding(x, pad_type, pad)
    counted = np.pad(
        np.ones_like(x[:1, :1]), [(0, 0), (0, 0), *padding], constant_values=not exclude_padding_from_average
    )
    overhang = _overhang(x, window, padding) if ceil_mode else _pairs(None, len(padding))
    sums = _pooled(x, window, padding, ceil_mode).sum(-1)
    return np.asarray(sums / _pooled(counted, window, overhang, False).sum(-1))
