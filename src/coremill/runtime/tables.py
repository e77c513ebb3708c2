"""The host's lookup tables, such as embeddings and RoPE angles. They are read by row, and never held whole."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.coreml.stored_rows import open_piece
from coremill.formats.manifest import Manifest, TableEntry
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.packing import AffineTensor
from coremill.formats.tensors.safetensors_file import open_safetensors
from coremill.utils.files import inside


def _open_pieces(folder: Path, entry: TableEntry, floats: DataType) -> LazyTensor:
    count, width = entry.shape
    ends = np.cumsum([piece.rows for piece in entry.pieces]).tolist()
    if ends[-1] != count:
        raise CoremillError(
            f"The manifest's pieces hold {ends[-1]} of a table's {count} rows. Convert the model again."
        )
    pieces = [open_piece(inside(folder, p.package, "The manifest"), p, width, floats) for p in entry.pieces]

    def read_rows(start: int, stop: int) -> Array:
        spans = zip(pieces, [0, *ends], ends, strict=False)
        return np.concatenate(
            [p.read_rows(max(start, a) - a, min(stop, b) - a) for p, a, b in spans if a < stop and start < b]
        )

    return LazyTensor(entry.pieces[0].package, entry.shape, read_rows).scaled(entry.scale)


def _open_table(folder: Path, entry: TableEntry, floats: DataType) -> LazyTensor:
    if entry.pieces:
        return _open_pieces(folder, entry, floats)
    path = inside(folder, entry.file, "The manifest")
    stored, module = open_safetensors(path), entry.key.removesuffix(".weight")
    try:
        table: LazyTensor = stored[entry.key]
        if entry.bits:
            parts = stored[entry.key], stored[f"{module}.scales"], stored[f"{module}.biases"]
            table = AffineTensor.from_parts(*parts, entry.bits)
    except KeyError as error:
        raise CoremillError(f"{path} lacks the tensor {error}. Convert the model again.") from None
    if table.shape != entry.shape:
        raise CoremillError(
            f"{path}: {entry.key} is {list(table.shape)}, but the manifest says {list(entry.shape)}. "
            "Convert the model again."
        )
    return table.scaled(entry.scale)


class Tables:
    """A bundle's lookup tables by name, each already multiplied by its scale."""

    def __init__(self, tables: Mapping[str, LazyTensor]) -> None:
        self._tables = tables

    @staticmethod
    def of_bundle(folder: Path, manifest: Manifest) -> "Tables":
        """Open the tables that a manifest lists."""
        floats = DataType(manifest.precision)
        return Tables({name: _open_table(folder, entry, floats) for name, entry in manifest.tables.items()})

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self._tables:
            raise CoremillError(f"The manifest lists no table {name}. Convert the model again.")
        return self._tables[name]

    def rows(self, name: str, indices: Array) -> Array:
        """Return the rows at `indices` of the table `name`."""
        table = self[name]
        outside = indices[(indices < 0) | (indices >= table.shape[0])]
        if len(outside):
            raise CoremillError(f"Id {outside[0]} has no row in {name}, which has {table.shape[0]} rows.")
        return table.take(indices)
