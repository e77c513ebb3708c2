"""What the commands write, to files and to a terminal, and what they read."""

import fcntl
import io
import json
import os
import shutil
import sys

import numpy as np
import pytest

import coremill
from coremill import cli
from coremill.utils.files import read_text_from
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain


@pytest.fixture(scope="module")
def embedder(tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("embedder") / "bundle"
    return convert_plain(tiny_llama[0], path, layout="embedding", pooling="mean", context=16).path


def test_no_output_replaces_an_input(plapre_bundles, embedder, tmp_path):
    (voice := tmp_path / "me.json").write_text(before := json.dumps([0.5] * 128))
    (link := tmp_path / "link.json").symlink_to(voice)
    for output in (voice, link):
        assert_refused(
            run("speak", plapre_bundles["native"], "Hej", "--speaker", voice, "-o", output), "an input"
        )
        assert_refused(run("embed", embedder, "--file", voice, "-o", output), "an input")
    assert voice.read_text() == before


@pytest.mark.parametrize("name", ["coremill.json", "tokenizer.json", "core.mlpackage/Manifest.json"])
def test_no_output_replaces_a_file_of_a_bundle(embedder, tmp_path, name):
    copy = shutil.copytree(embedder, tmp_path / "copy")
    assert_refused(run("embed", embedder, "a", "-o", copy / name), "belongs to a bundle")
    assert (copy / name).read_bytes() == (embedder / name).read_bytes()
    assert [run("embed", copy, "a", "-o", copy / "mine.json").status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_and_modes_are_kept(embedder, tmp_path, link):
    (real := tmp_path / "real.npy").touch(0o640)
    link(real, tmp_path / "link.npy")
    assert run("embed", embedder, "a", "-o", tmp_path / "link.npy").status == 0
    assert real.samefile(tmp_path / "link.npy") and real.stat().st_mode & 0o777 == 0o640
    assert np.load(real).shape == (1, 48)


def test_a_replaced_bundle_stays_private(tiny_llama, bundle_folder):
    bundle_folder.chmod(0o700)
    convert_plain(tiny_llama[0], bundle_folder, context=16, force=True)
    assert bundle_folder.stat().st_mode & 0o777 == 0o700


def test_the_next_run_clears_a_killed_runs_partial_file_and_not_a_live_ones(embedder, tmp_path):
    killed, live = (tmp_path / f".coremill-partial-{name}.tmp" for name in "ab")
    killed.touch()
    with live.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert run("embed", embedder, "a", "-o", tmp_path / "v.npy").status == 0
    assert sorted(tmp_path.iterdir()) == [live, tmp_path / "v.npy"]


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\u001b\\u001b\n"), (False, "\x1b\x1b\n")])
def test_a_reply_cannot_drive_a_terminal_and_reaches_a_pipe_exactly(
    tiny_bundle, monkeypatch, is_terminal, shown
):
    escape = coremill.load(tiny_bundle).encode("\x1b", raw=True)[-1]
    monkeypatch.setattr(sys, "stdout", out := io.StringIO())
    out.isatty = lambda: is_terminal
    cli.run(["generate", str(tiny_bundle), "--prompt=a", "--max-tokens=2", f"--logit-bias={escape}=100"])
    assert out.getvalue() == shown


def test_a_name_cannot_drive_a_terminal(tiny_llama, tmp_path):
    folder = tmp_path / "\x1b]0;title\a"
    for finished in (
        run("convert", tiny_llama[0], "-o", folder, "--context=16"),
        run("inspect", folder),
        run("\x1b[2J"),
    ):
        assert "\x1b" not in finished.out + finished.err


def test_what_is_not_text_is_refused_at_its_first_block():
    video = io.BytesIO(b"\0\0\0\x18ftypmp42" + bytes(20 << 20))
    with pytest.raises(coremill.CoremillError, match=r"not valid|not text"):
        read_text_from(video, "film.mp4")
    assert video.tell() <= 1 << 20
    with pytest.raises(coremill.CoremillError, match="larger than 9 bytes"):
        read_text_from(io.BytesIO(b"a" * 10), "long.txt", limit=9)
