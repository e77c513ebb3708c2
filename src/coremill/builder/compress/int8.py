"""Eight-bit integers with one scale for each output row."""

import numpy as np

from coremill.builder.compress.palette import representable
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array, LazyTensor

_SMALLEST_NORMAL_FP16 = 2.0**-14


def fit_int8(tensor: LazyTensor, dtype: DataType) -> tuple[Array, Array, float]:
    """Codes, row scales, and the RMS error as a share of the weights' RMS."""
    codes, scales, error, energy = [], [], 0.0, 0.0
    for block in tensor.blocks():
        rows = block.astype(np.float32).reshape(len(block), -1)
        largest = np.abs(rows).max(axis=1, keepdims=True)
        scales.append(representable(np.maximum(largest / 127, _SMALLEST_NORMAL_FP16), dtype, tensor.name))
        codes.append(np.clip(np.rint(rows / scales[-1]), -127, 127).astype(np.int8))
        error += float(np.square(rows - codes[-1] * scales[-1]).sum())
        energy += float(np.square(rows).sum())
    return np.concatenate(codes), np.concatenate(scales), (error / (energy or 1)) ** 0.5
