"""The `coreml` engine against the stand-in Mac. The tests marked `device` use Core ML itself where there is one."""

import gc
import logging
import os
import platform
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import coremill
from coremill import CoremillError, CoremillWarning, Model
from coremill.formats import mil
from coremill.formats.coreml.writer import write_package
from tests.support.checkpoints import random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.programs import Sketch


def save(path, names=("decode", "prefill")):
    sketches = [Sketch(name) for name in names]
    for sketch in sketches:
        sketch.returns(
            y=sketch.op("add", (2,), x=sketch.input("x", (2,)), y=sketch.read(sketch.state("s", (2,))))
        )
    shutil.rmtree(path, ignore_errors=True)
    write_package(mil.Program.of(*(sketch.function for sketch in sketches)), path)
    return path


def as_links(folder, target):
    """As the hub's cache holds it."""
    return shutil.copytree(folder, target, copy_function=os.symlink)


@pytest.fixture(scope="module", params=[{}, {"cache": "io"}, {"lut": 8}, {"layout": "anemll"}], ids=str)
def each_form(request, tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("form") / "bundle"
    convert_plain(tiny_llama[0], path, context=64, batch=8, self_test=True, **request.param)
    return path


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize("units", coremill.COMPUTE_UNITS)
def test_several_blocks_and_then_decode_follow_transformers(device, tiny_llama, each_form, units):
    bundle, ids = coremill.load(each_form, "coreml", units), random_ids(28)
    expected = reference_logits(tiny_llama[1], ids)[20:]
    assert np.linalg.norm(bundle.logits(ids, 20) - expected) < 0.05 * np.linalg.norm(expected)
    assert bundle.self_test().passed


def test_a_mac_defaults_to_core_ml_and_outputs_are_the_caller_s(mac, tmp_path):
    model = Model(save(tmp_path / "a.mlpackage"), "prefill", compute_units="cpu-only")
    state = model.make_state()
    state.write_state("s", np.float16([1, 0]))
    first = model.predict({"x": [1, 2049]}, state)
    model.predict({"x": [7, 7]}, state)
    np.testing.assert_array_equal(first["y"], np.float32([2, 2048]), strict=True)
    assert (model.engine, mac.loads[0][1:]) == ("coreml", ("CPU_ONLY", "prefill"))


@pytest.mark.slow
def test_core_ml_never_frees_an_input_even_after_the_model_is_gone(mac, tiny_bundle):
    for _ in range(2):
        coremill.load(tiny_bundle).generate("Hello there, and welcome", max_tokens=4, end_ids=[])
        gc.collect()
    for timer in mac.releases:
        timer.join()
    assert len(mac.releases) > 20 and mac.freed_without_the_gil == []


def test_the_stand_in_notices_a_temporary_input(mac, tmp_path):
    native = mac.Proxy(str(save(tmp_path / "a.mlpackage")), "ALL", "decode", {}, None)
    native.predict({"x": np.float32([1, 2])}, native.newState())
    mac.releases[-1].join()
    assert mac.freed_without_the_gil == ["x"]


@pytest.mark.parametrize(("precision", "units"), [("fp16", "CPU_AND_NE"), ("fp32", "ALL")])
def test_fp16_is_kept_off_the_gpu(mac, tiny_llama, tmp_path, precision, units):
    convert_plain(tiny_llama[0], tmp_path / "out", context=16, precision=precision)
    coremill.load(tmp_path / "out").logits([5])
    assert {used for _, used, _ in mac.loads} == {units}


def test_a_function_is_named_whenever_there_are_several(mac, tmp_path):
    Model(save(tmp_path / "two.mlpackage")), Model(save(tmp_path / "one.mlpackage", ["main"]))
    assert [name for *_, name in mac.loads] == ["decode", ""]


def test_a_package_is_compiled_again_only_when_it_changes(mac, tmp_path):
    path = save(tmp_path / "a.mlpackage")
    Model(path), Model(path, "prefill")
    assert len(mac.compiles) == 1
    (save(path) / "note").write_text("changed")
    Model(path)
    assert len(mac.compiles) == 2
    assert len(list((tmp_path / "cache" / "coremill" / "compiled").iterdir())) == 1


@pytest.mark.parametrize("can_link", [True, False])
def test_core_ml_gets_real_files_in_place_of_links(mac, bundle_folder, tmp_path, monkeypatch, can_link):
    if not can_link:
        monkeypatch.setattr(os, "link", Mock(side_effect=OSError("another disk")))
    expected = coremill.load(bundle_folder, "fp16").logits([5, 6])
    linked = as_links(bundle_folder, tmp_path / "linked")
    np.testing.assert_array_equal(coremill.load(linked).logits([5, 6]), expected)
    compiled = coremill.compile_bundle(linked, tmp_path / "compiled")[-1]
    assert Model(as_links(compiled, tmp_path / "linked.mlmodelc")).engine == "coreml"
    assert "Neural Engine" in run("inspect", linked, "--placement").out


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"no_library": True}, "Python 3.11, 3.12 or 3.13"), ({"darwin": "23.6.0"}, "macOS 15.* is macOS 14")],
)
def test_where_core_ml_cannot_run_auto_says_why_and_goes_on(mac, tiny_bundle, settings, cause):
    mac.set(**settings)
    with pytest.warns(CoremillWarning, match=cause):
        bundle = coremill.load(tiny_bundle)
    assert bundle.engine == "portable" and np.isfinite(bundle.logits([5])).all()
    with pytest.raises(CoremillError, match=cause):
        coremill.load(tiny_bundle, "coreml").logits([5])


