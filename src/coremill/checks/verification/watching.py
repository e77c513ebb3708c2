"""What can be learned by watching the saved program's ops as they run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from coremill.checks.metrics import rms_row_error
from coremill.checks.report.results import LayerTrace
from coremill.checks.verification.cases import SequenceCase
from coremill.checks.verification.decompression import stored_rotation
from coremill.formats.manifest import Call, Manifest, roles
from coremill.formats.mil import Operation
from coremill.formats.mil.views import FunctionView, argument, layer_ended_by, layer_of
from coremill.formats.tensors import Array
from coremill.runtime.runner import Hooks, HostState, Runner
from coremill.runtime.step import Step

# These make no new number, and some of them span the whole cache, which is slow to scan.
_ONLY_MOVE_VALUES = {
    "read_state",
    "write_state",
    "slice_update",
    "slice_by_index",
    "reshape",
    "transpose",
    "squeeze",
    "expand_dims",
    "tile",
    "concat",
}

_FAINT = 3  # the logits may magnify a layer's error, so a third of their limit is also looked for


@dataclass
class SequenceTrace:
    """One sequence's way through the layers."""

    state: HostState | None
    ids: list[int] = field(default_factory=list)
    # By layer, each step's [tokens, width], as stored.
    outputs: dict[int, list[Array]] = field(default_factory=dict)


class Watcher:
    """Watches the ops that `runner` runs. Core ML shows no intermediate values, so there it sees nothing."""

    def __init__(self, runner: Runner) -> None:
        is_core_ml = runner.engine.name == "coreml"
        self.runner = runner if is_core_ml else runner.with_hooks(Hooks(self._begin, self._see))
        self.first_not_finite: str | None = None
        self.peaks: dict[int, tuple[float, str]] = {}  # by layer, the largest magnitude and its op
        self.traces: list[SequenceTrace] = []
        self._calls: set[Call] = set()
        self._masked: set[Operation | None] = set()  # their magnitudes are the mask's, not the model's
        self._valid = 0

    def _begin(self, plan: str, step: Step, state: HostState) -> None:
        manifest = self.runner.manifest
        for call in set(manifest.plans[plan].calls) - self._calls:
            self._calls.add(call)
            view = FunctionView(self.runner.executable(call).function)
            inputs = manifest.function(call).inputs
            names = [port.name for port in inputs if isinstance(port.role, roles.Mask)]
            self._masked.update(view.maker(argument(softmax), "add") for softmax in view.of_type("softmax"))
            for power in view.written_out_softmaxes:
                if shifted := view.maker(argument(power), "sub"):
                    self._masked.update((shifted, *map(view.producer, shifted.arguments())))
            masks = [port for port in view.function.inputs if port.name in names]
            self._masked.update(map(view.producer, view.downstream(masks, {"cast", "gather"})))
        if not self.traces or self.traces[-1].state is not state:
            if self.traces:
                self.traces[-1].state = None  # lets its cache go
            self.traces.append(SequenceTrace(state))
        self._valid = step.valid
        self.traces[-1].ids += step.tokens.ids[: step.valid].tolist()

    def _see(self, operation: Operation, results: Sequence[Array]) -> None:
        if (ended := layer_ended_by(operation)) is not None and self.traces:
            x = results[0]  # [1, tokens, width] or (1, width, 1, tokens), by the layout's forms
            rows = x[0] if x.ndim == 3 else x.reshape(-1, x.shape[-1]).T
            self.traces[-1].outputs.setdefault(ended, []).append(rows[: self._valid].copy())
        if operation.type in _ONLY_MOVE_VALUES:
            return
        for result in results:
            if result.dtype.kind == "f" and result.size:
                self._note(operation, float(np.maximum(result.max(), -result.min())))

    def _note(self, operation: Operation, peak: float) -> None:
        if not math.isfinite(peak):
            self.first_not_finite = self.first_not_finite or operation.name
            peak = math.inf
        if (layer := layer_of(operation)) is not None and operation not in self._masked:
            earlier = self.peaks.get(layer, (0.0, ""))
            self.peaks[layer] = (peak, operation.name) if peak > earlier[0] else earlier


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
    """Return each layer's peak and error. With no sequences to compare, there are only peaks."""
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
    """Return the first layer whose error is large, or that overflows even if a norm then hides that."""
    for bar in (limit, limit / _FAINT):
        for layer in layers:
            if layer.peak == np.inf or (layer.error or 0) > bar:
                return layer.index
    return None
