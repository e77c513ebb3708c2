"""Time and memory at ten times the layers and ten times the context. The weights are random."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.checkpoints import save_random_qwen3
from benchmarks.support.figures import Figure
from benchmarks.support.processes import Measured, convert_plain, fastest, python

SMALL = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "head_dim": 64,
    "vocab_size": 8192,
}

# Fills the cache, then prints the seconds that one of its last 32 tokens takes.
_FILL = """
import sys, time
from coremill.bundle import open_runner
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
session = Session(open_runner(sys.argv[1], "portable"))
session.extend(Tokens.of([5] * (session.room - 32)))
started = time.perf_counter()
session.logits(Tokens.of([5] * 32), 0)
print((time.perf_counter() - started) / 32)
"""


def _growth(job: str, small: Measured, large: Measured) -> Iterator[Figure]:
    yield Figure(f"{job}, time", large.seconds / small.seconds, "times", at_most=10)
    yield Figure(f"{job}, peak memory", large.peak_mib / small.peak_mib, "times", at_most=10)


def run(scratch: Path) -> Iterator[Figure]:
    models = [save_random_qwen3(scratch / f"{count}", num_hidden_layers=count, **SMALL) for count in (8, 80)]

    def convert(model: Path, context: int) -> tuple[Measured, Path]:
        bundle = scratch / f"{model.name}-{context}"
        runs = (convert_plain(model, "-o", bundle, "--force", f"--context={context}") for _ in range(2))
        return fastest(*runs), bundle

    base, base_bundle = convert(models[0], 512)
    base_run = python("-c", _FILL, base_bundle)
    deep, deep_bundle = convert(models[1], 512)
    yield from _growth("Converting 80 layers over 8", base, deep)
    yield from _growth("Running 80 layers over 8", base_run, python("-c", _FILL, deep_bundle))
    long, long_bundle = convert(models[0], 5120)
    yield from _growth("Converting a context of 5,120 over 512", base, long)
    long_run = python("-c", _FILL, long_bundle)
    step = float(long_run.output) / float(base_run.output)
    yield Figure("A token at the end of a context of 5,120 over 512, time", step, "times", at_most=10)
    yield Figure(
        "Filling that context, peak memory", long_run.peak_mib / base_run.peak_mib, "times", at_most=10
    )
