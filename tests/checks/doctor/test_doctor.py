"""`doctor`, with each trial in a real process of its own. On the stand-in Mac, faults are made on purpose."""

import json
import shutil
from pathlib import Path

import pytest

import coremill
from coremill.checks.doctor.examine import examine, without_paths
from coremill.checks.doctor.results import Checkup, Trial, recommend
from coremill.conversion import random_models
from tests.support.checkpoints import edit_json
from tests.support.commands import run
from tests.support.converting import convert_plain


@pytest.fixture(scope="module")
def probed(tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("private name") / "bundle"
    convert_plain(tiny_llama[0], path, context=96, batch=8, step=4, self_test=True)
    return path


def trials_of(finished):
    return {trial["name"]: trial for trial in finished.json["checkups"][0]["trials"]}


@pytest.mark.slow
def test_it_names_each_fault_and_recommends_the_unit_that_is_left(mac, probed):
    mac.set(faults={"cpu-and-gpu": "lose", "cpu-and-ne": "misplace", "all": "crash"})
    finished = run("doctor", probed)
    assert finished.status == 1
    for phrase in (
        "**cpu-and-gpu**: It loses earlier cache rows",
        "**cpu-and-ne**: It misplaces a second prefill block",
        "**all**: While running the self-test: it crashed (Killed",
        "Recommended: --compute-units cpu-only.",
        "Engine: coreml",
        "GPU ",
    ):
        assert phrase in finished.out, finished.out
    assert "private" not in finished.out and "pytest" not in finished.out


@pytest.mark.slow
def test_a_refusal_is_a_finding_and_a_missing_plan_only_a_note(mac, tiny_bundle, tmp_path):
    mac.set(faults={"cpu-and-ne": "refuse", "cpu-only": "noise", "cpu-and-gpu": "no_plan"})
    finished = run("doctor", tiny_bundle, "--json")  # it has no self-test of its own
    trials = trials_of(finished)
    assert "-14" in trials["cpu-and-ne"]["fault"] and str(tmp_path) not in finished.out
    assert "arithmetic" in trials["cpu-only"]["fault"]
    assert trials["cpu-and-gpu"]["fault"] is None and "compute plan" in trials["cpu-and-gpu"]["note"]
    assert trials["portable"]["error"] is None and trials["all"]["error"] < trials["all"]["tolerance"]
    assert trials["all"]["decode_rate"] > 0 and trials["all"]["placement"]["Neural Engine"] == 2 * (3 * 7 + 1)
    assert finished.json["recommended"] == "cpu-and-gpu"


def test_a_trial_that_takes_too_long_is_stopped(linux, probed):
    (trial,) = examine({"Bundle": probed}, timeout=0.01).checkups[0].trials
    assert "stopped after 0.01 s" in trial.fault


@pytest.mark.parametrize("fault", ["lose", "misplace"])
def test_the_self_test_alone_catches_a_faulty_cache(mac, probed, fault):
    mac.set(faults={"cpu-and-ne": fault})
    assert not coremill.load(probed).self_test().passed
    assert coremill.load(probed, compute_units="cpu-only").self_test().passed


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:At 4 bits")
@pytest.mark.parametrize("lut", [None, 4])
def test_smollm2_s_self_test_passes_rounding_and_catches_faults(mac, tmp_path, lut):
    out = tmp_path / "out"
    convert_plain("HuggingFaceTB/SmolLM2-135M-Instruct", out, context=256, lut=lut, self_test=True)
    assert all(coremill.load(out, engine).self_test().passed for engine in ("fp16", "ane-sim"))
    for fault in ("lose", "misplace"):
        mac.set(faults={"cpu-and-ne": fault})
        assert not coremill.load(out).self_test().passed


@pytest.mark.slow
def test_a_mac_without_the_library_is_told_the_cure(mac, probed):
    mac.set(no_library=True)
    finished = run("doctor", probed)
    assert finished.status == 0 and "Engine: portable. coremltools lacks its native library" in finished.out


@pytest.mark.slow
def test_elsewhere_it_checks_hashes_and_the_self_test(linux, probed, tmp_path):
    finished = run("doctor", probed)
    assert finished.status == 0 and "files match" in finished.out and "Core ML was not run" in finished.out
    copy = shutil.copytree(probed, tmp_path / "copy")
    weights = next(copy.glob("chunk_1.mlpackage/**/weight.bin"))
    data = weights.read_bytes()
    weights.write_bytes(data[:2000] + data[2000:6000][::-1] + data[6000:])
    finished = run("doctor", copy)
    assert finished.status == 1 and "weight.bin does not have the SHA-256" in finished.out
    weights.write_bytes(data[:100])
    assert "weight.bin has 100 bytes" in run("doctor", copy).out


@pytest.mark.slow
def test_a_stored_self_test_is_what_the_interpreter_is_held_to(linux, probed, tmp_path):
    copy = shutil.copytree(probed, tmp_path / "copy")
    test = json.loads((copy / "coremill.json").read_text())["self_test"]
    edit_json(copy / "coremill.json", self_test=test | {"ids": test["ids"][::-1]})
    assert "were stored with the bundle" in trials_of(run("doctor", copy, "--json"))["portable"]["fault"]


@pytest.mark.slow
def test_a_bundle_that_generates_nothing_is_loaded_and_not_called_right(linux, pointer_bundle):
    finished = run("doctor", pointer_bundle)
    assert finished.status == 0 and "not compared" in finished.out and "| passed" not in finished.out


@pytest.mark.slow
def test_with_no_bundle_it_tries_the_built_in_models(linux, monkeypatch, tmp_path):
    for bundle in random_models.convert_random_models(tmp_path).values():
        assert coremill.load(bundle, "ane-sim").self_test().passed
    monkeypatch.setattr(random_models, "FORMS", dict(list(random_models.FORMS.items())[2:4]))
    finished = run("doctor")
    assert (finished.status, finished.err, finished.out.count("| passed")) == (0, "", 4)
    assert "### 4-bit palettes" in finished.out


def test_the_neural_engine_is_recommended_unless_it_is_clearly_slower():
    def checkup(ne, gpu, fault=None):
        return Checkup(
            "",
            {},
            [],
            [Trial("cpu-and-ne", decode_rate=ne, fault=fault), Trial("cpu-and-gpu", decode_rate=gpu)],
        )

    assert [recommend([checkup(rate, 100)]) for rate in (90, 50)] == ["cpu-and-ne", "cpu-and-gpu"]
    assert recommend([checkup(50, 100), checkup(50, 100)]) == "cpu-and-ne"
    assert recommend([checkup(900, 100), checkup(900, 100, "wrong")]) == "cpu-and-gpu"


@pytest.mark.parametrize(
    "text",
    [
        "cannot open '/Users/Ann Lee/Secret Plans/model.mil' now",
        "cannot open file:///Users/Ann%20Lee/Secret/model.mil now",
        "cannot open:/Volumes/Secret/model.mil now",
        f"cannot open {Path.home()}/Secret/model.mil now",
    ],
)
def test_no_folder_is_named(text):
    cleaned = without_paths(text, Path("/elsewhere"))
    assert "Ann" not in cleaned and "Secret" not in cleaned and cleaned.startswith("cannot open")
    assert "model.mil" in cleaned
