"""Describe the machine, and try bundles on it, each trial in a process of its own."""

import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec

from coremill.checks.doctor import trial as worker
from coremill.checks.doctor.results import Checkup, Examination, Trial, recommend
from coremill.engines import COMPUTE_UNITS, apple
from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.integrity import damaged_files
from coremill.formats.opening import find_bundle
from coremill.registry import find_pipeline
from coremill.runtime.prompt_test import prompt_faults
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils import progress
from coremill.utils.files import PathLike
from coremill.version import VERSION

_PACKAGES = ("coremltools", "numpy", "numba", "llvmlite", "tokenizers", "torch", "transformers")
_FOLDERS = re.compile(r"(?<![\w>])/+(?:[^/\n'\"]*[^/\s'\"]/)+")  # a folder's name may hold spaces


def without_paths(text: str, folder: Path) -> str:
    """Return `text` as one line, in which each path keeps only its last part."""
    for spelling in (folder.resolve(), folder.absolute()):
        text = text.replace(str(spelling), "<bundle>")
    return " ".join(_FOLDERS.sub(".../", text.replace(str(Path.home()), "/home/user")).split())


def _installed(name: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return "not installed"


def _chip() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "an unknown chip"


def _describe_system(obstacle: str | None) -> dict[str, str]:
    system = f"{platform.system()} {platform.release()}"
    if apple.is_mac():
        system = f"macOS {apple.macos_version()} ({system}), {_chip()}"
    return {
        "coremill": VERSION,
        "System": system,
        "Python": f"{platform.python_version()} for {platform.machine()}",
        **{name: _installed(name) for name in _PACKAGES},
        "Engine": f"portable. {obstacle}" if obstacle else "coreml",
    }


def _describe_bundle(manifest: Manifest, damaged: list[str]) -> dict[str, str]:
    source, count = manifest.source, len(manifest.files)
    hashes = f"{len(damaged)} of {count} files are damaged" if damaged else f"all {count} files match"
    if find_pipeline(manifest.pipeline).probe:
        test = "the portable engine's vectors, one for each length"
    elif "decode" not in manifest.plans:
        test = "none, as it generates no tokens. It is only loaded; `verify()` compares its numbers"
    else:
        test = "stored" if manifest.self_test else "none is stored, so the portable engine's logits stand in"
    return {
        "Model": f"{source.model} ({source.architecture})" if source.revision else source.architecture,
        "Made by": manifest.created_by,
        "Layout": f"{manifest.layout}, {manifest.precision}, context {manifest.context}",
        "Options": ", ".join(f"{key}={value}" for key, value in manifest.options.items() if value)
        or "unknown",
        "Hashes": hashes if count else "none are listed",
        "Self-test": test,
    }


def _check_prompts(folder: Path, manifest: Manifest, checkup: Checkup) -> None:
    """Replay the self-test's prompts. No compute unit has a part in them, so they need no trial."""
    if (test := manifest.text.prompt_test) is None:
        return
    try:
        faults = prompt_faults(Tokenizer(folder, manifest), test)
    except CoremillError as error:
        faults = (str(error),)
    checkup.prompt_faults = tuple(without_paths(fault, folder) for fault in faults)
    counts = f"{len(test.texts)} texts and {len(test.conversations)} conversations"
    checkup.facts["Prompts"] = f"{'FAILED' if faults else 'passed'}, on {counts}"


def _run_trial(folder: Path, name: str, scratch: Path, timeout: float) -> Trial:
    command = [sys.executable, "-P", "-m", worker.__name__, str(folder), name, str(scratch)]
    cause = None
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        if status := done.returncode:
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"it crashed ({how}). {last_line}"
    except subprocess.TimeoutExpired:
        cause = f"it was stopped after {timeout:g} s. Raise `timeout` if it is only slow."
    trial = Trial(name)
    with suppress(OSError, msgspec.DecodeError):  # it may have died before it saved anything
        trial = msgspec.json.decode((scratch / f"{name}.json").read_bytes(), type=Trial)
    if cause:
        worker.stopped(trial, cause)
    trial.fault, trial.note = (text and without_paths(text, folder) for text in (trial.fault, trial.note))
    return trial


def _check(title: str, path: PathLike, names: tuple[str, ...], timeout: float) -> Iterator[Checkup]:
    folder, manifest = find_bundle(path)
    manifest.require_logits("`doctor()`")
    damaged = damaged_files(folder, manifest)
    checkup = Checkup(title, _describe_bundle(manifest, damaged), damaged)
    _check_prompts(folder, manifest, checkup)
    with tempfile.TemporaryDirectory() as scratch:
        for name in progress.track(f"Trying: {title}", (worker.REFERENCE, *names)):
            checkup.trials.append(_run_trial(folder, name, Path(scratch), timeout))
            is_compared = "decode" in manifest.plans or find_pipeline(manifest.pipeline).probe
            if is_compared and not Path(scratch, worker.PROBES_FILE).exists():
                break  # there is nothing to compare with
    yield checkup
    for route in manifest.routes:
        yield from _check(f"{title}, {route}", folder / route, names, timeout)


def examine(bundles: Mapping[str, PathLike], timeout: float) -> Examination:
    """Describe this machine, and try each of `bundles`, which are by title. `timeout` is in seconds for each trial."""
    obstacle = apple.obstacle() if apple.is_mac() else "Core ML needs macOS."
    names = ("fp16",) if obstacle else COMPUTE_UNITS
    checkups = [each for title, path in bundles.items() for each in _check(title, path, names, timeout)]
    return Examination(_describe_system(obstacle), checkups, recommend(checkups))
