"""A bundle's files are what was written, and an open bundle stays the one that was opened."""

import shutil

import numpy as np
import pytest

import coremill
from coremill.formats import opening
from coremill.formats.manifest.integrity import damaged_files
from coremill.formats.manifest.storage import read_manifest
from coremill.utils.hub import Location
from tests.support.apple import load_with_coremltools
from tests.support.checkpoints import edit_tensors, save_tiny
from tests.support.commands import run
from tests.support.converting import convert_plain

HEAD = "head_1.mlpackage/Data/com.apple.CoreML/weights/weight.bin"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 4 * 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", [HEAD, "embeddings.safetensors", "positions.safetensors"])
def test_a_tail_of_zeros_is_refused_at_load(bundle_folder, name):
    data = (bundle_folder / name).read_bytes()
    (bundle_folder / name).write_bytes(data[:-1000] + bytes(1000))
    with pytest.raises(coremill.CoremillError, match=f"{name} ends in zeros"):
        coremill.load(bundle_folder)


def test_weights_that_truly_end_in_zeros_and_an_edited_tokenizer_load(llama_folder, tmp_path):
    def clear_the_last_rows(tensors):
        tensors["model.embed_tokens.weight"][-18:] = 0

    edit_tensors(llama_folder, clear_the_last_rows)
    convert_plain(llama_folder, tmp_path / "bundle", context=32)
    with (tmp_path / "bundle/tokenizer.json").open("a") as file:
        file.write("\n")
    assert len(coremill.load(tmp_path / "bundle").generate("Hi", max_tokens=1).tokens) == 1
    report = coremill.lint(tmp_path / "bundle")
    assert report.passed and report.notes[0].startswith("tokenizer.json has")


def test_another_conversions_manifest_is_refused(tiny_llama, bundle_folder, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "other", context=96, batch=8, chunks=1)
    shutil.copy(tmp_path / "other/coremill.json", bundle_folder)
    with pytest.raises(coremill.CoremillError, match=r"chunk_1.*bytes, and the manifest lists"):
        coremill.load(bundle_folder)


def test_opening_a_package_with_coremltools_is_no_damage(bundle_folder):
    for package in bundle_folder.glob("*.mlpackage"):
        load_with_coremltools(package)
    assert damaged_files(bundle_folder, read_manifest(bundle_folder)) == []


def test_one_wrong_bit_fails_lint(bundle_folder):
    flip_a_bit(bundle_folder / HEAD)
    finished = run("lint", bundle_folder)
    assert finished.status == 1 and f"{HEAD} does not have the SHA-256" in finished.out


def test_a_download_is_hashed(bundle_folder, tmp_path, monkeypatch):
    flip_a_bit(bundle_folder / HEAD)
    (cache := tmp_path / "cache").mkdir()
    shutil.copy(bundle_folder / "coremill.json", cache)
    monkeypatch.setattr(opening, "locate", lambda *_: Location(cache, "some/bundle"))
    monkeypatch.setattr(
        Location, "fetch", lambda *_: shutil.copytree(bundle_folder, cache, dirs_exist_ok=True)
    )
    with pytest.raises(coremill.CoremillError, match="download of some/bundle is damaged"):
        coremill.load("some/bundle")


@pytest.mark.parametrize("bundle", ["bundle_folder", "published"])
def test_the_graph_is_checked_without_its_weights(bundle, request):
    folder = request.getfixturevalue(bundle)
    whole, described = coremill.lint(folder), run("inspect", folder, "--json").json
    for path in (*folder.rglob("weight.bin"), *folder.glob("*.safetensors")):
        path.write_text(POINTER)
    report, finished = coremill.lint(folder), run("inspect", folder, "--json")
    assert report.findings == whole.findings and not report.damaged_files and "LFS" in report.notes[0]
    assert finished.json["weights"] == described["weights"] and "LFS" in finished.err
    with pytest.raises(coremill.CoremillError, match="git lfs pull"):
        coremill.load(folder).logits([5])


def test_an_open_bundle_never_mixes_two_models(bundle_folder, tmp_path):
    unused, used = coremill.load(bundle_folder), coremill.load(bundle_folder)
    before = used.logits([5, 6, 7])
    save_tiny(tmp_path / "other", seed=1)
    convert_plain(tmp_path / "other", bundle_folder, context=96, batch=8, chunks=2, force=True)
    np.testing.assert_array_equal(used.logits([5, 6, 7]), before)
    for call in (lambda: unused.logits([5]), lambda: used.generate("Hi")):
        with pytest.raises(coremill.CoremillError, match="changed after the bundle was opened"):
            call()


def test_weights_that_are_overwritten_where_they_lie_are_noticed(bundle_folder):
    bundle, model = coremill.load(bundle_folder), coremill.Model(bundle_folder / "head_1.mlpackage")
    bundle.logits([5])
    (bundle_folder / HEAD).write_bytes(b"")  # reading its mapped pages would now kill the process
    for call in (lambda: bundle.logits([5]), lambda: model.predict({})):
        with pytest.raises(coremill.CoremillError, match=r"weight\.bin changed after"):
            call()


def test_a_change_of_the_current_folder_does_not_move_an_open_bundle(bundle_folder, monkeypatch):
    monkeypatch.chdir(bundle_folder.parent)
    bundle = coremill.load(bundle_folder.name)
    monkeypatch.chdir(bundle_folder)
    assert bundle.logits([5]).shape == (1, 277)
