"""Run the passes over samples that the options `bits`, `calibrate` and `fit_range` ask for."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from coremill.builder.compress.compressor import Compressor
from coremill.builder.graph.scales import Scales
from coremill.builder.layers.network import Network, VocabularyHead
from coremill.conversion.calibration.duration import expected_seconds
from coremill.conversion.calibration.graphs import component_graph, decoder_graph
from coremill.conversion.calibration.palettes import calibrate_palettes, exact_samples
from coremill.conversion.calibration.ranges import fit_ranges
from coremill.conversion.calibration.samples import most_windows, samples_class
from coremill.conversion.calibration.sensitivity import measure_sensitivities
from coremill.conversion.saving import LaidOut
from coremill.errors import CoremillError
from coremill.formats.mil.weights import Part
from coremill.media.audio import SUFFIXES
from coremill.runtime.step import Step
from coremill.utils import progress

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
    if not (compressor.scheme.options.tune and compressor.scheme.palette_width(Part.BODY)):
        return None
    if not isinstance(head, VocabularyHead):
        compressor.remarks.append("Gradients were not used, as this model predicts no tokens.")
        return None
    from coremill.conversion.calibration.gradients import measure_gradients

    chosen = np.unique(np.linspace(0, len(steps) - 1, _GRADIENT_WINDOWS).astype(int))
    return measure_gradients(decoder_graph(network, [steps[index] for index in chosen]), head, compressor)


def _choose_widths(
    network: Network, steps: Sequence[Step], gradients: "Gradients | None", compressor: Compressor
) -> None:
    if "widths" in compressor.spill:  # from an interrupted run
        compressor.widths = {name: int(bits) for name, bits in compressor.spill.fetch("widths").items()}
        return
    tokens = steps[min(1, len(steps) - 1)].tokens.cut(0, _SENSITIVITY_TOKENS)
    graph = decoder_graph(network, [Step(tokens, len(tokens))])
    compressor.choose_widths(
        gradients.sensitivities if gradients else measure_sensitivities(graph, compressor)
    )
    compressor.spill.store("widths", {name: np.array(bits) for name, bits in compressor.widths.items()})


def _announce(outline: LaidOut, steps: Sequence[Step], compressor: Compressor) -> None:
    choices = outline.compressor.choices
    matrices = [each.tensor for each in choices if each.group and each.part is Part.BODY]
    tokens, exact = (count * steps[0].width for count in (len(steps), len(exact_samples(len(steps)))))
    seconds = expected_seconds(matrices, tokens, exact, bool(compressor.scheme.options.tune))
    if left := [each for each in matrices if each.name not in compressor.spill]:
        seconds *= sum(each.size for each in left) / sum(each.size for each in matrices)
    start = "Calibrating" if len(left) == len(matrices) else "Going on with an interrupted calibration"
    minutes = round(seconds / 60) if left else 0
    duration = "under a minute" if not minutes else f"about {minutes} minute{'s' * (minutes > 1)}"
    progress.announce(
        f"{start}, which should take {duration} here. `calibrate=False` is quicker, and loses more."
    )


def run_on_samples(
    outline: LaidOut,
    folder: Path,
    files: Sequence[Path] | None,
    compressor: Compressor,
    scales: Scales | None,
) -> None:
    """Fit activation scales, choose bit widths and calibrate palettes for an outline, as the options ask.

    `files` is None for no calibration, and empty for the built-in samples. `scales` is filled if given.
    """
    network, manifest = outline.bundle.network, outline.manifest
    kind = samples_class(manifest)
    calibrates = files is not None
    texts = _text_files(files or (), kind.medium)
    hidden_size = network.decoder.hidden_size if network.decoder else 1
    samples = kind(folder, manifest, texts, most_windows(hidden_size))
    with threadpool_limits(1):  # the work is spread by our own threads, and BLAS's would spin against them
        if calibrates:
            _announce(outline, samples.steps, compressor)
        for component in network.components:
            found = samples.calls(component, [file for file in files or () if file not in texts])
            if found is None:
                continue
            sized, calls = found
            graph = component_graph(network, sized, calls if calibrates else calls[:1])
            samples.add_results(component, graph.results() if scales is None else fit_ranges(graph, scales))
            if calibrates:
                calibrate_palettes(graph, compressor, {}, f"progress of {component.name}")
        if network.decoder is None:
            return
        steps = samples.steps
        if scales is not None:
            fit_ranges(decoder_graph(network, samples.range_steps), scales)
        gradients = _gradients(network, steps, compressor) if calibrates else None
        if compressor.scheme.mixes_widths:
            _choose_widths(network, steps, gradients, compressor)
        if calibrates:
            feedback = gradients.outputs if gradients else {}
            calibrate_palettes(decoder_graph(network, steps), compressor, feedback, "progress of the decoder")
            methods = ["rotation"] if network.decoder.rotation else []
            methods += ["drift correction", "gradients"] if gradients else ["drift correction"]
            tokens_used = sum(step.valid for step in steps)
            compressor.remarks.insert(0, f"Calibrated on {tokens_used:,} tokens, with {', '.join(methods)}.")