@pytest.mark.slow
def test_coremltools_is_imported_without_its_warnings_and_keeps_its_logger():
    code = "from coremill.engines import apple; print(apple.import_coremltools()._logger.level)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == (f"{logging.NOTSET}\n", "")


def test_failures_and_observers_get_clear_errors(mac, tmp_path):
    model = Model(path := save(tmp_path / "a.mlpackage"))
    with pytest.raises(CoremillError, match="shows no intermediate values"):
        model.predict({"x": [1, 2]}, model.make_state(), observer=print)
    with pytest.raises(CoremillError, match="keeps state"):
        model.predict({"x": [1, 2]})
    mac.set(faults={"cpu-and-ne": "refuse"})
    with pytest.raises(CoremillError, match=r"(?s)could not load .*a.mlpackage: .*-14.*doctor"):
        Model(path)


def test_compile_writes_beside_the_packages_and_replaces_only_when_forced(mac, bundle_folder):
    assert run("compile", bundle_folder).status == 0
    names = {path.stem for path in bundle_folder.glob("*.mlpackage")}
    assert (
        {path.stem for path in bundle_folder.glob("*.mlmodelc")} == names == {"chunk_1", "chunk_2", "head_1"}
    )
    (bundle_folder / "head_1.mlmodelc" / "old").touch()
    assert_refused(run("compile", bundle_folder), "already exists", "--force")
    assert run("compile", bundle_folder, "--force").status == 0
    assert not (bundle_folder / "head_1.mlmodelc" / "old").exists()
    archive = shutil.make_archive(str(bundle_folder), "zip", bundle_folder)
    assert_refused(run("compile", archive), "--output")


def test_the_environment_chooses_what_auto_means(mac, tiny_bundle, monkeypatch):
    monkeypatch.setenv("COREMILL_ENGINE", "fp16")
    assert [coremill.load(tiny_bundle, name).engine for name in ("auto", "portable")] == ["fp16", "portable"]
    monkeypatch.setenv("COREMILL_ENGINE", "fast")
    with pytest.raises(CoremillError, match="COREMILL_ENGINE is 'fast'"):
        coremill.load(tiny_bundle)


def test_elsewhere_the_engine_and_the_compiler_are_refused(monkeypatch, tiny_bundle, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    with pytest.raises(CoremillError, match="needs macOS"):
        Model(tmp_path, engine="coreml")
    assert_refused(run("compile", tiny_bundle), "needs macOS", "`coremill compile`")
