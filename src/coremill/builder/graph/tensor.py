"""A value in a graph. Each method emits the op in the form that coremltools writes for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from coremill.builder.graph.scales import ScaleKeys
from coremill.formats.mil import Argument, Constant, DataType, Opset
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor, Shape

if TYPE_CHECKING:
    from coremill.builder.graph.builder import Graph

_SMALLEST_FP16 = 2.0**-24
_LARGEST_FACTOR = 2.0**14  # it and its inverse are normal numbers in fp16
_ADDITIVE = {"add", "sub", "maximum", "minimum"}  # these commute with a scale that both sides share


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """A symbolic tensor in a graph, which may be stored at a scale to keep it within fp16's range."""

    graph: Graph
    value: Argument
    scale_keys: ScaleKeys = ()  # `value` is the true value times their scales

    @property
    def shape(self) -> Shape:
        """The static shape."""
        return self.value.type.static_shape

    @property
    def dtype(self) -> DataType:
        """The element type."""
        return self.value.type.dtype

    @property
    def scale(self) -> float:
        """The stored value over the true value."""
        return self.graph.store.scales.of(self.scale_keys)

    def as_stored(self) -> Tensor:
        """Return the stored numbers as if they were the true value. `stored_at` undoes it."""
        return Tensor(self.graph, self.value) if self.scale_keys else self

    def stored_at(self, *scale_keys: str) -> Tensor:
        """Declare that these numbers are the true value times the scale of `scale_keys`."""
        self.graph.store.scales.note_made(self.value, scale_keys)
        return Tensor(self.graph, self.value, scale_keys)

    def rescaled(self, *scale_keys: str) -> Tensor:
        """Return the same value, stored at the scale of `scale_keys`. With no scales fitted, this emits nothing."""
        if scale_keys == self.scale_keys:
            return self
        scales, stored = self.graph.store.scales, self.as_stored()
        scales.note_moved(self.value, scale_keys)
        factor = scales.of(scale_keys) / self.scale
        while factor != 1:
            step = min(max(factor, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
            stored, factor = stored * step, factor / step
        return Tensor(self.graph, stored.value, scale_keys)

    def unscaled(self) -> Tensor:
        """Return the true value."""
        return self.rescaled()

    def rearranged(self, op_type: str, result: Sequence[int], /, **inputs: Any) -> Tensor:
        """Apply an op that commutes with a positive scale, such as a reshape or a sum. `result` is its shape."""
        moved = self.graph.emit(op_type, tuple(result), self.dtype, x=self.as_stored(), **inputs)
        return moved.stored_at(*self.scale_keys)

    def apply(self, op_type: str, **parameters: Any) -> Tensor:
        """Apply an op that keeps the shape, such as `tanh`, `exp` or `softmax`, to the true value."""
        return self.graph.emit(op_type, self.shape, self.dtype, x=self, **parameters)

    def combine(self, op_type: str, other: Tensor | float) -> Tensor:
        """Apply a binary elementwise op, with broadcasting."""
        y = other if isinstance(other, Tensor) else self.graph.constant(other, self.dtype)
        assert y.dtype is self.dtype, (op_type, self.dtype, y.dtype)
        if op_type == "mul":
            x, scale_keys = self, self.scale_keys + y.scale_keys
        else:
            scale_keys = self.scale_keys if op_type in _ADDITIVE else ()
            x, y = self.rescaled(*scale_keys), y.rescaled(*scale_keys)
        shape = np.broadcast_shapes(x.shape, y.shape)
        result = self.graph.emit(op_type, shape, x.dtype, x=x.as_stored(), y=y.as_stored())
        return result.stored_at(*scale_keys)

    def __add__(self, other: Tensor | float) -> Tensor:
        return self.combine("add", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self.combine("sub", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self if other == 1 else self.combine("mul", other)

    def __neg__(self) -> Tensor:
        return self * -1

    def matmul(self, other: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
        """Multiply matrices over the last two axes."""
        rows, inner = self.shape[-2:][:: -1 if transpose_x else 1]
        other_inner, columns = other.shape[-2:][:: -1 if transpose_y else 1]
        assert inner == other_inner, (self.shape, other.shape)
        shape = (*np.broadcast_shapes(self.shape[:-2], other.shape[:-2]), rows, columns)
        flips = {"transpose_x": transpose_x, "transpose_y": transpose_y}
        x, y = self.as_stored(), other.as_stored()
        product = self.graph.emit("matmul", shape, self.dtype, x=x, y=y, **flips)
        return product.stored_at(*self.scale_keys, *other.scale_keys)

    def cast(self, dtype: DataType) -> Tensor:
        """Convert to `dtype`."""
        if dtype is self.dtype:
            return self
        return self.graph.emit("cast", self.shape, dtype, x=self, dtype=dtype.text)

    def resolved(self, shape: Shape) -> Shape:
        """Return `shape` with a size of -1 worked out from this tensor's size."""
        size = math.prod(self.shape)
        shape = tuple(size // -math.prod(shape) if n == -1 else n for n in shape)
        assert math.prod(shape) == size, (self.shape, shape)
        return shape

    def reshape(self, *shape: int) -> Tensor:
        """Reshape, merging with a reshape just before. One size may be -1."""
        shape = self.resolved(shape)
        source, producer = self, self.graph.producer(self)
        if producer and producer.type == "reshape":
            source = Tensor(self.graph, producer.inputs["x"][0], self.scale_keys)
        return source if shape == source.shape else source.rearranged("reshape", shape, shape=shape)

    def transpose(self, *order: int) -> Tensor:
        """Permute the axes. If only axes of size 1 move, it emits a reshape."""
        shape = [self.shape[axis] for axis in order]
        moved = [axis for axis in order if self.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(*shape)
        return self.rearranged("transpose", shape, perm=order)

    def slice(self, axis: int, start: int, stop: int) -> Tensor:
        """Take `start:stop` along one axis."""
        begin, end = [0] * len(self.shape), list(self.shape)
        assert 0 <= start < stop <= end[axis], (self.shape, axis, start, stop)
        begin[axis], end[axis] = start, stop
        shape = tuple(high - low for low, high in zip(begin, end, strict=True))
        if shape == self.shape:
            return self
        to_end = [last == size for last, size in zip(end, self.shape, strict=True)]
        return self.rearranged("slice_by_index", shape, begin=begin, end=end, end_mask=to_end)

    def split(self, axis: int, *sizes: int) -> list[Tensor]:
        """Split along one axis into pieces of these sizes."""
        assert sum(sizes) == self.shape[axis], (self.shape, sizes)
        return [self.slice(axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]

    def pad(self, axis: int, size: int) -> Tensor:
        """Pad the end of `axis` with zeros, up to `size`."""
        return self.between_zeros(axis, 0, size - self.shape[axis])

    def between_zeros(self, axis: int, before: int, after: int) -> Tensor:
        """Pad both ends of `axis` with zeros."""
        if not (before or after):
            return self
        shape, amounts = list(self.shape), np.zeros((len(self.shape), 2), np.int32)
        amounts[axis] = (before, after)
        shape[axis] = before + shape[axis] + after
        return self.rearranged("pad", shape, pad=amounts.reshape(-1), mode="constant", constant_val=0.0)

    def sum(self, axis: int) -> Tensor:
        """Sum along `axis`, keeping it with size 1."""
        shape = list(self.shape)
        shape[axis] = 1
        return self.rearranged("reduce_sum", shape, axes=[axis], keep_dims=True)

    def largest(self, axis: int) -> Tensor:
        """Take the maximum along `axis`, keeping it with size 1."""
        shape = list(self.shape)
        shape[axis] = 1
        return self.rearranged("reduce_max", shape, axes=[axis], keep_dims=True)

    def gather(self, indices: Tensor, axis: int = 0) -> Tensor:
        """Gather along `axis`. `indices` must not be negative."""
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        checks = {"validate_indices": False} if self.graph.opset >= Opset.IOS17 else {}
        return self.rearranged("gather", shape, indices=indices, axis=axis, batch_dims=0, **checks)

    def normalize(self, axis: int, epsilon: float) -> Tensor:
        """Normalise to zero mean and unit variance along `axis`, with no gain."""
        epsilon *= self.scale**2
        if self.dtype is DataType.FP16:  # an epsilon that rounds to 0 would turn a zero row into NaN
            epsilon = max(epsilon, _SMALLEST_FP16)
        return self.graph.emit(
            "layer_norm", self.shape, self.dtype, x=self.as_stored(), axes=[axis], epsilon=epsilon
        )

    def conv(
        self,
        weight: LazyTensor,
        bias: LazyTensor | None = None,
        part: Part = Part.BODY,
        stride: int = 1,
        padding: int = 0,
    ) -> Tensor:
        """Convolve (N, in, *area) with a weight of [out, in, *kernel]."""
        rows, channels, *kernel = weight.shape
        assert channels == self.shape[1], (self.shape, weight.name, weight.shape)
        area = [
            (size + 2 * padding - k) // stride + 1 for size, k in zip(self.shape[2:], kernel, strict=True)
        ]
        settings = {
            "strides": [stride] * len(area),
            "pad_type": "custom" if padding else "valid",
            "pad": [padding] * 2 * len(area),
            "dilations": [1] * len(area),
            "groups": 1,
        }
        return self._weighted("conv", (self.shape[0], rows, *area), weight, bias, part, None, **settings)

    def conv_along_time(
        self,
        weight: LazyTensor,
        bias: LazyTensor | None,
        part: Part,
        stride: int,
        dilation: int,
        padding: tuple[int, int],
    ) -> Tensor:
        """Convolve (N, in, rows, time) along time, with a weight of [out, in / groups, 1, kernel]."""
        rows, channels, _, kernel = weight.shape
        batch, width, height, length = self.shape
        assert width % channels == 0, (self.shape, weight.name, weight.shape)
        steps = (length + sum(padding) - (kernel - 1) * dilation - 1) // stride + 1
        settings = {
            "strides": [1, stride],
            "pad_type": "custom" if any(padding) else "valid",
            "pad": [0, 0, *padding],
            "dilations": [1, dilation],
            "groups": width // channels,
        }
        return self._weighted("conv", (batch, rows, height, steps), weight, bias, part, None, **settings)

    def pointwise(self, weight: LazyTensor, bias: LazyTensor | None, part: Part) -> Tensor:
        """Apply a 1x1 convolution, with a weight of [out, in]."""
        return self.conv(weight.with_row_shape(weight.shape[1], *[1] * (len(self.shape) - 2)), bias, part)

    def linear(self, weight: LazyTensor, bias: LazyTensor | None, part: Part) -> Tensor:
        """Project [..., in] with a weight of [out, in]."""
        rows = weight.shape[0]
        zeros = self.graph.constant(np.zeros(rows))  # coremltools always gives this op a bias
        return self._weighted("linear", (*self.shape[:-1], rows), weight, bias, part, zeros)

    def _weighted(
        self,
        op_type: str,
        shape: Shape,
        weight: LazyTensor,
        bias: LazyTensor | None,
        part: Part,
        no_bias: Tensor | None,
        **settings: Any,
    ) -> Tensor:
        graph = self.graph
        matrix, compressed = graph.matrix(weight, part)
        x = self.rescaled(weight.name)  # scaling the input keeps the weights out of fp16's subnormals
        bias = bias and bias.scaled(x.scale)

        def times(value: Tensor, scales: Constant | None, suffix: str) -> Tensor:
            if not (compressed and scales):
                return value
            return graph.label_in_scope(value * Tensor(graph, scales), f"{compressed.label}_{suffix}")

        row_scales = compressed.row_scales if compressed else None
        product = graph.emit(
            op_type,
            shape,
            self.dtype,
            x=times(x.as_stored(), compressed.column_scales if compressed else None, "columns"),
            weight=matrix,
            bias=graph.weight(bias, weight.shape[0]) if bias and not row_scales else no_bias,
            **settings,
        )
        product = times(product, row_scales, "rows")  # Q6: the scale follows the product, not the palette
        if bias and row_scales:
            product = product + graph.weight(bias, *row_scales.type.static_shape)
        return product.stored_at(weight.name)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate along `axis`, at the scale of the first tensor."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    shape = list(first.shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    values = [tensor.rescaled(*first.scale_keys).as_stored() for tensor in tensors]
    joined = first.graph.emit("concat", tuple(shape), first.dtype, values=values, axis=axis, interleave=False)
    return joined.stored_at(*first.scale_keys)
