"""Matrices in MLX's affine form: value = code * scale + bias, for each group of a row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors.bits import unpack_bits
from coremill.formats.tensors.lazy import Array, LazyTensor
from coremill.formats.tensors.safetensors_file import StoredTensor


@dataclass(frozen=True)
class AffineTensor(LazyTensor):
    """Reads as float32 rows, and keeps its packed parts so that they can be stored as they are."""

    codes: StoredTensor  # uint32 [rows, width * bits / 32]
    scales: StoredTensor  # [rows, width / group_size]
    biases: StoredTensor
    bits: int
    group_size: int

    @staticmethod
    def from_parts(
        codes: StoredTensor, scales: StoredTensor, biases: StoredTensor, bits: int
    ) -> AffineTensor:
        width, groups = codes.shape[1] * 32 // bits, scales.shape[1]
        if scales.shape != biases.shape or scales.shape != (codes.shape[0], groups) or width % groups:
            raise CoremillError(
                f"{codes.name} is {list(codes.shape)} at {bits} bits, which its scales {list(scales.shape)} and "
                f"biases {list(biases.shape)} do not fit. Download or copy the file again."
            )

        def read_rows(start: int, stop: int) -> Array:
            stream = codes.read_rows(start, stop).view(np.uint8).reshape(-1)
            values = unpack_bits(stream, bits, (stop - start) * width).astype(np.float32)
            values = values.reshape(stop - start, groups, width // groups)
            values *= scales.read_rows(start, stop).astype(np.float32)[:, :, None]
            values += biases.read_rows(start, stop).astype(np.float32)[:, :, None]
            return values.reshape(stop - start, width)

        shape = (codes.shape[0], width)
        return AffineTensor(codes.name, shape, read_rows, codes, scales, biases, bits, width // groups)
