"""`coremill.verify`: run in stages, so that a wrong graph is told apart from rounding."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from coremill.checks.metrics import Comparison
from coremill.checks.report.results import PromptCheck, Report, Stage
from coremill.checks.verification.cases import Case, Measured
from coremill.checks.verification.decompression import (
    install_stored_weights,
    round_as_stored,
)
from coremill.checks.verification.family import Inputs, family_of_bundle
from coremill.checks.verification.matching import UnmatchedError, compressed_weights, install_matched_weights
from coremill.checks.verification.reference.model import Reference
from coremill.checks.verification.target import open_target, require_same_vocabulary, with_sources
from coremill.checks.verification.watching import Watcher, first_departing_layer, trace_layers
from coremill.engines.select import select_engine
from coremill.errors import OptionError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.integrity import check_files
from coremill.media.audio import AudioSource
from coremill.media.images import ImageSource
from coremill.runtime.runner import Runner
from coremill.utils import progress
from coremill.utils.files import PathLike

# The worst position's RMS error over the reference's standard deviation. docs/reference/verify.md gives the reasons.
FP32_LIMIT = 0.01
FP16_LIMIT = 0.03
_USUAL_KL = {8: 0.05, 6: 0.3, 4: 2.0, 3: 5.0}  # loose: plain k-means costs a 135M model 1.5 at 4 bits

_MEDIA = {"image": "read images", "audio": "hear audio"}
_STAGE_NAMES = {
    "portable": "fp32 arithmetic",
    "fp16": "fp16 rounding",
    "ane-sim": "fp16 with the Neural Engine's reported faults",
    "coreml": "Core ML",
}
_DECOMPRESSED = (
    "Before the compression stage, transformers ran on the bundle's own decompressed weights, so an error there is "
    "the graph's. The compression stage compares with the source."
)
_SENSITIVE = (
    "This model is sensitive to the rounding of stored values to fp16, so transformers ran on rounded ones too. The "
    'last stage compares with the source. `precision="fp32"` avoids that loss.'
)


def _run_stage(case: Case, runner: Runner) -> tuple[Stage, Measured]:
    engine, watcher = runner.engine.name, Watcher(runner)
    limit = FP32_LIMIT if engine == "portable" else FP16_LIMIT
    measured = case.measure(watcher.runner, limit)
    layers = trace_layers(watcher, measured.sequences, runner.manifest)
    stage = Stage(_STAGE_NAMES[engine], engine, measured.comparisons, watcher.first_not_finite, layers)
    if not (stage.passed or stage.failing_input):
        stage = replace(stage, first_departing_layer=first_departing_layer(layers, limit))
    elif stage.passed and watcher.runner is not runner:
        # Watching turns off the interpreter's fast paths, which are what `generate` runs.
        failed = [each for each in case.measure(runner, limit).comparisons if not each.passed]
        unwatched = [replace(each, name=f"{each.name} on the fast paths") for each in failed]
        stage = replace(stage, comparisons=[*stage.comparisons, *unwatched])
    return stage, measured


def _run_stages(case: Case, runners: Sequence[Runner]) -> tuple[list[Stage], Measured]:
    """Run a stage on each runner. Also return what the last one measured."""
    results = [_run_stage(case, runner) for runner in progress.track("Verifying", runners)]
    return [stage for stage, _ in results], results[-1][1]


@dataclass(frozen=True)
class _Installed:
    """What came of giving the reference the bundle's own decompressed weights."""

    comparisons: list[Comparison] = field(default_factory=list)  # none if nothing was changed
    notes: list[str] = field(default_factory=list)
    usual_kl: float | None = None
    why_not_judged: str | None = None


def _install_weights(reference: Reference, folder: Path, manifest: Manifest) -> _Installed:
    if manifest.settings.compression:
        return _Installed([install_stored_weights(reference, folder, manifest)], [_DECOMPRESSED])
    if not (weights := compressed_weights(folder, manifest)):
        return _Installed()
    bits = min(weight.bits for weight in weights)
    try:
        errors = install_matched_weights(reference, weights)
    except UnmatchedError as error:
        reason = (
            f"The bundle is compressed, and {error}. So loss cannot be told from a wrong graph. "
            "Check that `against` names its source."
        )
        return _Installed(usual_kl=_USUAL_KL.get(bits), why_not_judged=reason)
    found = f"The bundle keeps no record of its {bits}-bit compression, so each weight was matched to the source's."
    comparison = Comparison("weight error", max(errors), sum(errors) / len(errors), errors, None)
    return _Installed([comparison], [found, _DECOMPRESSED], _USUAL_KL.get(bits))


