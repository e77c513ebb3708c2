"""A bundle with a router: that is compared, and each of its models is verified as a bundle of its own."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from coremill.checks.metrics import Comparison
from coremill.checks.report.results import Report, Stage
from coremill.checks.verification.families import family_of_bundle
from coremill.checks.verification.families.text import read_clips, sample_sound
from coremill.engines.base import Engine
from coremill.errors import OptionError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.integrity import check_files
from coremill.media.audio import AudioSource
from coremill.pipelines.qwen3_asr.run import probability_of
from coremill.runtime.runner import Runner
from coremill.utils.files import PathLike

_LIMIT = 0.005  # of a probability


def verify_routed(
    folder: Path,
    manifest: Manifest,
    engine: Engine,
    audio: AudioSource | None,
    against: PathLike | None,
    adapter: PathLike | None,
    verify: Callable[..., Report],
) -> Report:
    """The report is that of the first model that does not pass, or else of the last, with the router's figures."""
    recipe, runner = manifest.settings.router, Runner(folder, manifest, engine)
    assert recipe
    if adapter is not None:
        raise OptionError(
            "This bundle's source has its own adapter. Name the release with `against`.", "adapter"
        )
    sounds = [sample_sound(size * recipe.features.hop * 2 // 3) for size in recipe.windows]
    clips = sounds if audio is None else read_clips(audio, recipe.piece_samples)
    source = family_of_bundle(manifest).routed_source(manifest, against)
    gaps = [probability_of(runner, recipe, clip) - source.probability(clip) for clip in clips]
    errors = np.nan_to_num(np.abs(gaps), nan=np.inf)
    router = Comparison(
        "router's probability",
        float(errors.max()),
        float(errors.mean()),
        errors.tolist(),
        _LIMIT,
        is_apart=True,
    )
    reports = {
        route: verify(folder / route, against=model, adapter=lora)
        for route, (model, lora) in source.routes.items()
    }
    shown = next((route for route, report in reports.items() if not report.passed), recipe.routes[-1])
    report, (damaged, _) = reports[shown], check_files(folder, manifest)

    def with_router(stage: Stage) -> Stage:
        is_judged = stage.engine == engine.name and not stage.measures_loss
        return replace(stage, comparisons=[*stage.comparisons, router]) if is_judged else stage

    verdicts = ", and ".join(f"{route} {each.verdict}" for route, each in reports.items())
    return replace(
        report,
        bundle=os.fspath(folder),
        reference=source.name,
        stages=list(map(with_router, report.stages)),
        notes=[f"Each model was verified: {verdicts}. The figures are those of {shown}.", *report.notes],
        damaged_files=damaged,
    )
