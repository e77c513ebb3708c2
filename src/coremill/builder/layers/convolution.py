"""Convolutions along time, which is the last axis of (1, channels, rows, time)."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor


@dataclass(frozen=True)
class Conv1d:
    """A 1-D convolution. With no `padding`, it pads with zeros so that a stride of 1 keeps the length."""

    weight: LazyTensor  # [out, in / groups, kernel]
    bias: LazyTensor | None = None
    part: Part = Part.BODY
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] | None = None  # before, after

    def __call__(self, x: Tensor) -> Tensor:
        _, channels, kernel = self.weight.shape
        span = (kernel - 1) * self.dilation
        padding = self.padding or (span - span // 2, span // 2)
        weight = self.weight.with_row_shape(channels, 1, kernel)
        return x.conv_along_time(weight, self.bias, self.part, self.stride, self.dilation, padding)


@dataclass(frozen=True)
class Upsampling:
    """A transposed convolution, cropped evenly to `stride` times the length.

    Q3: its rows are input channels, along which no palette may be grouped. So it is never compressed.
    """

    weight: LazyTensor  # [in, out, kernel]
    bias: LazyTensor
    stride: int

    def __call__(self, x: Tensor) -> Tensor:
        graph = x.graph
        _, channels, kernel = self.weight.shape
        crop = (kernel - self.stride) // 2
        shape = (1, channels, 1, x.shape[3] * self.stride)
        return graph.emit(
            "conv_transpose",
            shape,
            x.dtype,
            x=x,
            weight=graph.matrix(self.weight.with_row_shape(channels, 1, kernel), Part.EXACT)[0],
            bias=graph.weight(self.bias, channels),
            strides=[1, self.stride],
            pad_type="custom",
            pad=[0, 0, crop, crop],
            dilations=[1, 1],
            groups=1,
            output_shape=shape,
        )


def stretched(x: Tensor, times: int) -> Tensor:
    """Repeat each value of (1, 1, 1, T) `times` times along the last axis."""
    column = x.reshape(1, 1, -1, 1)
    return column.rearranged("tile", (1, 1, x.shape[3], times), reps=[1, 1, 1, times]).reshape(1, 1, 1, -1)
