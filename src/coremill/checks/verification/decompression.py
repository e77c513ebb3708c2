"""Give the reference the weights that a compressed bundle really holds.

Against that reference, the graph can be held to the limits of an uncompressed one. The manifest's record
of each weight's error keeps a damaged weight from passing as loss from compression.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coremill.checks.metrics import Comparison
from coremill.checks.verification.reference.model import Reference
from coremill.engines.select import portable_interpreter
from coremill.errors import CoremillError
from coremill.formats.coreml.reader import read_program
from coremill.formats.manifest import Manifest
from coremill.formats.mil import Constant, Function, Operation, Opset
from coremill.formats.mil.views import ROTATION
from coremill.formats.tensors import Array
from coremill.runtime.tables import Tables

_LABEL = re.compile(r"weight_\d+(?:_rows|_columns)?$")
_UNEXPLAINED_LIMIT = 0.01  # of a weight's RMS, beyond the recorded error
_TABLE_ERROR = 0.03  # half a step of 255 across a row whose range is 15 times its RMS
_PROBE_ROWS = 8


def functions_of(folder: Path, manifest: Manifest) -> Iterator[Function]:
    """Yield every function of a bundle's packages."""
    for package in manifest.packages:
        yield from read_program(folder / package.path).functions.values()


def label_of(operation: Operation) -> str | None:
    """Return the label of an op that decompresses or scales a weight, or None."""
    return found[0] if (found := _LABEL.search(operation.name)) else None


def by_label(functions: Iterable[Function]) -> dict[str, Operation]:
    """Return the labelled ops of these functions, by label."""
    return {label: op for function in functions for op in function.operations if (label := label_of(op))}


def constant_result(operations: Sequence[Operation]) -> Array:
    """Run ops that take only constants and each other's results, and return what the last gives."""
    alone = Function("main", Opset.IOS18, [], [], list(operations), list(operations[-1].outputs))
    (values,) = portable_interpreter().prepare(alone).run({}).values()
    return values


def matrix_of(module: Any) -> Array:
    """Return a torch module's weight as [outputs, inputs]."""
    return np.asarray(module.weight.detach().numpy().reshape(len(module.weight), -1))


def weighted_modules(reference: Reference) -> list[Any]:
    """Return the modules that have a matrix. A tied head first gets its own copy, as a bundle stores them apart."""
    model = reference.model
    if getattr(head := model.get_output_embeddings(), "weight", None) is not None:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return [module for module in model.modules() if getattr(getattr(module, "weight", None), "ndim", 0) > 1]


def put_rows(module: Any, rows: Array | slice, values: Array) -> None:
    """Overwrite rows of a torch module's weight."""
    with torch.no_grad():
        module.weight[rows] = torch.from_numpy(values).reshape(len(values), *module.weight.shape[1:])


def labelled_matrix(label: str, operations: dict[str, Operation]) -> Array:
    """Decompress the weight with this label, and apply its row and column scales."""
    if label not in operations:
        raise CoremillError(f"The manifest lists {label}, which no package holds. Convert the model again.")
    values = constant_result([operations[label]])
    values = values.reshape(len(values), -1)
    for suffix, shape in (("rows", (-1, 1)), ("columns", (1, -1))):
        if scaling := operations.get(f"{label}_{suffix}"):
            scales = scaling.inputs["y"][0]
            assert isinstance(scales, Constant)
            values *= scales.array().astype(np.float32).reshape(shape)
    return values


def stored_rotation(folder: Path, manifest: Manifest) -> Array | None:
    """Return the matrix by which the bundle rotates its residual stream (QuaRot), or None if it does not."""
    if not (manifest.settings.compression and manifest.settings.compression.rotated):
        return None
    names = f"{ROTATION}_0", f"{ROTATION}_1"
    for function in functions_of(folder, manifest):
        weights = [op.inputs["weight"][0] for op in function.operations if op.name in names]
        if factors := [w.array().astype(np.float32)[:, :, 0, 0] for w in weights if isinstance(w, Constant)]:
            # The channels are a grid. One conv mixes its rows, and after a transpose the other does.
            size = len(factors[0]) * len(factors[1])
            return np.asarray(np.einsum("ik,jl->jikl", *factors).reshape(size, -1))
    raise CoremillError(
        "The manifest says that the residual is rotated, and no package does it. Convert again."
    )


def _gain(norm: Any) -> Array:
    """Return what a norm multiplies by, however it stores that. A gain of 0 becomes one too small to matter."""
    with torch.no_grad():
        norm.weight[norm.weight == 0] = 2.0**-40
        return np.asarray(norm(torch.full((1, 1, len(norm.weight)), 2.0**10))[0, 0].numpy())


