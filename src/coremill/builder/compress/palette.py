"""A matrix as codes into small tables, one table for each group of output rows."""

from dataclasses import dataclass

import numpy as np

from coremill.formats.mil import DataType
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.casting import cast_weights, require_finite
from coremill.formats.tensors.lazy import BLOCK_VALUES
from coremill.utils.threads import in_parallel


@dataclass(frozen=True)
class Palette:
    """A palettized matrix: value = tables[row // group, code] * row scale * column scale."""

    codes: Array  # uint8 [rows, columns]
    tables: Array  # float32 [groups, 2 ** bits], exact in the stored type
    row_scales: Array | None = None
    column_scales: Array | None = None

    def dense(self) -> Array:
        """Return the decompressed matrix."""
        grouped = self.codes.reshape(len(self.tables), -1)
        values = np.take_along_axis(self.tables, grouped, axis=1).reshape(self.codes.shape)
        if self.row_scales is not None and self.column_scales is not None:
            values *= self.row_scales[:, None] * self.column_scales
        return values


def representable(values: Array, dtype: DataType, name: str) -> Array:
    """Round `values` to `dtype`, and return them as float32."""
    return cast_weights(values, dtype.numpy, name).astype(np.float32)


def group_runs(groups: int, values_per_group: int) -> list[slice]:
    """Split the groups into runs of about one block of values, for threads to share."""
    step = max(1, BLOCK_VALUES // values_per_group)
    return [slice(start, min(start + step, groups)) for start in range(0, groups, step)]


def fit_palette(tensor: LazyTensor, bits: int, group: int, dtype: DataType) -> tuple[Palette, float]:
    """Palettize by k-means on the weights alone. Also return the RMS error relative to the weights' RMS."""
    from coremill.builder.compress import clustering

    rows, columns = tensor.shape[0], tensor.size // tensor.shape[0]
    codes = np.empty((rows // group, group, columns), np.uint8)
    tables = np.empty((len(codes), 1 << bits), np.float32)

    def fit(run: slice) -> tuple[float, float]:
        block = tensor.read_rows(run.start * group, run.stop * group)
        values = block.astype(np.float32).reshape(codes[run].shape)
        require_finite(values, tensor.name)
        clustering.fit_tables(values, np.ones(values.shape[:2]), np.ones(columns), tables[run])
        tables[run] = representable(tables[run], dtype, tensor.name)
        error = clustering.assign(values, tables[run], codes[run])
        return error, float(np.einsum("ijk,ijk->", values, values))

    error, energy = np.sum(list(in_parallel(fit, group_runs(len(codes), group * columns))), axis=0)
    return Palette(codes.reshape(rows, columns), tables), float(np.sqrt(error / (energy or 1)))
