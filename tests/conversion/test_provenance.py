"""A bundle ships in an app, so it holds its model's licence and nothing of the machine that made it."""

import json
import shutil

import pytest

from coremill.formats.manifest.origins import with_local_source
from coremill.formats.manifest.storage import read_manifest
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain

SECRET = "unannounced"


def files_that_name(folder, word):
    return [path.name for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


@pytest.mark.parametrize("layout", ["native", "anemll"])
def test_no_file_names_the_sources_folder(tiny_llama, tmp_path, layout):
    source = shutil.copytree(tiny_llama[0], tmp_path / SECRET / SECRET)
    edit_json(
        source / "tokenizer_config.json", name_or_path=f"./{SECRET}", vocab_file=f"C:\\{SECRET}\\v.json"
    )
    edit_json(source / "generation_config.json", trained_on=[str(source / "data.csv")])
    (source / "README.md").write_text(
        f"---\nlicense: mit\nbase_model: {source}\n---\nTuned on ~/{SECRET} work.csv"
    )
    bundle = convert_plain(source, tmp_path / "bundle", layout=layout, context=32, batch=8).path
    assert files_that_name(bundle, SECRET) == []
    assert "license: mit" in (bundle / "MODEL_CARD.md").read_text()


def test_adapters_routes_and_components_are_not_named_either(mega_bundle, sound_bundle, tmp_path_factory):
    for bundle in (mega_bundle, sound_bundle):
        assert files_that_name(bundle, tmp_path_factory.getbasetemp().name) == []


@pytest.mark.slow
def test_verify_remembers_the_source_here_and_asks_for_it_elsewhere(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "mine"))
    moved = convert_plain(llama_folder, tmp_path / "bundle", context=16).path.rename(tmp_path / "moved")
    assert run("verify", moved, "--json").json["reference"] == str(llama_folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    assert_refused(run("verify", moved), "a local folder", "--against")


def test_a_moved_bundle_is_not_taken_for_a_later_one_with_the_same_weights(llama_folder, tmp_path):
    moved = convert_plain(llama_folder, tmp_path / "bundle", context=16).path.rename(tmp_path / "moved")
    other = shutil.copytree(llama_folder, tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.001)
    convert_plain(other, tmp_path / "second", context=16)
    assert with_local_source(moved, read_manifest(moved)).source.model == str(llama_folder)


def test_only_real_licence_files_are_copied(llama_folder, tmp_path):
    real = {"LICENSE", "NOTICE.txt", "LICENSE-APACHE-2.0", "USE_POLICY.md", "License_Model.md"}
    for name in (*real, "license_key.txt", "notice-to-staff.docx", "LICENSE.key", "licenses.xlsx"):
        (llama_folder / name).write_text("terms")
    (llama_folder / "README.md").write_text("See https://example.org/a/b and and/or 1/2/3.")
    convert_plain(llama_folder, tmp_path / "bundle", context=16)
    assert set(files_that_name(tmp_path / "bundle", "terms")) == real
    assert "example.org" in (tmp_path / "bundle/MODEL_CARD.md").read_text()
    assert real <= json.loads((tmp_path / "bundle/coremill.json").read_text())["files"].keys()
