"""Whole `coremill convert` processes, beside the traced route and beside a plain copy of the bytes."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.checkpoints import SMOLLM2_135M, download, save_random_qwen3
from benchmarks.support.figures import Figure
from benchmarks.support.processes import Measured, coremill, fastest, python, traced

# The libraries' own way to read, cast and write each tensor once.
_COPY = """
import sys, ml_dtypes, numpy, safetensors
with safetensors.safe_open(sys.argv[1], "np") as source, open(sys.argv[2], "wb") as target:
    for name in source.keys():
        source.get_tensor(name).astype(numpy.float16).tofile(target)
"""
_PLAIN = ("--bits=16", "--no-self-test", "--context=512")


def plain_copy(model: Path, target: Path) -> Measured:
    return python("-c", _COPY, model / "model.safetensors", target)


def _convert(model: Path, output: Path, *flags: str) -> Measured:
    measured = coremill("convert", model, "-o", output, *flags)
    shutil.rmtree(output)
    return measured


def run(scratch: Path) -> Iterator[Figure]:
    model = download(SMOLLM2_135M)
    theirs = traced(model, scratch / "traced.mlpackage")
    yield Figure("SmolLM2-135M, traced route", theirs.seconds, "s")
    yield Figure("SmolLM2-135M, traced route's peak", theirs.peak_mib, "MiB")
    for flags, most_mib, least_gain in (((), 500, 5), (_PLAIN, 300, 15)):
        ours = fastest(*(_convert(model, scratch / "bundle", *flags) for _ in range(3)))
        yield Figure(f"SmolLM2-135M, coremill {' '.join(flags) or 'by default'}", ours.seconds, "s")
        yield Figure("Its peak", ours.peak_mib, "MiB", at_most=most_mib)
        yield Figure("The traced route's time over it", theirs.seconds / ours.seconds, at_least=least_gain)

    model = save_random_qwen3(scratch / "qwen3")
    ours = fastest(*(_convert(model, scratch / "bundle", *_PLAIN) for _ in range(2)))
    copy = fastest(*(plain_copy(model, scratch / "copy") for _ in range(2)))
    yield Figure("Qwen3-1.7B's shape, coremill", ours.seconds, "s")
    yield Figure("Qwen3-1.7B's shape, coremill's peak", ours.peak_mib, "MiB", at_most=500)
    yield Figure(
        "Our time over reading, casting and writing its bytes", ours.seconds / copy.seconds, at_most=3
    )
