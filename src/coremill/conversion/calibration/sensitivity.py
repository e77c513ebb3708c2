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


def _uncancelled(noise: Array, inputs: Array) -> Array:
    """Return `noise` without its part along the first token's input and the mean input, which GPTQ would cancel.

    Every token attends to the first, so otherwise the values' weights seem four times as sensitive as they are.
    """
    columns = inputs.swapaxes(0, 1).reshape(inputs.shape[1], -1)
    basis = np.linalg.qr(np.stack([columns[:, 0], columns[:, 1:].mean(axis=1)], axis=1))[0]
    rows = noise.reshape(len(noise), -1)
    return np.asarray(rows - rows @ basis @ basis.T).reshape(noise.shape)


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
            noise = steps * random.standard_normal(weights.shape, np.float32)
            if compressor.scheme.calibration_files is not None:
                noise = _uncancelled(noise, exact[piece.input])
            piece.with_weight(weights + noise).advance([forks[tensor]])
        piece.advance(others)
    name = graph.result.name
    return {weight: _distance(values[name], exact[name]) for weight, values in forks.items()}
