"""Matrices of 8-bit floats, with a scale for the whole tensor, for each row or for each block."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors import Array, LazyTensor, Shape
from coremill.formats.tensors.safetensors_file import DTYPES, StoredTensor

_CODE_TYPES = (DTYPES["F8_E4M3"], DTYPES["F8_E5M2"])
_SCALE_SUFFIXES = ("_scale", "_scale_inv")  # the codes are multiplied by either, despite the name
# These serve engines that also round activations or the cache to 8 bits.
_ACTIVATION_SCALES = {
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "k_scale",
    "kv_scale",
    "output_scale",
    "prob_scale",
    "q_scale",
    "v_scale",
}


def _block_shape(codes: StoredTensor, scales: StoredTensor, stated: list[Shape]) -> Shape:
    """Return the shape of the block that one scale covers. The last blocks may be cut short."""
    rows, columns = codes.shape
    grid = (*scales.shape, 1)[:2]
    for height, width in (*stated, (rows, columns), (1, columns), (1, columns // max(grid[1], 1) or 1)):
        if len(scales.shape) <= 2 and grid == (-(-rows // height), -(-columns // width)):
            return height, width
    raise CoremillError(
        f"{scales.name} has shape {list(scales.shape)}, which does not cover a matrix of {list(codes.shape)} by "
        "rows or by the blocks that config.json states. Check that the config and the weights belong together."
    )


def _scaled(codes: StoredTensor, scales: StoredTensor, block: Shape) -> LazyTensor:
    height, width = block
    values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)

    def read_rows(start: int, stop: int) -> Array:
        first, last = start // height, -(-stop // height)
        grid = scales.read_rows(first, last).reshape(last - first, -1)
        if grid.dtype == np.uint8:  # bare exponents
            grid = grid.view(ml_dtypes.float8_e8m0fnu)
        by_row = grid.astype(np.float32)[np.arange(start, stop) // height - first]
        factors = np.repeat(by_row, width, axis=1)[:, : codes.shape[1]]
        return np.asarray(values[codes.read_rows(start, stop).view(np.uint8)] * factors)

    return LazyTensor(codes.name, codes.shape, read_rows)


def decode_fp8(stored: Mapping[str, StoredTensor], blocks: list[Shape]) -> dict[str, LazyTensor]:
    """Replace each FP8 matrix and its scales with one float tensor. `blocks` are the shapes that the config states."""
    tensors: dict[str, LazyTensor] = {
        name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in _ACTIVATION_SCALES
    }
    for name, codes in stored.items():
        scales = next((stored[name + suffix] for suffix in _SCALE_SUFFIXES if name + suffix in stored), None)
        if scales and codes.dtype in _CODE_TYPES and len(codes.shape) == 2 and codes.size:
            tensors[name] = _scaled(codes, scales, _block_shape(codes, scales, blocks))
            del tensors[scales.name]
    return tensors
