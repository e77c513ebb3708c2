"""The Swift host's own time and memory, in a release build on Linux, without the stand-in's predictions.

The model is small and random, with Qwen3's vocabulary of 151,936 and a context of 4,096.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.checkpoints import save_random_qwen3
from benchmarks.support.figures import Figure
from tests.support.converting import convert_plain

ROOT = Path(__file__).parents[1]
TOKENS = 10_000


def run(scratch: Path) -> Iterator[Figure]:
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    source = save_random_qwen3(scratch / "source", **small, num_attention_heads=2, num_key_value_heads=1)
    convert_plain(source, scratch / "bundle", context=4096)
    build = ["swift", "build", "-c", "release", "--product", "host-benchmark"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    command = [ROOT / ".build/release/host-benchmark", scratch / "bundle", scratch / "storage", str(TOKENS)]
    environment = os.environ | {"COREMILL_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    measured = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    for name, most in (("greedy", 1), ("top-p", 2)):
        yield Figure(
            f"The host's median time a token, {name}", statistics.median(measured[name]), "ms", at_most=most
        )
    (early, before), (last, after) = measured["memory"][1], measured["memory"][-1]
    yield Figure(f"Its memory after {early} tokens", before, "MiB")
    yield Figure(f"After {last} tokens, over that", after / before, at_most=1.05)
