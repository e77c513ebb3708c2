"""Apply a scheme to each weight that a graph asks for, and keep the account."""

import math
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from coremill.builder.compress.forms import Stored, int8_weight, palette_weight, stored_palette
from coremill.builder.compress.gptq import Hessian, RowFeedback, fit_gptq
from coremill.builder.compress.palette import fit_palette, representable
from coremill.builder.compress.scheme import Scheme
from coremill.formats.mil import DataType
from coremill.formats.mil.constants import to_storage
from coremill.formats.mil.weights import CompressedWeight, Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.casting import require_finite

_SMALLEST_NORMAL_FP16 = 2.0**-14


class SpillFile:
    _file: IO[bytes]

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def opened_in(self, folder: Path) -> Iterator[None]:
        """The file has no name, so nothing is left of it however the process ends."""
        with tempfile.TemporaryFile(dir=folder) as self._file:
            yield

    def store(self, parts: Stored) -> Callable[[], Stored]:
        forms = {name: (part.nbytes, part.dtype, part.shape) for name, part in parts.items()}
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.writelines(np.ascontiguousarray(part).data for part in parts.values())

        def fetch() -> Stored:
            with self._lock:
                self._file.seek(start)
                return {
                    name: np.frombuffer(self._file.read(size), dtype).reshape(shape)
                    for name, (size, dtype, shape) in forms.items()
                }

        return fetch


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


@dataclass(frozen=True)
class WeightChoice:
    """What became of one weight. `bits` is None if it was left alone, and `group` None for int8."""

    label: str
    tensor: LazyTensor
    part: Part
    bits: int | None
    group: int | None
    remark: str | None = None


class Compressor:
    """One that `expects_calibration` only outlines weights, in the forms that they will have after it."""

    def __init__(self, scheme: Scheme, dtype: DataType, expects_calibration: bool = False) -> None:
        self._expects_calibration = expects_calibration
        self.scheme, self._dtype, self.spill_file = scheme, dtype, SpillFile()
        self.widths: dict[str, int] = {}  # by tensor name, where they differ from the scheme's
        self.head_hessian: Hessian | None = None  # the head is cut differently by each layout
        self.remarks: list[str] = []  # on how it was calibrated
        self.choices: list[WeightChoice] = []
        self.errors: dict[str, float] = {}  # by tensor name, once fitted
        self._calibrated: dict[str, Callable[[], Stored]] = {}

    def palette_for(self, tensor: LazyTensor, part: Part) -> tuple[int, int] | None:
        """Its width and group."""
        bits, group = self.scheme.palette_width(part), self.scheme.group_for(tensor.shape[0])
        if bits is None or group is None or tensor.origin is None:
            return None
        return self.widths.get(tensor.name, bits), group

    def choose_widths(self, sensitivities: Mapping[LazyTensor, float]) -> None:
        self.widths = self.scheme.choose_widths(sensitivities, self._dtype)

    def calibrate(
        self, tensor: LazyTensor, hessian: Hessian, correction: Array | float, outputs: Sequence[RowFeedback]
    ) -> Array:
        """Fit a matrix of the layers, plus `correction`, now. Gives the values that it will have."""
        stored, values = self._fit_to_inputs(tensor, Part.BODY, hessian, correction, outputs)
        self._calibrated[tensor.name] = self.spill_file.store(stored)
        return values.reshape(tensor.shape)

    def _fit_to_inputs(
        self,
        tensor: LazyTensor,
        part: Part,
        hessian: Hessian,
        correction: Array | float = 0,
        outputs: Sequence[RowFeedback] = (),
    ) -> tuple[Stored, Array]:
        weights, form = tensor.floats().reshape(tensor.shape[0], -1), self.palette_for(tensor, part)
        require_finite(weights, tensor.name)
        assert form
        palette = fit_gptq(weights + correction, hessian, *form, self._dtype, tensor.name, outputs)
        values = palette.dense()
        self.errors[tensor.name] = float(np.linalg.norm(values - weights) / (np.linalg.norm(weights) or 1))
        return stored_palette(palette, self._dtype), values

    def _palette(self, label: str, tensor: LazyTensor, part: Part, bits: int, group: int) -> CompressedWeight:
        def from_weights_alone() -> Stored:
            palette, self.errors[tensor.name] = fit_palette(tensor, bits, group, self._dtype)
            return stored_palette(palette, self._dtype)

        fit = self._calibrated.get(tensor.name, from_weights_alone)
        if part is Part.HEAD and (hessian := self.head_hessian):
            fit = lambda: self._fit_to_inputs(tensor, part, hessian)[0]  # noqa: E731
        is_projection = math.prod(tensor.shape[2:]) == 1 and part not in (Part.EMBEDDING, Part.FINE)
        scaled = fit is not from_weights_alone or (self._expects_calibration and is_projection)
        return palette_weight(label, tensor.shape, bits, group, self._dtype, scaled, fit)

    def _int8(self, label: str, tensor: LazyTensor) -> CompressedWeight:
        def fit() -> Stored:
            codes, scales, self.errors[tensor.name] = fit_int8(tensor, self._dtype)
            return {
                "quantized_data": to_storage(codes, DataType.INT8),
                "scale": to_storage(scales, self._dtype),
            }

        return int8_weight(label, tensor.shape, self._dtype, fit)

    def __call__(self, tensor: LazyTensor, part: Part) -> CompressedWeight | None:
        label, rows = f"weight_{len(self.choices)}", tensor.shape[0]
        if form := self.palette_for(tensor, part):
            remark = (
                None
                if form[1] == self.scheme.options.group
                else f"groups of {form[1]}, as it has {rows} rows"
            )
            self.choices.append(WeightChoice(label, tensor, part, *form, remark))
            return self._palette(label, tensor, part, *form)
        if self.scheme.uses_int8(part) and tensor.origin:
            self.choices.append(WeightChoice(label, tensor, part, 8, None))
            return self._int8(label, tensor)
        if self.scheme.palette_width(part) or self.scheme.uses_int8(part):
            reason = (
                f"no group divides its {rows} rows" if tensor.origin else "verify could not trace it back"
            )
            self.choices.append(WeightChoice(label, tensor, part, None, None, f"left alone, as {reason}"))
        return None