def _notes(
    stages: Sequence[Stage], prompt: PromptCheck | None, engine: str, adapter: PathLike | None
) -> Iterator[str]:
    if any(stage.first_not_finite for stage in stages):
        yield 'A value left the range of fp16. Convert again with `fit_range=True`, or else with `precision="fp32"`.'
    if prompt and prompt.passed is not False:
        yield prompt.message
    if adapter:
        yield f"The reference had the adapter {adapter} merged into it."
    if engine != "coreml":
        yield f"Core ML itself did not run: `{engine}` is coremill's own interpreter of the saved files."


def _with_kl_limit(stage: Stage, limit: float | None) -> Stage:
    return replace(
        stage, comparisons=[replace(c, kl_limit=None if c.kl is None else limit) for c in stage.comparisons]
    )


def verify(
    path: PathLike,
    *,
    against: PathLike | None = None,
    adapter: PathLike | None = None,
    engine: str = "auto",
    compute_units: str | None = None,
    text: str | None = None,
    image: ImageSource | None = None,
    audio: AudioSource | None = None,
    max_kl: float | None = None,
    sources: Mapping[str, PathLike] | None = None,
) -> Report:
    """Compare a bundle with its source checkpoint, run in transformers.

    Args:
        path: A bundle, or with `against` a lone decoder package.
        against: The source, in place of the one that the manifest names.
        adapter: A LoRA adapter to merge into the source, in place of the manifest's.
        engine: One of `ENGINE_NAMES`. A stage in fp32 arithmetic always runs first.
        compute_units: One of `COMPUTE_UNITS`, for Core ML.
        text: The text to check on. With `image` it is the instruction, and with `audio` the context text.
        image: An image, for a vision model.
        audio: A recording, for a speech model.
        max_kl: The KL divergence past which loss from compression fails.
        sources: Checkpoints for components such as the `codec`, in place of the manifest's.

    Returns:
        The report. A bundle that fails raises nothing.

    Raises:
        CoremillError: The source cannot be had or is not this bundle's, or an input does not suit the model.
    """
    if max_kl is not None and not max_kl >= 0:
        raise OptionError(f"`max_kl` must be 0 or more, not {max_kl}.", "max_kl")
    if image is not None and audio is not None:
        raise OptionError("No model takes both. Give `image` or `audio`.")
    chosen = select_engine(engine, compute_units)
    folder, manifest, load_source = open_target(path, against, adapter)
    manifest.require_logits("`verify()`")
    manifest = with_sources(manifest, sources or {})
    if manifest.routes:
        if adapter is not None:
            raise OptionError(
                "This bundle's source has its own adapter. Name the release with `against`.", "adapter"
            )
        each = partial(
            verify,
            engine=engine,
            compute_units=compute_units,
            text=text,
            image=image,
            audio=audio,
            max_kl=max_kl,
        )
        runner = Runner(folder, manifest, chosen)
        return family_of_bundle(manifest).verify_routes(runner, audio, against, each)
    engines = [chosen] if chosen.name == "portable" else [select_engine("portable"), chosen]
    runners = [Runner(folder, manifest, each) for each in engines]
    family = family_of_bundle(manifest)
    inputs = Inputs(text, image, audio)
    for medium, purpose in _MEDIA.items():
        if getattr(inputs, medium) is not None and medium != family.medium:
            raise manifest.cannot(purpose)
    if max_kl is not None and not family.has_logits:
        raise OptionError("`max_kl` is about logits, and this bundle gives none. Leave it out.", "max_kl")
    make_case = family.case(runners[-1], inputs)
    reference = load_source()
    require_same_vocabulary(reference, path, manifest)
    adapter = adapter or manifest.source.adapter
    case = make_case(reference)
    damaged, file_notes = check_files(folder, manifest)
    prompt = family.check_prompt(runners[-1], reference, adapter)
    stored = _install_weights(reference, folder, manifest)
    stages: list[Stage] = []
    notes = stored.notes
    loss_name = "compression" if stored.comparisons else None

    if stored.why_not_judged is None:
        stages, measured = _run_stages(make_case(reference) if loss_name else case, runners)
        if not stages[0].passed and manifest.precision == "fp16":
            round_as_stored(reference, manifest)
            again, _ = _run_stages(make_case(reference), runners)
            if again[0].passed:
                stages, loss_name = again, loss_name or "values stored in fp16"
                notes.append(_SENSITIVE)
    if stored.why_not_judged or loss_name:
        measured = case.measure(runners[-1], None)
        comparisons = [*stored.comparisons, *measured.comparisons]
        stages.append(Stage(loss_name or "compression", chosen.name, comparisons, measures_loss=True))
    stages[-1] = _with_kl_limit(stages[-1], stored.usual_kl if max_kl is None else max_kl)

    notes += [*file_notes, *family.notes(manifest, inputs), *_notes(stages, prompt, chosen.name, adapter)]
    greedy = measured.sequences[-1].greedy_decode(runners[-1]) if measured.sequences else None
    return Report(
        os.fspath(path),
        reference.location.name,
        chosen.name,
        stages,
        greedy,
        notes,
        prompt,
        damaged,
        stored.why_not_judged,
    )
