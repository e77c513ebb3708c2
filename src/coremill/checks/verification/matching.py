"""Find the source's matrix behind each compressed weight of a bundle that keeps no record of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coremill.checks.verification.decompression import (
    by_label,
    constant_result,
    functions_of,
    label_of,
    labelled_matrix,
    matrix_of,
    put_rows,
    weighted_modules,
)
from coremill.checks.verification.reference.model import Reference
from coremill.formats.manifest import Manifest
from coremill.formats.mil import Constant, Operation
from coremill.formats.mil.views import FunctionView, argument, setting
from coremill.formats.tensors import Array

# By bits, how far a compressed matrix may be from its source, as a share of the source's RMS. Plain k-means
# stays under half of each, and two unrelated matrices are 1.4 apart.
_FURTHEST = {1: 0.8, 2: 0.7, 3: 0.5, 4: 0.35, 6: 0.15, 8: 0.08}
_PROBE_ROWS = 8


class UnmatchedError(Exception):
    """A compressed weight matches nothing in the reference. The message says which, and why."""


@dataclass(frozen=True)
class StoredWeight:
    """A compressed weight. `operations` decompress it, and in our own packages `labelled` has its scaling ops."""

    operations: tuple[Operation, ...]
    labelled: dict[str, Operation]
    is_table: bool
    is_transposed: bool

    @property
    def name(self) -> str:
        """The name of the op that gives the dense weight."""
        return self.operations[-1].name

    @property
    def bits(self) -> int:
        """The bit width of its codes."""

        def width(operation: Operation) -> int:
            if "shape" in operation.inputs and (table := argument(operation, "lut")):  # as before iOS 18
                return int(math.log2(table.type.size))
            return min(each.type.dtype.bits or 32 for each in operation.arguments())

        return min(map(width, self.operations))

    def values(self) -> Array:
        """Return the decompressed weight as [outputs, inputs]."""
        if (label := label_of(self.operations[-1])) in self.labelled:
            return labelled_matrix(str(label), self.labelled)
        values = constant_result(self.operations)
        if self.is_transposed:
            return np.ascontiguousarray(values.squeeze().T)
        return values.reshape(len(values), -1)


def _decompression(view: FunctionView, operation: Operation) -> Iterator[Operation]:
    for earlier in dict.fromkeys(filter(None, map(view.producer, operation.arguments()))):
        yield from _decompression(view, earlier)
    yield operation


def compressed_weights(folder: Path, manifest: Manifest) -> list[StoredWeight]:
    """Return each compressed weight of a bundle once, however many functions share it."""
    found = {}
    for function in functions_of(folder, manifest):
        view, labelled = FunctionView(function), by_label([function])
        for operation in function.operations:
            if not operation.type.startswith("constexpr_") or operation.type == "constexpr_cast":
                continue
            chain = tuple(_decompression(view, operation))
            constants = tuple(a for op in chain for a in op.arguments() if isinstance(a, Constant))
            for user in (user for result in operation.outputs for user in view.users(result)):
                if not user.type.startswith("constexpr_"):
                    use = user.type == "gather", user.type == "matmul" and not setting(user, "transpose_y", 0)
                    found[constants, use] = StoredWeight(chain, labelled, *use)
    return list(found.values())


@dataclass(frozen=True)
class _Match:
    module: Any
    rows: slice
    error: float


def _best_run(module: Any, values: Array) -> slice:
    """Return the module's run of rows nearest to `values`. Heads and fused projections are stored in pieces."""
    source, count = matrix_of(module), len(values)
    starts = len(source) - count + 1
    probe = np.linspace(0, count - 1, _PROBE_ROWS).astype(int)
    distances = np.einsum("ij,ij->i", source, source)[:, None] - 2 * source @ values[probe].T
    start = int(np.sum([distances[row : row + starts, n] for n, row in enumerate(probe)], axis=0).argmin())
    return slice(start, start + count)


def _nearest(places: Sequence[tuple[Any, slice]], values: Array) -> list[_Match]:
    """Return the place nearest to `values` by a few rows, with any others that hold the very same numbers."""
    if not places:
        return []
    probe = np.linspace(0, len(values) - 1, _PROBE_ROWS).astype(int)
    sources = [matrix_of(module)[rows] for module, rows in places]
    best = min(sources, key=lambda source: float(np.square(source[probe] - values[probe]).sum()))
    error = float(np.linalg.norm(best - values) / (np.linalg.norm(best) or 1))
    return [
        _Match(*place, error)
        for place, source in zip(places, sources, strict=True)
        if np.array_equal(source[probe], best[probe]) and np.array_equal(source, best)
    ]


def _matches(weight: StoredWeight, modules: Sequence[Any]) -> list[_Match]:
    values = weight.values()
    limit = _FURTHEST[max(bits for bits in _FURTHEST if bits <= weight.bits)]
    fitting = [
        module
        for module in modules
        if isinstance(module, torch.nn.Embedding) == weight.is_table
        and values.ndim == 2
        and module.weight[0].numel() == values.shape[1]
    ]
    found = _nearest([(m, slice(0, len(values))) for m in fitting if len(m.weight) == len(values)], values)
    if not (found and found[0].error <= limit):
        found += _nearest([(m, _best_run(m, values)) for m in fitting if len(m.weight) > len(values)], values)
    if near := [match for match in found if match.error <= limit]:
        return near
    if not found:
        raise UnmatchedError(f"the source has no matrix shaped like its weight {weight.name}")
    raise UnmatchedError(
        f"its weight {weight.name} is {min(match.error for match in found):.0%} from the source's nearest matrix, "
        f"and {weight.bits} bits explain at most {limit:.0%}"
    )


def install_matched_weights(reference: Reference, weights: Sequence[StoredWeight]) -> list[float]:
    """Put the weights into `reference`, and return each one's error. All are matched before any is changed."""
    modules = weighted_modules(reference)
    matched = [(weight, _matches(weight, modules)) for weight in weights]
    replaced = {module: np.zeros(len(module.weight), bool) for module in modules}
    for weight, matches in matched:
        values = weight.values()
        for match in matches:
            taken = replaced[match.module][match.rows]
            if not np.array_equal(matrix_of(match.module)[match.rows][taken], values[taken]):
                raise UnmatchedError(
                    f"it holds the matrix behind {weight.name} twice, compressed differently"
                )
            put_rows(match.module, match.rows, values)
            taken[:] = True
    return [matches[0].error for _, matches in matched]
