"""Hold each layer's output against transformers', to find where an error starts."""

from collections.abc import Iterator, Sequence

import numpy as np

from coremill.checks.metrics import rms_row_error
from coremill.checks.report.results import LayerTrace
from coremill.checks.verification.cases import SequenceCase
from coremill.checks.verification.decompression import stored_rotation
from coremill.checks.verification.watching import Watcher
from coremill.formats.manifest import Manifest
from coremill.formats.tensors import Array

_FAINT = 3  # the logits may magnify a layer's error, so a third of their limit is also looked for


def _errors(
    watcher: Watcher, sequences: Sequence[SequenceCase], scales: Sequence[float], rotation: Array | None
) -> Iterator[tuple[int, float]]:
    for sequence in sequences:
        ids, expected = [*sequence.prompt.ids.tolist(), *sequence.reply], sequence.expected.layers
        for trace in (each for each in watcher.traces if each.ids == ids):
            for layer, steps in trace.outputs.items():
                ours = np.concatenate(steps) / (scales[layer] if layer < len(scales) else 1)
                ours = ours if rotation is None else ours @ rotation
                if layer < len(expected) and ours.shape == expected[layer].shape:
                    yield layer, rms_row_error(ours, expected[layer])


def trace_layers(watcher: Watcher, sequences: Sequence[SequenceCase], manifest: Manifest) -> list[LayerTrace]:
    """With no sequences to compare, as for closed questions, it gives peaks alone."""
    errors: dict[int, float] = {}
    rotation = stored_rotation(watcher.runner.folder, manifest)
    for layer, error in _errors(watcher, sequences, manifest.settings.layer_output_scales, rotation):
        errors[layer] = max(errors.get(layer, 0), error)
    ended = {layer for trace in watcher.traces for layer in trace.outputs}
    return [
        LayerTrace(layer, errors.get(layer), *watcher.peaks[layer])
        for layer in sorted(ended & watcher.peaks.keys())
    ]


def first_departing_layer(layers: Sequence[LayerTrace], limit: float) -> int | None:
    """An overflow counts even if its layer's output hardly moves, as when a norm then gives zeros."""
    for bar in (limit, limit / _FAINT):
        for layer in layers:
            if layer.peak == np.inf or (layer.error or 0) > bar:
                return layer.index
    return None
