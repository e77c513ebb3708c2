import json

import numpy as np
import pytest

import coremill
from coremill.bundle import open_runner
from coremill.runtime.self_test import judge, replay
from tests.support.checkpoints import edit_json, reference_logits
from tests.support.converting import convert_plain


@pytest.fixture(scope="module")
def probed(tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("probed") / "bundle"
    convert_plain(tiny_llama[0], path, context=96, batch=8, self_test=True)
    return path


def test_it_spans_several_blocks_and_expects_what_transformers_gives(probed, tiny_llama):
    manifest = json.loads((probed / "coremill.json").read_text())
    test = manifest["self_test"]
    assert test["start"] > 2 * 8 and len(json.dumps(test)) < 4000
    expected = reference_logits(tiny_llama[1], test["ids"])[test["start"] :]
    np.testing.assert_allclose(test["top_logits"], np.sort(expected)[:, :-17:-1], atol=0.01)
    best = np.take_along_axis(expected, np.array(test["top_ids"]), 1)
    np.testing.assert_allclose(test["top_logits"], best, atol=0.01)


@pytest.mark.parametrize("engine", ["portable", "fp16", "ane-sim"])
def test_sound_engines_pass(probed, engine):
    runner = open_runner(probed, engine)
    assert replay(runner, runner.manifest.self_test).passed


def test_one_row_past_the_tolerance_fails_and_so_does_any_nan(probed):
    test = open_runner(probed, "portable").manifest.self_test
    logits = coremill.load(probed, "portable").logits(test.ids, test.start)
    logits[3] += 0.9 * test.tolerance
    assert judge(test, logits).passed
    assert not judge(test, logits + 0.2 * test.tolerance).passed
    logits[5, logits[5].argmin()] = np.nan
    assert not judge(test, logits).passed


@pytest.mark.parametrize("options", [{"context": 2}, {"context": 12, "batch": 8}, {"layout": "anemll"}])
def test_it_fits_any_context(tiny_llama, tmp_path, options):
    convert_plain(tiny_llama[0], tmp_path / "bundle", self_test=True, **options)
    runner = open_runner(tmp_path / "bundle", "fp16")
    assert replay(runner, runner.manifest.self_test).passed


@pytest.mark.parametrize("change", [{"start": 3}, {"top_ids": [[1]] * 8}, {"top_ids": [[999] * 16] * 8}])
def test_a_damaged_one_is_refused(probed, bundle_folder, change):
    test = json.loads((probed / "coremill.json").read_text())["self_test"]
    edit_json(bundle_folder / "coremill.json", self_test=test | change)
    with pytest.raises(coremill.CoremillError, match=r"is damaged.*(top_ids|vocabulary)"):
        coremill.load(bundle_folder)


def test_a_bundle_that_generates_nothing_cannot_have_one(d1a, tmp_path):
    with pytest.raises(coremill.OptionError, match="generates none"):
        convert_plain(d1a.folder, tmp_path / "bundle", self_test=True)
