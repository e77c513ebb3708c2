"""Cases recorded from coremltools' own op tests, and models that Apple's compiler made.

Neither is in the repository. `make test-all` records the cases, and COREMILL_SILERO names the models' folder.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from coremill.engines.interpreter import planning
from coremill.engines.model import Model
from coremill.formats.coreml.reader import read_program

pytestmark = pytest.mark.slow

TOLERANCE = 0.004  # of a case's largest expected value


def folder_in(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="module")
def cases():
    folder = Path(__file__).parents[2] / "build" / "op-cases"
    if not folder.exists():
        pytest.skip("`make test-all` records coremltools' op cases")
    return sorted(path.parent for path in folder.glob("*/case.json"))


def check_case(folder):
    case = json.loads((folder / "case.json").read_text())
    model = Model(folder / "model.mlpackage", engine="fp16")
    state = model.make_state()
    inputs, expected = (dict(np.load(folder / name)) for name in ("inputs.npz", "expected.npz"))
    for step in range(case["steps"]):
        prefix = f"{step}:" if case["steps"] > 1 else ""
        given, wanted = (
            {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
            for arrays in (inputs, expected)
        )
        assert wanted
        outputs = model.predict(given, state)
        for name, value in wanted.items():
            value = np.atleast_1d(value).astype(float)
            assert outputs[name].shape == value.shape or not case["compare_shapes"]
            limit = TOLERANCE * np.abs(value[np.isfinite(value)]).max(initial=0)
            np.testing.assert_allclose(outputs[name].reshape(value.shape), value, rtol=0, atol=limit)


@pytest.mark.parametrize("large_model", [planning.LARGE_MODEL, 0], ids=["numpy", "kernels"])
def test_every_recorded_op_case_passes_on_fp16(cases, large_model, monkeypatch):
    assert len(cases) > 1200, "Cases are missing. Recording them all needs scipy."
    monkeypatch.setattr(planning, "LARGE_MODEL", large_model)
    failures = {}
    for folder in cases:
        try:
            check_case(folder)
        except Exception as error:
            failures[folder.name] = str(error)
    assert failures == {}


@pytest.mark.parametrize("name", ["silero-vad-unified-v6.0.0", "unified_int8", "unified_palette_4bit"])
def test_a_compiled_voice_detector_equals_its_package(name):
    paths = [folder_in("COREMILL_SILERO") / f"{name}.{kind}" for kind in ("mlpackage", "mlmodelc")]
    assert read_program(paths[0]).metadata == read_program(paths[1]).metadata != {}
    package, compiled = (Model(path, engine="fp16") for path in paths)
    hidden = cell = np.zeros((1, 128))
    for audio in np.random.default_rng(0).normal(0, 0.1, (3, 1, 576)):
        given = {"audio_input": audio, "hidden_state": hidden, "cell_state": cell}
        outputs = package.predict(given)
        np.testing.assert_equal(compiled.predict(given), outputs)
        hidden, cell = outputs["new_hidden_state"], outputs["new_cell_state"]
        assert 0 < outputs["vad_output"].item() < 0.5  # noise is not speech
        assert hidden.std() > 0.01
