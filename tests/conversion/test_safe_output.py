"""A conversion leaves the old bundle or the new one, and nothing else."""

import errno
import os
import signal
import subprocess
import sys

import pytest

import coremill
from coremill.conversion import job
from coremill.utils import atomic
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes(tiny_llama, tmp_path):
    command = [sys.executable, "-m", "coremill", "convert", tiny_llama[0], "-o", tmp_path / "again"]
    subprocess.run([*command, "--chunks=2"], check=True, capture_output=True)
    coremill.convert(tiny_llama[0], tmp_path / "first", chunks=2)
    assert contents(tmp_path / "again") == contents(tmp_path / "first")


@pytest.mark.parametrize("can_swap", [True, False])
def test_an_existing_bundle_needs_force(tiny_llama, bundle_folder, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "_swap_at_once", lambda *paths: False)
    assert_refused(run("convert", tiny_llama[0], "-o", bundle_folder), "--force")
    assert run("convert", tiny_llama[0], "-o", bundle_folder, "--force", "--context=33").status == 0
    assert coremill.load(bundle_folder).context == 33
    assert list(bundle_folder.parent.iterdir()) == [bundle_folder]


def test_force_replaces_nothing_but_a_bundle(tiny_llama, tmp_path):
    (tmp_path / "thesis.txt").write_text("Years of work")
    for target in (tmp_path, tmp_path / "thesis.txt"):
        assert_refused(run("convert", tiny_llama[0], "-o", target, "--force"), "not a bundle")
    assert (tmp_path / "thesis.txt").read_text() == "Years of work"


def test_a_bundle_that_holds_the_checkpoint_is_not_replaced(llama_folder, bundle_folder):
    inner = llama_folder.rename(bundle_folder / "source")
    assert_refused(run("convert", inner, "-o", bundle_folder, "--force"), "holds the checkpoint")


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 2)]
)
def test_an_interrupt_or_a_full_disk_leaves_things_as_they_were(
    tiny_llama, bundle_folder, monkeypatch, error, status
):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(job, "write_manifest", fail)
    before = contents(bundle_folder.parent)
    for target in (bundle_folder, bundle_folder.parent / "new" / "deep" / "bundle"):
        finished = run("convert", tiny_llama[0], "-o", target, "--force")
        assert finished.status == status
        assert ("No space left" in finished.err) == (status == 2)
    assert contents(bundle_folder.parent) == before
    assert list(bundle_folder.parent.iterdir()) == [bundle_folder]


KILLED_IN = """
import importlib, os, signal, sys
import coremill
setattr(importlib.import_module(sys.argv[3]), sys.argv[4], lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
coremill.convert(sys.argv[1], sys.argv[2], context=33, force=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "context"),
    [
        (("coremill.conversion.saving", "write_package"), 96),
        (("coremill.utils.atomic", "_swap_at_once"), 96),
        (("shutil", "rmtree"), 33),
    ],
)
def test_a_killed_run_leaves_a_whole_bundle_and_the_next_run_clears_up(
    tiny_llama, bundle_folder, moment, context
):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN, tiny_llama[0], bundle_folder, *moment])
    assert killed.returncode == -signal.SIGKILL
    bundle = coremill.load(bundle_folder)
    assert (bundle.context, bundle.logits([5]).shape) == (context, (1, 277))
    assert len(list(bundle_folder.parent.iterdir())) == 2
    convert_plain(tiny_llama[0], bundle_folder, force=True)
    assert list(bundle_folder.parent.iterdir()) == [bundle_folder]


def add_own_files(folder):
    (folder / ".git").mkdir()
    for name in (".git/HEAD", "notes.md", "LICENSE"):
        (folder / name).write_text("Mine")
    return {name: data for name, data in contents(folder).items() if data == b"Mine"}


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_force_replaces_only_what_was_written(tiny_llama, bundle_folder, tmp_path, lists_its_files):
    if not lists_its_files:
        edit_json(bundle_folder / "coremill.json", files=...)
    own = add_own_files(bundle_folder)
    (bundle_folder / "chunk_2.mlmodelc").mkdir()
    for target in (bundle_folder, tmp_path / "fresh"):
        convert_plain(tiny_llama[0], target, context=33, force=True)
    assert contents(bundle_folder) == contents(tmp_path / "fresh") | own
    assert not list(bundle_folder.glob("chunk_2*")) and not list(bundle_folder.glob(".*partial*"))


def test_a_file_of_the_users_is_not_replaced_by_one_of_its_name(llama_folder, bundle_folder):
    add_own_files(bundle_folder)
    (llama_folder / "LICENSE").write_text("The model's")
    before = contents(bundle_folder)
    assert_refused(run("convert", llama_folder, "-o", bundle_folder, "--force"), "LICENSE was not written by")
    assert contents(bundle_folder) == before


@pytest.mark.slow
def test_a_run_that_is_killed_among_the_users_files_is_completed(tiny_llama, bundle_folder):
    own, moment = add_own_files(bundle_folder), ("coremill.utils.atomic", "move_into")
    killed = subprocess.run([sys.executable, "-c", KILLED_IN, tiny_llama[0], bundle_folder, *moment])
    assert killed.returncode == -signal.SIGKILL
    assert_refused(run("convert", tiny_llama[0], "-o", bundle_folder), "--force")
    assert coremill.load(bundle_folder).context == 33 and own.items() <= contents(bundle_folder).items()


def test_an_empty_folder_is_filled_and_stays_the_same_folder(tiny_llama, tmp_path, monkeypatch):
    """As the shell's own folder and a mount point must."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    for context, flags in ((33, []), (34, ["--force"])):
        assert run("convert", tiny_llama[0], "-o", ".", "--context", context, *flags).status == 0
        assert (coremill.load(".").context, tmp_path.stat().st_ino) == (context, inode)


def test_a_checkpoint_that_changes_during_the_conversion_stops_it(llama_folder, bundle_folder, monkeypatch):
    def overwrite_and_save(*arguments, save=job.save_contents):
        with (llama_folder / "model.safetensors").open("r+b") as file:
            file.seek(-4000, os.SEEK_END)
            file.write(bytes(4000))
        save(*arguments)

    monkeypatch.setattr(job, "save_contents", overwrite_and_save)
    before = contents(bundle_folder)
    finished = run("convert", llama_folder, "-o", bundle_folder, "--force")
    assert_refused(finished, "model.safetensors changed while it was converted")
    assert contents(bundle_folder) == before