class _WeightInjector:
    """Puts weights into the reference. They are matched by shape and likeness, as libraries' names differ."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._modules = weighted_modules(reference)
        self._blocks = {
            inner: block
            for block in reference.model.modules()
            for branch in block.children()
            for inner in branch.children()
        }

    def _gains(self, module: Any) -> list[Array]:
        """Return the gains of the norms in the block that contains `module`."""
        parts = self._blocks.get(module, module).children()
        shape = module.weight.shape[1:]
        return [
            _gain(part) for part in parts if getattr(getattr(part, "weight", None), "shape", None) == shape
        ]

    def __call__(
        self, name: str, values: Array, source_rows: int, rows: Array, is_table: bool, has_gain: bool = False
    ) -> float:
        """Replace the nearest weight's `rows`, and return the RMS change relative to the source's RMS.

        With `has_gain`, `values` have their norm's gain folded in.
        """
        candidates = [
            (module, gain)
            for module in self._modules
            if isinstance(module, torch.nn.Embedding) == is_table
            and (len(module.weight), module.weight[0].numel()) == (source_rows, values.shape[1])
            for gain in (self._gains(module) if has_gain else [np.ones(1, np.float32)])
        ]
        if not candidates or len(rows) != len(values) or rows.max() >= source_rows:
            raise CoremillError(
                f"{self._reference.location.name} has nothing shaped like the bundle's {name}. "
                "Name its source with `against`."
            )
        probe = np.linspace(0, len(rows) - 1, _PROBE_ROWS).astype(int)
        distances = [np.square(matrix_of(m)[rows[probe]] * g - values[probe]).sum() for m, g in candidates]
        module, gain = candidates[distances.index(min(distances))]
        source = matrix_of(module)[rows] * gain
        put_rows(module, rows, values / gain)
        return float(np.linalg.norm(source - values) / (np.linalg.norm(source) or 1))


def install_stored_weights(reference: Reference, folder: Path, manifest: Manifest) -> Comparison:
    """Put the bundle's weights into `reference`, and return each one's error beyond what the manifest records."""
    account = manifest.settings.compression
    assert account
    operations = by_label(functions_of(folder, manifest))
    rotation = stored_rotation(folder, manifest)
    inject = _WeightInjector(reference)
    pairs = [(0.0, 0.0)] * (not account.weights)
    for entry in account.weights:
        rows = np.concatenate([np.arange(*run) for run in entry.rows])
        values = labelled_matrix(entry.label, operations)
        if rotation is not None and entry.rotated:
            values = values @ rotation if entry.rotated == "inputs" else rotation.T @ values
        has_gain = entry.rotated == "inputs"
        found = inject(entry.source, values, entry.source_rows, rows, entry.is_table, has_gain)
        pairs.append((found, entry.error))
    tables = Tables.of_bundle(folder, manifest)
    for name, table in manifest.tables.items():
        if name in account.tables or table.pieces:
            values = np.concatenate(list(tables[name].blocks())) / np.float32(table.scale)
            heads = [entry.error for entry in account.weights if entry.source_rows == len(values)]
            rounding = _TABLE_ERROR * 255 / ((1 << (table.bits or 8)) - 1)
            most = max(heads, default=0) if table.pieces else rounding
            pairs.append((inject(name, values, len(values), np.arange(len(values)), True), most))
    found_errors, recorded = np.nan_to_num(np.array(pairs).T, nan=np.inf)
    excess = np.sqrt(np.maximum(found_errors**2 - (1.0005 * recorded) ** 2, 0))  # the record has four digits
    largest, mean = float(excess.max()), float(excess.mean())
    return Comparison("unexplained weight error", largest, mean, excess.tolist(), _UNEXPLAINED_LIMIT)


def _rounded(module: Any, inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(_rounded(module, inputs, each) for each in output)
    return output.half().float() if output.is_floating_point() else output


def round_as_stored(reference: Reference, manifest: Manifest) -> None:
    """Round the reference's weights, embeddings and RoPE tables to fp16, as the bundle stores them."""
    tables = [module for module in weighted_modules(reference) if isinstance(module, torch.nn.Embedding)]
    # These tables are unpacked in fp32.
    packed = {table.shape for table in manifest.tables.values() if table.bits or table.pieces}
    exact = {id(table.weight) for table in tables if tuple(table.weight.shape) in packed}
    with torch.no_grad():
        for weight in (each for each in reference.model.parameters() if id(each) not in exact):
            weight.copy_(weight.half())
    rotary = (module for name, module in reference.model.named_modules() if name.endswith("rotary_emb"))
    for module in (*tables, *rotary):
        module.register_forward_hook(_rounded)
