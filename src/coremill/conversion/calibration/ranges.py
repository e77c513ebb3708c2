"""Choose scales from measured activations, so that nothing overflows fp16 or sinks into its subnormals."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from coremill.builder.graph.scales import ScaleKeys, Scales
from coremill.conversion.calibration.graphs import CalibrationGraph
from coremill.conversion.calibration.sweep import cut
from coremill.errors import UnsupportedError
from coremill.formats.mil import Argument, Operation
from coremill.formats.tensors import Array
from coremill.formats.tensors.casting import FP16_MAX
from coremill.utils import progress

_CEILING = 16384.0  # N4: a quarter of fp16's range, as other inputs will peak higher than the sample
_FLOOR = 2.0**-7  # N8: at this RMS, fewer than 1% of normally distributed values are subnormal
_RAISED_CEILING = 1024.0
_HIGHEST_EXPONENT = 8  # a norm's epsilon grows with the square of the scale, and must stay within fp16


class _Meter:
    def __init__(self) -> None:
        self.peaks: dict[Argument, float] = defaultdict(float)
        self.typical: dict[Argument, float] = defaultdict(float)
        self.makers: dict[Argument, str] = {}

    def __call__(self, operation: Operation, results: Sequence[Array]) -> None:
        for variable, values in zip(operation.outputs, results, strict=True):
            peak = float(np.nan_to_num(max(values.max(), -values.min()), nan=np.inf, posinf=np.inf))
            self.peaks[variable] = max(self.peaks[variable], peak)
            if math.isfinite(peak):
                flat = values.reshape(-1)
                rms = math.sqrt(float(np.einsum("i,i", flat, flat, dtype=np.float64)) / flat.size)
                self.typical[variable] = max(self.typical[variable], rms)
            self.makers[variable] = operation.name


def fit_ranges(graph: CalibrationGraph, scales: Scales) -> list[Array]:
    """Add the scales of `graph`'s sites to `scales`, and return each sample's result."""
    meter, samples = _Meter(), graph.fresh_inputs()
    for piece in progress.track("Measuring ranges", cut(graph.function, [graph.result])):
        piece.advance(samples, meter)
    made = [(value, graph.scales.made.get(value, ())) for value in meter.makers]
    demands = sorted([*made, *graph.scales.moved], key=lambda demand: len(demand[1]))  # products last
    for value, scale_keys in demands:
        if not (meter.peaks[value] <= FP16_MAX or (scale_keys and math.isfinite(meter.peaks[value]))):
            raise UnsupportedError(
                f"{meter.makers[value]} reaches {meter.peaks[value]:.3g}, past fp16's {FP16_MAX:.0f}, where no "
                'scale can be applied without changing the result. Convert with `precision="fp32"`.'
            )

    def shift(scale_keys: ScaleKeys, by: int) -> None:
        scales.exponents[scale_keys[-1]] = scales.exponents.get(scale_keys[-1], 0) + by

    def keep_under(ceiling: float, lowest: float) -> None:
        for value, scale_keys in demands:
            excess = meter.peaks[value] * scales.of(scale_keys) / ceiling
            if scale_keys and excess > 1:
                room = scales.exponents.get(scale_keys[-1], 0) - lowest
                shift(scale_keys, -int(min(math.ceil(math.log2(excess)), room)))

    for value, scale_keys in demands:
        typical = meter.typical[value] * scales.of(scale_keys)
        if scale_keys and 0 < typical < _FLOOR:
            room = _HIGHEST_EXPONENT - scales.exponents.get(scale_keys[-1], 0)
            shift(scale_keys, min(math.ceil(math.log2(_FLOOR / typical)), room))
    keep_under(_RAISED_CEILING, lowest=0)
    keep_under(_CEILING, lowest=-math.inf)
    for value, scale_keys in reversed(graph.scales.moved):
        scales.peaks.update(dict.fromkeys(scale_keys, meter.peaks[value]))
    return [values[graph.result.name] for values in samples]
