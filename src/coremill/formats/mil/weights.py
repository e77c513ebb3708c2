"""How a weight matrix is held in a program."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from coremill.formats.mil.constants import Constant, Streamed, to_storage
from coremill.formats.mil.types import DataType, TensorType
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.casting import cast_weights


class Part(enum.Enum):
    """What a matrix is for, which decides how hard it may be compressed."""

    BODY = "body"
    HEAD = "head"
    EMBEDDING = "embedding"
    FINE = "fine"  # its errors go straight into a sound, so it keeps 8 bits
    EXACT = "exact"  # small and sensitive, so never compressed


@dataclass(frozen=True)
class CompressedWeight:
    """The inputs of a `constexpr_*` op. Scales multiply the product's output rows and its input channels."""

    label: str  # ends the names of its ops
    op_type: str
    inputs: dict[str, Constant]
    row_scales: Constant | None = None
    column_scales: Constant | None = None


def streamed(tensor: LazyTensor, dtype: DataType) -> Streamed:
    """Return a constant that reads and casts `tensor` block by block, as it is written."""

    def produce() -> Iterator[Array]:
        for block in tensor.blocks():
            yield to_storage(cast_weights(block, dtype.numpy, tensor.name), dtype)

    return Streamed(TensorType(dtype, tensor.shape), produce)
