"""Integers packed in a few bits each, and MLX's affine quantisation of a matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors.lazy import Array, LazyTensor
from coremill.formats.tensors.safetensors_file import StoredTensor


def packed_size(count: int, bits: int) -> int:
    """Return the number of bytes that `count` packed codes take."""
    return (count * bits + 7) // 8


def _word(bits: int) -> tuple[int, int, type[np.unsignedinteger]]:
    """Find the shortest run of codes that ends on a byte. Return its codes, its bytes and a type that holds it."""
    codes = 8 // math.gcd(8, bits)
    size = codes * bits // 8
    return codes, size, np.uint8 if size == 1 else np.uint32 if size <= 4 else np.uint64


def pack_bits(codes: Array, bits: int) -> Array:
    """Pack the low `bits` of each code into flat uint8 bytes."""
    flat = codes.reshape(-1).astype(np.uint8, copy=False)
    if bits == 8:
        return flat
    per_word, word_size, word_type = _word(bits)
    lanes = np.pad(flat & np.uint8((1 << bits) - 1), (0, -flat.size % per_word)).reshape(-1, per_word)
    words = lanes[:, 0].astype(word_type)
    for lane in range(1, per_word):
        words |= lanes[:, lane].astype(word_type) << word_type(lane * bits)
    stream = words.view(np.uint8).reshape(len(words), words.itemsize)[:, :word_size]
    return stream.reshape(-1)[: packed_size(flat.size, bits)]


def unpack_bits(stream: Array, bits: int, count: int) -> Array:
    """Unpack the first `count` codes of flat uint8 bytes, as uint8."""
    if bits == 8:
        return stream[:count]
    per_word, word_size, word_type = _word(bits)
    used = stream[: packed_size(count, bits)]
    padded = np.zeros((-(-count // per_word), np.dtype(word_type).itemsize), np.uint8)
    padded[:, :word_size] = np.pad(used, (0, -used.size % word_size)).reshape(-1, word_size)
    words = padded.view(word_type)[:, 0]
    codes = np.empty((len(words), per_word), np.uint8)
    for lane in range(per_word):
        codes[:, lane] = (words >> word_type(lane * bits)) & word_type((1 << bits) - 1)
    return codes.reshape(-1)[:count]


@dataclass(frozen=True)
class AffineTensor(LazyTensor):
    """An MLX-quantised matrix. It reads as float32, and keeps its packed parts so they can be stored unchanged."""

    codes: StoredTensor  # uint32 [rows, width * bits / 32]
    scales: StoredTensor  # [rows, width / group_size]
    biases: StoredTensor
    bits: int
    group_size: int

    @staticmethod
    def from_parts(
        codes: StoredTensor, scales: StoredTensor, biases: StoredTensor, bits: int
    ) -> AffineTensor:
        """Make the matrix from its stored codes, scales and biases, whose shapes must agree."""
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
