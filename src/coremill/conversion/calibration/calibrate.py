"""Run the passes over samples that the options `bits`, `calibrate` and `fit_range` ask for."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from coremill.builder.compress.compressor import Compressor
from coremill.builder.graph.scales import Scales
from coremill.builder.layers.network import Network, VocabularyHead
from coremill.conversion.calibration.graphs import component_graph, decoder_graph
from coremill.conversion.calibration.palettes import calibrate_palettes
from coremill.conversion.calibration.ranges import fit_ranges
from coremill.conversion.calibration.samples import Samples, most_windows
from coremill.conversion.calibration.sensitivity import measure_sensitivities
from coremill.conversion.compression_report import INSTALL_TUNE
from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.mil.weights import Part
from coremill.media.audio import SUFFIXES
from coremill.registry import find_pipeline
from coremill.runtime.step import Step

if TYPE_CHECKING:
    from coremill.conversion.calibration.gradients import Gradients


_GRADIENT_WINDOWS = 32
_SENSITIVITY_TOKENS = 96  # there is one fork of the sample for each weight


def _text_files(files: Sequence[Path], medium: str | None) -> list[Path]:
    """Return the files that hold text. All others must be of the `medium` that the model takes."""
    media = dict.fromkeys(Image.registered_extensions(), "image") | dict.fromkeys(SUFFIXES, "audio")
    for file in files:
        if (kind := media.get(file.suffix.lower(), medium)) != medium:
            raise CoremillError(
                f"This model has no {kind} encoder, so it cannot be calibrated on {file}. Give text."
            )
    return [file for file in files if file.suffix.lower() not in media]


def _gradients(network: Network, steps: Sequence[Step], compressor: Compressor) -> "Gradients | None":
    head = network.heads[0] if network.heads else None
    wanted = compressor.scheme.options.tune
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
    """Fit activation scales, choose bit widths and calibrate palettes, as the options ask.

    `files` is None for no calibration, and empty for the built-in samples. `scales` is filled if given.
    """
    pipeline = find_pipeline(manifest.pipeline)
    kind: type[Samples] = pipeline.load(pipeline.samples) or Samples
    calibrates = files is not None
    texts = _text_files(files or (), kind.medium)
    hidden_size = network.decoder.hidden_size if network.decoder else 1
    samples = kind(folder, manifest, texts, most_windows(hidden_size))
    with threadpool_limits(1):  # the work is spread by our own threads, and BLAS's would spin against them
        for component in network.components:
            found = samples.calls(component, [file for file in files or () if file not in texts])
            if found is None:
                continue
            sized, calls = found
            graph = component_graph(network, sized, calls if calibrates else calls[:1])
            samples.add_results(component, graph.results() if scales is None else fit_ranges(graph, scales))
            if calibrates:
                calibrate_palettes(graph, compressor, {})
        if network.decoder is None:
            return
        steps = samples.steps
        if scales is not None:
            fit_ranges(decoder_graph(network, samples.range_steps), scales)
        gradients = _gradients(network, steps, compressor) if calibrates else None
        if compressor.scheme.mixes_widths:
            tokens = steps[min(1, len(steps) - 1)].tokens.cut(0, _SENSITIVITY_TOKENS)
            graph = decoder_graph(network, [Step(tokens, len(tokens))])
            compressor.choose_widths(
                gradients.sensitivities if gradients else measure_sensitivities(graph, compressor)
            )
        if calibrates:
            feedback = gradients.outputs if gradients else {}
            calibrate_palettes(decoder_graph(network, steps), compressor, feedback)
            methods = ["rotation"] if network.decoder.rotation else []
            methods += ["drift correction", "gradients"] if gradients else ["drift correction"]
            tokens_used = sum(step.valid for step in steps)
            compressor.remarks.insert(0, f"Calibrated on {tokens_used:,} tokens, with {', '.join(methods)}.")
