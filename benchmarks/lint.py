"""Linting a bundle of Qwen3-1.7B's true shape, and what linting adds to a conversion."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.checkpoints import SMOLLM2_135M, download, save_random_qwen3
from benchmarks.support.figures import Figure
from benchmarks.support.processes import convert_plain, coremill, fastest
from coremill import ConvertOptions
from coremill.builder.reading import locate_checkpoint
from coremill.checks.linting.lint import lint_programs
from coremill.conversion.job import Job


def _seconds_inside_convert(folder: Path) -> float:
    draft = Job(*locate_checkpoint(folder, None), ConvertOptions(bits=16, context=1024)).outline().bundle
    started = time.perf_counter()
    lint_programs(draft.programs)
    return time.perf_counter() - started


def run(scratch: Path) -> Iterator[Figure]:
    added = min(_seconds_inside_convert(download(SMOLLM2_135M)) for _ in range(3))
    yield Figure("Linting's share of converting SmolLM2-135M", added, "s", at_most=0.15)
    source, bundle = save_random_qwen3(scratch / "source"), scratch / "bundle"
    yield Figure(
        "convert --dry-run, 1.7B",
        convert_plain(source, "-o", bundle, "--context=1024", "--dry-run").seconds,
        "s",
    )
    convert_plain(source, "-o", bundle, "--context=1024")
    for command in ("lint", "inspect"):
        measured = fastest(coremill(command, bundle), coremill(command, bundle))
        yield Figure(f"{command}, 1.7B", measured.seconds, "s", at_most=5)
        yield Figure(f"{command}, 1.7B: peak memory", measured.peak_mib, "MiB", at_most=200)
