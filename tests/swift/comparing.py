"""Run `coremill-swift` beside `coremill`, and make the files that both read."""

import shutil
from pathlib import Path

import pytest
import soundfile

from tests.support.commands import run
from tests.support.speech import RATE
from tests.swift.draws import swifts_draws

STORED = Path(__file__).parents[1] / "formats"
# Core ML gives an output in its port's fp16, and `portable` gives Python more digits. On `fp16` both get the same.
EXACTLY = {"within": 1e-6, "engine": "fp16"}
TIMES = ("prompt_seconds", "decode_seconds", "latency_ms")


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    if not value:
        return {path: "empty"}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in pairs if key not in TIMES for k, v in leaves(item, f"{path}/{key}").items()}


def assert_same(swift, *arguments, within=0.002, engine="portable", stdin=""):
    """Ids and texts are equal, and other numbers near."""
    ours = swift(*arguments, "--json", engine=engine, stdin=stdin)
    with swifts_draws():
        pythons = run(*arguments, "--json", "--engine", engine, stdin=stdin)
    assert ours.status == pythons.status == 0, ours.err + pythons.err
    assert leaves(ours.json) == pytest.approx(leaves(pythons.json), abs=within)
    return ours.json


def wav(path, samples, rate=RATE):
    soundfile.write(path, samples, rate, "FLOAT")
    return path


def ppm(path, picture):
    picture.save(path)
    return path


def stored(name, tmp_path):
    shutil.unpack_archive(STORED / f"{name}.zip", tmp_path / name)
    return tmp_path / name / "bundle"
