"""Odd paths, terminals and pipes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import coremill
from coremill.utils import files
from tests.support.commands import assert_refused, run


def in_a_process(*arguments, stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "coremill", *arguments]
    return subprocess.run(command, env=os.environ | environment, stdout=stdout, stderr=subprocess.PIPE)


def test_a_tilde_that_names_no_user_is_part_of_the_name(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("convert", tiny_llama[0], "-o", "~old", "--context=32").status == 0
    assert (tmp_path / "~old/coremill.json").exists() and run("lint", "~old").status == 0
    assert_refused(run("convert", "~older", "-o", "out"), "no folder ~older")


def test_a_link_to_itself_is_named(tiny_llama, tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    for arguments in (["convert", tiny_llama[0], "-o", loop], ["convert", loop, "-o", "x"], ["lint", loop]):
        assert_refused(run(*arguments), "leads back to itself")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="Its file systems take only UTF-8 names")
def test_folders_named_in_latin_1_work(llama_folder, tmp_path):
    source = llama_folder.rename(tmp_path / os.fsdecode(b"mod\xe8le"))
    bundle = tmp_path / os.fsdecode(b"r\xe9sultat")
    assert (
        in_a_process("convert", source, "-o", bundle, "--context=32", PYTHONIOENCODING="utf-8").returncode
        == 0
    )
    assert coremill.verify(bundle, against=source, engine="portable").passed


@pytest.mark.slow
def test_a_latin_1_terminal_gets_valid_json_and_escapes(bundle_folder):
    bundle = bundle_folder.rename(bundle_folder.with_name("模型🙂"))
    text, values = (in_a_process("inspect", bundle, *f, PYTHONIOENCODING="latin-1") for f in ([], ["--json"]))
    assert text.returncode == 0 and rb"\u6a21" in text.stdout
    assert files.parse_json(values.stdout.decode("latin-1"), "")["path"] == str(bundle)


def test_a_zip_needs_a_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "user_cache_path", lambda name: Path("~/.cache", name))
    (tmp_path / "bundle.zip").touch()
    assert_refused(run("lint", tmp_path / "bundle.zip"), "XDG_CACHE_HOME")


@pytest.mark.slow
def test_a_closed_pipe_ends_the_command_quietly(tiny_bundle):
    reader, writer = os.pipe()
    os.close(reader)
    finished = in_a_process("inspect", tiny_bundle, stdout=writer)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (141, b"")


def test_control_codes_in_a_name_do_not_reach_the_terminal():
    finished = run("lint", "/absent\x1b]0;title\x07\x9b2J")
    assert_refused(finished, r"/absent\u001b]0;title\u0007\u009b2J")


def test_a_bare_calibrate_may_come_before_the_model(tiny_llama, tmp_path):
    finished = run("convert", "--calibrate", tiny_llama[0], "-o", tmp_path / "x", "--lut=4", "--dry-run")
    assert (finished.status, "--calibrate" in finished.err) == (0, False)
    assert_refused(run("convert", "-o", tmp_path / "x"), "Missing argument 'MODEL'")


@pytest.mark.parametrize("kept_bytes", [0, 20])
def test_a_damaged_cache_of_compiled_code_is_made_again(tmp_path, monkeypatch, kept_bytes):
    import numba

    from coremill.builder.compress.clustering import _compiled

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert _compiled(doubled)(2) == 4
    for path in (cached := list(tmp_path.rglob("*.nb?"))):
        path.write_bytes(path.read_bytes()[:kept_bytes])
    assert len(cached) == 2 and _compiled(doubled)(3) == 6
    assert all(path.stat().st_size > kept_bytes for path in cached)
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])  # no folder can be written
    assert _compiled(doubled)(4) == 8


def doubled(number):
    return 2 * number


def test_inputs_of_another_function_are_told_its_name(anemll_bundle):
    model = coremill.Model(next(anemll_bundle.glob("*_FFN_PF_*.mlpackage")))
    block = {"hidden_states": np.zeros((1, 8, 48)), "causal_mask": np.zeros((1, 1, 8, 96))}
    with pytest.raises(coremill.CoremillError, match='function_name="prefill"'):
        model.predict(block | {"position_ids": np.arange(8), "current_pos": [0]}, model.make_state())
