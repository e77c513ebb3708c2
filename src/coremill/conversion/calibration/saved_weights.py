"""The compressed weights that a conversion saved, read back for the calibration graphs to run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from coremill.builder.compress.palette import Palette
from coremill.builder.graph import WeightStore
from coremill.builder.graph.scales import Scales
from coremill.builder.layers.context import Table
from coremill.builder.layers.network import VocabularyHead
from coremill.builder.layouts.bundle import TOKEN_TABLES
from coremill.conversion.calibration.graphs import SourceWeights
from coremill.conversion.saving import LaidOut
from coremill.formats.coreml.blobs import RECORD, WEIGHT_FILE, place_blobs
from coremill.formats.mil import Constant, DataType
from coremill.formats.mil.constants import from_storage
from coremill.formats.mil.weights import CompressedWeight, Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.safetensors_file import OpenFile
from coremill.runtime.tables import Tables

_HEAD_ROWS = 4096  # at once
Matrices = dict[tuple[str, Part], LazyTensor]


def _decompressed(parts: dict[str, Array], start: int, stop: int) -> Array:
    """Return some rows of a compressed matrix, from its stored parts."""
    if "scale" in parts:
        values = parts["quantized_data"][start:stop].reshape(stop - start, -1).astype(np.float32)
        values *= parts["scale"][start:stop, None].astype(np.float32)
        return values
    codes, tables = parts["indices"], parts["lut"]
    own_tables = tables.reshape(len(tables), -1)[np.arange(start, stop) * len(tables) // len(codes)]
    palette = Palette(codes[start:stop].reshape(stop - start, -1), own_tables.astype(np.float32))
    if "rows" in parts:
        rows, columns = (parts[name].reshape(-1).astype(np.float32) for name in ("rows", "columns"))
        palette = replace(palette, row_scales=rows[start:stop], column_scales=columns)
    return palette.dense()


class _SavedStore(WeightStore):
    def __init__(self, saved: Matrices, scales: Scales | None) -> None:
        super().__init__(DataType.FP32, scales=scales)
        self._saved = saved

    def matrix(self, tensor: LazyTensor, part: Part) -> Constant | CompressedWeight:
        saved = self._saved.get((tensor.name, part))
        return super().matrix(saved.with_row_shape(*tensor.shape[1:]) if saved else tensor, part)


class SavedWeights(SourceWeights):
    """The weights and token tables of a bundle that is being written in `folder`. One is in memory at a time."""

    def __init__(self, laid_out: LaidOut, folder: Path, tables: Tables) -> None:
        bundle = laid_out.bundle
        on_host = [*bundle.tables.get(TOKEN_TABLES, ()), *(table.name for table in bundle.shared_tables)]
        self._tables = {name: tables[name] for name in on_host}
        self._records: dict[Constant, tuple[OpenFile, int]] = {}
        for path, program in bundle.programs.items():
            file, offsets = OpenFile(folder / path / WEIGHT_FILE), place_blobs(program.constants())[0]
            self._records |= {constant: (file, offset) for constant, offset in offsets.items()}
        compressed = {}
        for choice in laid_out.compressor.choices:
            if isinstance(weight := bundle.store.matrix(choice.tensor, choice.part), CompressedWeight):
                compressed[choice.tensor.name, choice.part] = choice.tensor, weight
        parts_of = lru_cache(1)(lambda key: self._parts(compressed[key][1]))

        def read_rows(key: tuple[str, Part], start: int, stop: int) -> Array:
            return _decompressed(parts_of(key), start, stop)

        self._matrices: Matrices = {
            key: LazyTensor(
                tensor.name, (tensor.shape[0], tensor.size // tensor.shape[0]), partial(read_rows, key)
            )
            for key, (tensor, _) in compressed.items()
        }
        self._head_pieces = [each.tensor for each in laid_out.compressor.choices if each.part is Part.HEAD]

    def _parts(self, weight: CompressedWeight) -> dict[str, Array]:
        def read(constant: Constant) -> Array:
            if constant not in self._records:  # it is small enough to stand in the program
                return constant.array()
            file, offset = self._records[constant]
            return from_storage(file.read(offset + RECORD.size, constant.type.byte_count), constant.type)

        parts = weight.inputs | {"rows": weight.row_scales, "columns": weight.column_scales}
        return {name: read(constant) for name, constant in parts.items() if constant}

    def store(self, scales: Scales | None = None) -> WeightStore:
        """Return an empty fp32 store, which has the saved matrices in the place of the checkpoint's."""
        return _SavedStore(self._matrices, scales)

    def rows(self, table: Table) -> LazyTensor:
        """Return a table's saved rows, times its scale."""
        in_package = self._matrices.get((table.rows.name, Part.EMBEDDING))
        return self._tables.get(table.name) or (in_package or table.rows).scaled(table.scale)

    def head_pieces(self, head: VocabularyHead) -> Iterator[tuple[VocabularyHead, VocabularyHead]]:
        """Yield the head a few rows at a time, in order: each piece as the checkpoint has it, and as it was saved."""
        first = 0
        for tensor in self._head_pieces or [head.project.weight]:
            exact = head.project.rows(first, first + tensor.shape[0])
            saved = replace(exact, weight=self._matrices.get((tensor.name, Part.HEAD), exact.weight))
            for start in range(0, tensor.shape[0], _HEAD_ROWS):
                rows = start, min(start + _HEAD_ROWS, tensor.shape[0])
                yield replace(head, project=exact.rows(*rows)), replace(head, project=saved.rows(*rows))
            first += tensor.shape[0]
