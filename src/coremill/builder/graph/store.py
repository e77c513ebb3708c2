"""One constant for each weight, however many functions use it (Q9)."""

from collections.abc import Callable

from coremill.builder.graph.scales import Scales
from coremill.formats.mil import Argument, Constant, DataType, Immediate
from coremill.formats.mil.weights import CompressedWeight, Part, streamed
from coremill.formats.tensors import Array, LazyTensor, Shape

Compress = Callable[[LazyTensor, Part], CompressedWeight | None]  # None leaves the weight alone


class WeightStore:
    def __init__(
        self, dtype: DataType, compress: Compress | None = None, scales: Scales | None = None
    ) -> None:
        self.dtype, self.scales = dtype, scales or Scales()
        self.origins: dict[Argument, tuple[LazyTensor, Part]] = {}  # of the matrices that are not compressed
        self._compress = compress
        self._literals: dict[tuple[object, Shape, bytes], Immediate] = {}
        self._dense: dict[tuple[str, Shape], Constant] = {}
        self._matrices: dict[tuple[str, Shape], Constant | CompressedWeight] = {}

    def literal(self, values: Array) -> Immediate:
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._literals:
            self._literals[key] = Immediate(values)
        return self._literals[key]

    def dense(self, tensor: LazyTensor) -> Constant:
        key = (tensor.name, tensor.shape)
        if key not in self._dense:
            self._dense[key] = streamed(tensor, self.dtype)
        return self._dense[key]

    def matrix(self, tensor: LazyTensor, part: Part) -> Constant | CompressedWeight:
        key = (tensor.name, tensor.shape)
        if key not in self._matrices:
            compressed = self._compress(tensor, part) if self._compress and part is not Part.EXACT else None
            self._matrices[key] = compressed or self.dense(tensor)
            if not compressed:
                self.origins[self.dense(tensor)] = tensor, part
        return self._matrices[key]
