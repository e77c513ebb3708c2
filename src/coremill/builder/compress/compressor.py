"""Compress each weight that a graph asks for, by a scheme, and record what was done."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from coremill.builder.compress.forms import Stored, int8_weight, palette_weight, stored_palette
from coremill.builder.compress.gptq import Hessian, RowFeedback, fit_gptq
from coremill.builder.compress.palette import fit_palette, representable
from coremill.builder.compress.scheme import Scheme
from coremill.builder.compress.spill import Spill
from coremill.formats.mil import DataType
from coremill.formats.mil.constants import to_storage
from coremill.formats.mil.weights import CompressedWeight, Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.casting import cast_weights, require_finite

_SMALLEST_NORMAL_FP16 = 2.0**-14


def fit_int8(tensor: LazyTensor, dtype: DataType) -> tuple[Array, Array, float]:
    """Quantise each row to int8. Return the codes, the row scales, and the RMS error relative to the weights' RMS."""
    codes = []
    scales = []
    error = 0.0
    energy = 0.0
    for block in tensor.blocks():
        rows = block.astype(np.float32).reshape(len(block), -1)
        largest = np.abs(rows).max(axis=1, keepdims=True)
        cast_weights(largest, dtype.numpy, tensor.name)  # a device decompresses to that type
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
    """Compresses weights for a `WeightStore`.

    With `expects_calibration`, it only outlines them, in the forms that they will have after calibration.
    """

    spill: Spill  # set before calibrating

    def __init__(self, scheme: Scheme, dtype: DataType, expects_calibration: bool = False) -> None:
        self._expects_calibration = expects_calibration
        self.scheme = scheme
        self._dtype = dtype
        self.widths: dict[str, int] = {}  # by tensor name, where they differ from the scheme's
        self.head_hessian: Hessian | None = None  # the head is cut differently by each layout
        self.remarks: list[str] = []  # on how it was calibrated
        self.choices: list[WeightChoice] = []
        self.errors: dict[str, float] = {}  # by tensor name, once fitted
        self._calibrated: dict[str, Callable[[], Stored]] = {}

    def palette_for(self, tensor: LazyTensor, part: Part) -> tuple[int, int] | None:
        """Return the bit width and group size of a weight's palettes, or None if it gets none."""
        bits, group = self.scheme.palette_width(part), self.scheme.group_for(tensor.shape[0], part)
        if bits is None or group is None or tensor.origin is None:
            return None
        return self.widths.get(tensor.name, bits), group

    def choose_widths(self, sensitivities: Mapping[LazyTensor, float]) -> None:
        """Choose each weight's bit width by its sensitivity, within the scheme's budget."""
        self.widths = self.scheme.choose_widths(sensitivities, self._dtype)

    def calibrate(
        self, tensor: LazyTensor, hessian: Hessian, correction: Array | float, outputs: Sequence[RowFeedback]
    ) -> Array:
        """Palettize a layer's matrix plus `correction` with GPTQ, and return the values that it will have."""
        stored, values = self._fit_to_inputs(tensor, Part.BODY, hessian, correction, outputs)
        self.spill.store(tensor.name, stored | {"error": np.array(self.errors[tensor.name])})
        self._calibrated[tensor.name] = partial(self.spill.fetch, tensor.name)
        return values.reshape(tensor.shape)

    def take_up(self, tensor: LazyTensor) -> None:
        """Use the palettes that an interrupted run calibrated for a layer's matrix."""
        self.errors[tensor.name] = float(self.spill.fetch(tensor.name)["error"])
        self._calibrated[tensor.name] = partial(self.spill.fetch, tensor.name)

    def _fit_to_inputs(
        self,
        tensor: LazyTensor,
        part: Part,
        hessian: Hessian,
        correction: Array | float = 0,
        outputs: Sequence[RowFeedback] = (),
    ) -> tuple[Stored, Array]:
        weights = tensor.floats().reshape(tensor.shape[0], -1)
        form = self.palette_for(tensor, part)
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
            stored_codes = to_storage(codes, DataType.INT8)
            return {"quantized_data": stored_codes, "scale": to_storage(scales, self._dtype)}

        return int8_weight(label, tensor.shape, self._dtype, fit)

    def __call__(self, tensor: LazyTensor, part: Part) -> CompressedWeight | None:
        label, rows = f"weight_{len(self.choices)}", tensor.shape[0]
        if form := self.palette_for(tensor, part):
            bits, group = form
            is_as_wanted = group == self.scheme.wanted_group(part)
            remark = None if is_as_wanted else f"groups of {group}, as it has {rows} rows"
            self.choices.append(WeightChoice(label, tensor, part, bits, group, remark))
            return self._palette(label, tensor, part, bits, group)
        if self.scheme.uses_int8(part) and tensor.origin:
            self.choices.append(WeightChoice(label, tensor, part, 8, None))
            return self._int8(label, tensor)
        if self.scheme.palette_width(part) or self.scheme.uses_int8(part):
            reason = (
                f"no group divides its {rows} rows" if tensor.origin else "verify could not trace it back"
            )
            self.choices.append(WeightChoice(label, tensor, part, None, None, f"left alone, as {reason}"))
        return None
