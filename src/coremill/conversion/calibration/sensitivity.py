"""Measure what an error in each weight costs at the model's output."""

import numpy as np

from coremill.builder.compress.compressor import Compressor
from coremill.conversion.calibration.graphs import CalibrationGraph
from coremill.conversion.calibration.palettes import palette_matrix
from coremill.conversion.calibration.sweep import Values, cut
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.utils import progress

_NOISE = 0.05  # of each row's RMS: about what calibrated rounding to 4 bits leaves


def _distance(changed: Array, exact: Array) -> float:
    """Return the mean squared error over each channel's variance, as a few constant, huge channels would drown it."""
    spread = exact.var(axis=3, keepdims=True)
    return float(np.mean(np.square(changed - exact) / (spread + spread.mean())))


def measure_sensitivities(graph: CalibrationGraph, compressor: Compressor) -> dict[LazyTensor, float]:
    """Return the output error that noise in each weight causes.

    The first sample forks at each weight, and the fork gets noise there alone. All forks then pass each later weight
    together, so every weight is read once.
    """
    random = np.random.default_rng(0)
    exact = graph.fresh_inputs()[0]
    forks: dict[LazyTensor, Values] = {}
    for piece in progress.track("Measuring sensitivity", cut(graph.function, [graph.result])):
        others = [exact, *forks.values()]
        if (matrix := palette_matrix(graph, piece.weight, compressor)) and matrix[1] is Part.BODY:
            tensor, weights = matrix[0], matrix[0].floats()
            steps = _NOISE * np.sqrt(np.mean(np.square(weights), axis=1, keepdims=True))
            forks[tensor] = dict(exact)
            noisy = weights + steps * random.standard_normal(weights.shape, np.float32)
            piece.with_weight(noisy).advance([forks[tensor]])
        piece.advance(others)
    name = graph.result.name
    return {weight: _distance(values[name], exact[name]) for weight, values in forks.items()}
