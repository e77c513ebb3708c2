"""Time a whole process and take its peak memory."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# A child's peak starts from its parent's size, so a small launcher stands between them.
_LAUNCHER = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
seconds = time.perf_counter() - started
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(json.dumps([seconds, peak, done.stdout, done.returncode, done.stderr]))
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mib: float
    output: str


def python(*arguments: object) -> Measured:
    command = [sys.executable, *map(str, arguments)]
    launched = subprocess.run([sys.executable, "-c", _LAUNCHER, *command], capture_output=True, check=True)
    seconds, peak, output, status, errors = json.loads(launched.stdout)
    if status:
        raise RuntimeError(f"{' '.join(command)} exited with {status}:\n{output}\n{errors}")
    return Measured(seconds, peak, output)


def coremill(*arguments: object) -> Measured:
    return python("-m", "coremill", *arguments)


def fastest(*runs: Measured) -> Measured:
    return min(runs, key=lambda run: run.seconds)


def traced(*arguments: object) -> Measured:
    return python(Path(__file__).with_name("traced_baseline.py"), *arguments)


def convert_plain(*arguments: object) -> Measured:
    """Run `convert` with no compression, sharing, calibration or checks but those that `arguments` ask for."""
    plain = ["--no-int8", "--embedding-bits=16", "--no-self-test", "--no-measure", "--no-calibrate"]
    return coremill("convert", *plain, *arguments)
