import shutil

import numpy as np
import pytest

import coremill
from coremill.checks.metrics import compare_logits
from coremill.engines.interpreter import engine as interpreter
from coremill.formats.coreml.reader import read_program
from coremill.formats.mil import Mapped
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain


def zero_a_weight(package):
    blob = max(
        (c for c in read_program(package).constants() if isinstance(c, Mapped)), key=lambda c: c.type.size
    )
    with blob.file.open("r+b") as file:
        file.seek(blob.offset + 64)
        file.write(bytes(blob.type.byte_count // 8))


@pytest.mark.parametrize("engine", ["portable", "fp16", "ane-sim"])
def test_a_good_bundle_passes_and_the_report_says_what_ran(tiny_bundle, engine):
    report = run("verify", tiny_bundle, "--engine", engine, "--json").json
    assert (report["passed"], report["engine"], report["stages"][-1]["engine"]) == (True, engine, engine)
    logits = report["stages"][-1]["comparisons"][0]
    assert len(logits["relative_errors"]) == 96
    assert 0 < logits["kl"] < 1e-4 and logits["top1_agreement"] > 0.95
    assert report["greedy"]["common_prefix"] == 16
    assert "Core ML itself did not run" in run("verify", tiny_bundle, "--engine", engine).out


@pytest.mark.slow
def test_zeroed_weights_fail(bundle_folder):
    zero_a_weight(bundle_folder / "chunk_2.mlpackage")
    finished = run("verify", bundle_folder)
    assert (finished.status, "FAILED" in finished.out) == (1, True)


@pytest.mark.slow
def test_a_wrong_rotary_base_fails(tiny_llama, llama_folder, tmp_path):
    edit_json(llama_folder / "config.json", rope_parameters={"rope_theta": 20000.0})
    convert_plain(llama_folder, tmp_path / "bundle", context=96)
    assert run("verify", tmp_path / "bundle", "--against", tiny_llama[0]).status == 1


@pytest.mark.slow
def test_an_overflow_fails_only_the_fp16_stage_and_its_op_is_named(llama_folder, tmp_path):
    def inflate(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 60000

    edit_tensors(llama_folder, inflate)
    convert_plain(llama_folder, tmp_path / "bundle", context=32, precision="fp32")
    assert coremill.verify(tmp_path / "bundle", engine="fp16").passed
    convert_plain(llama_folder, tmp_path / "bundle", context=32, force=True)
    report = run("verify", tmp_path / "bundle", "--engine=fp16", "--json").json
    assert not report["passed"]
    assert report["stages"][1]["first_not_finite"].startswith("layer_1_conv")


def test_a_missing_or_foreign_source_is_named(llama_folder, tmp_path):
    convert_plain(llama_folder, tmp_path / "bundle", context=32)
    shutil.rmtree(llama_folder)
    assert_refused(run("verify", tmp_path / "bundle"), "--against")
    save_tiny(tmp_path / "other", vocab_size=300)
    assert_refused(
        run("verify", tmp_path / "bundle", "--against", tmp_path / "other"), "not this bundle's source"
    )


def test_the_figures_match_arithmetic_by_hand():
    expected, ours = np.log([[0.5, 0.5], [0.2, 0.8]]), np.log([[0.5, 0.5], [0.8, 0.2]])
    figures = compare_logits("logits", ours, expected, 0.01)
    assert figures.kl == pytest.approx(0.6 * np.log(4) / 2)
    assert (figures.largest_error, figures.mean_error) == pytest.approx((np.log(4), np.log(4) / 2))
    assert figures.relative_errors == pytest.approx([0, np.log(4) / expected.std()])
    assert (figures.top1_agreement, figures.passed) == (0.5, False)


@pytest.mark.slow
def test_a_fault_on_the_interpreters_fast_paths_alone_fails(tiny_bundle, monkeypatch):
    run_function = interpreter._Interpreted.run

    def faulty(self, inputs, state=None, observer=None):
        outputs = run_function(self, inputs, state, observer)
        return outputs if observer else {name: -values for name, values in outputs.items()}

    monkeypatch.setattr(interpreter._Interpreted, "run", faulty)
    report = coremill.verify(tiny_bundle)
    assert [each.name for each in report.stages[0].comparisons if not each.passed] == [
        "logits on the fast paths"
    ]
    assert not report.passed
