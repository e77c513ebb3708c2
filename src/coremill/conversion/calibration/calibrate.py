"""The passes over samples that `bits`, `calibrate` and `fit_range` ask for."""

import importlib.util
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from coremill.builder.compress.compressor import Compressor
from coremill.builder.graph.scales import Scales
from coremill.builder.layers.heads import VocabularyHead
from coremill.builder.layers.network import Network
from coremill.conversion.calibration.graphs import component_graph, decoder_graph
from coremill.conversion.calibration.media import MEDIA, UNMEASURED
from coremill.conversion.calibration.palettes import calibrate_palettes
from coremill.conversion.calibration.ranges import fit_ranges
from coremill.conversion.calibration.samples import (
    most_windows,
    read_samples,
    text_steps,
    with_random_tokens,
    with_sound,
)
from coremill.conversion.calibration.sensitivity import measure_sensitivities
from coremill.conversion.compression_report import INSTALL_TUNE
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import AttendedRecipe
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array
from coremill.runtime.step import Step

if TYPE_CHECKING:
    from coremill.conversion.calibration.gradients import Gradients

_TEXT = "text"
_GRADIENT_WINDOWS = 32
_SENSITIVITY_TOKENS = 96  # there is one fork of the sample for each weight


def _by_kind(files: Sequence[Path], network: Network) -> dict[str, list[Path]]:
    kinds: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        kind = next(
            (name for name, medium in MEDIA.items() if file.suffix.lower() in medium.suffixes()), _TEXT
        )
        if kind not in (_TEXT, *(encoder.name for encoder in network.components)):
            raise CoremillError(
                f"This model has no {kind} encoder, so it cannot be calibrated on {file}. Give text."
            )
        kinds[kind].append(file)
    return kinds


def _with_vectors(step: Step, vectors: Array, first: int) -> Step:
    """`vectors` is (1, width, 1, count). A quarter of the window stays text, as the reply would be."""
    rows = vectors[0, :, 0].T[: step.width * 3 // 4 - first]
    return Step(step.tokens.with_vectors(first, rows), step.valid)


def _gradients(network: Network, steps: Sequence[Step], compressor: Compressor) -> "Gradients | None":
    head, wanted = network.heads[0] if network.heads else None, compressor.scheme.options.tune
    if wanted is False or not compressor.scheme.palette_width(Part.BODY):
        return None
    if not isinstance(head, VocabularyHead):
        compressor.remarks.append("Gradients were not used, as this model predicts no tokens.")
        return None
    if not importlib.util.find_spec("torch"):
        compressor.remarks.append(f"Gradients would lose less, and need torch. {INSTALL_TUNE}")
        return None
    from coremill.conversion.calibration.gradients import measure_gradients

    chosen = np.unique(np.linspace(0, len(steps) - 1, _GRADIENT_WINDOWS).astype(int))
    return measure_gradients(decoder_graph(network, [steps[index] for index in chosen]), head, compressor)


def run_on_samples(
    network: Network,
    folder: Path,
    manifest: Manifest,
    files: Sequence[Path] | None,
    compressor: Compressor,
    scales: Scales | None,
) -> None:
    """`files` is None for no calibration, and empty for the built-in samples. `scales` is filled if given."""
    kinds, calibrates = _by_kind(files or (), network), files is not None
    most = most_windows(network.decoder.hidden_size if network.decoder else 1)
    steps = text_steps(folder, manifest, read_samples(kinds[_TEXT]) if kinds[_TEXT] else None, most)
    range_steps = steps[:2]
    steps = steps if kinds[_TEXT] else with_random_tokens(steps, manifest.vocabulary, most)
    with threadpool_limits(1):  # the work is spread by our own threads, and BLAS's would spin against them
        for encoder in (each for each in network.components if each.name not in UNMEASURED):
            if (medium := MEDIA.get(encoder.name)) is None:
                raise UnsupportedError(
                    f"There are no samples on which to measure this model's {encoder.name}."
                )
            sized, calls = medium.samples(encoder, kinds[encoder.name])
            graph = component_graph(network, sized, calls if calibrates else calls[:1])
            results = graph.results() if scales is None else fit_ranges(graph, scales)
            if isinstance(encoder.recipe, AttendedRecipe):
                steps = with_sound(steps, encoder.recipe, results, manifest.context)
                range_steps = steps[:2]
            elif medium.first_place is not None:
                shown = [
                    _with_vectors(steps[i % len(steps)], vectors, medium.first_place)
                    for i, vectors in enumerate(results)
                ]
                steps, range_steps = steps + shown, [range_steps[0], *shown[:2]]
            if calibrates:
                calibrate_palettes(graph, compressor, {})
        if network.decoder is None:
            return
        if scales is not None:
            fit_ranges(decoder_graph(network, range_steps), scales)
        gradients = _gradients(network, steps, compressor) if calibrates else None
        if compressor.scheme.mixes_widths:
            tokens = steps[min(1, len(steps) - 1)].tokens.cut(0, _SENSITIVITY_TOKENS)
            graph = decoder_graph(network, [Step(tokens, len(tokens))])
            compressor.choose_widths(
                gradients.sensitivities if gradients else measure_sensitivities(graph, compressor)
            )
        if calibrates:
            calibrate_palettes(
                decoder_graph(network, steps), compressor, gradients.outputs if gradients else {}
            )
            methods = (
                ["rotation"] * bool(network.decoder.rotation)
                + ["drift correction"]
                + ["gradients"] * bool(gradients)
            )
            tokens_used = sum(step.valid for step in steps)
            compressor.remarks.insert(0, f"Calibrated on {tokens_used:,} tokens, with {', '.join(methods)}.")
