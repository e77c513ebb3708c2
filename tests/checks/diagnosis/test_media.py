"""Recordings of conversations, images and sound, as they are and with the mistakes that hosts make."""

import json
import shutil

import numpy as np
import pytest
import soundfile

import coremill
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.speech import RATE, clip
from tests.support.vision import noise, save_tiny_idefics

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


@pytest.fixture(scope="module")
def recorded(tiny_bundle, qwen_bundle, asr_bundle, whisper_bundle, tmp_path_factory):
    """(bundle, recording) by name."""
    root = tmp_path_factory.mktemp("media")
    (root / "turns.json").write_text(json.dumps(TURNS))
    noise(96, 64).save(root / "a.png")
    soundfile.write(root / "a.flac", clip(1.5), RATE)
    save_tiny_idefics(root / "source")
    tiles = convert_plain(root / "source", root / "bundle", context=384, batch=64).path
    looking = ["--image", root / "a.png", "--prompt", "What?"]
    asked = {
        "messages": (tiny_bundle, ["--messages", root / "turns.json", "--prompt", "More", "--system", "Be."]),
        "grid": (qwen_bundle, ["--messages", root / "turns.json", *looking]),
        "tiles": (tiles, looking),
        "prompted": (asr_bundle, ["--audio", root / "a.flac"]),
        "windowed": (whisper_bundle, ["--audio", root / "a.flac", "--language", "de"]),
    }
    for name, (bundle, options) in asked.items():
        assert (done := run("record", bundle, *options, "-o", root / name, "--engine", "fp16")).status == 0, (
            done.err
        )
    return {name: (bundle, root / name) for name, (bundle, _) in asked.items()}


def changed(recorded, name, tmp_path, change):
    """`change` gets the index, and a function that rewrites one input of a call."""
    bundle, folder = recorded[name][0], shutil.copytree(recorded[name][1], tmp_path / "calls")
    index = json.loads((folder / "index.json").read_text())

    def rewrite(call, port, how):
        np.save(folder / "changed.npy", how(np.load(folder / call["inputs"][port])))
        call["inputs"][port] = "changed.npy"

    change(index, rewrite)
    (folder / "index.json").write_text(json.dumps(index))
    return run("diagnose", bundle, folder, "--json")


def first(index, port):
    return next(call for call in index["calls"] if port in call["inputs"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["messages", "grid", "tiles", "prompted", "windowed"])
def test_our_own_calls_pass_on_another_engine(recorded, name):
    assert (found := run("diagnose", *recorded[name])).status == 0, found.out
    assert json.loads((recorded[name][1] / "index.json").read_text())["format_version"] == 2


@pytest.mark.parametrize(
    ("name", "port", "how", "cause"),
    [
        ("grid", "pixels", lambda v: v.reshape(1, -1, 3, 512)[:, :, ::-1], "preprocessing"),  # blue first
        ("grid", "mask", np.zeros_like, "preprocessing"),
        ("tiles", "pixels", lambda v: (v + 1) / 2, "preprocessing"),  # no mean and std
        ("windowed", "features", lambda v: v * np.log(10), "preprocessing"),
        ("prompted", "features", lambda v: v.reshape(-1, 80).T, "preprocessing"),
        ("prompted", "embeddings", lambda v: np.concatenate([v[:, :25], v[:, 25:] * 0.8], 1), "vectors"),
        ("prompted", "embeddings", lambda v: np.concatenate([v[:, :-22], v[:, -22:] * 0.8], 1), "table"),
        ("windowed", "encoder_keys_0", lambda v: v[:, ::-1], "input"),
    ],
)
def test_a_wrong_input_is_named(recorded, tmp_path, name, port, how, cause):
    found = changed(
        recorded, name, tmp_path, lambda index, rewrite: rewrite(first(index, port), port, how)
    ).json
    assert (found["cause"], found["port"]) == (cause, port), found["message"]


def test_an_image_that_is_positioned_as_text_is_named(recorded, tmp_path):
    def as_text(index, rewrite):
        table = coremill.load(recorded["grid"][0])._runner.tables["cos"].floats()
        slot = index["prompt_ids"].index(5) // 20 * 20  # the block in which the image starts
        call = [c for c in index["calls"] if "chunk_1" in c["package"]][slot // 20]
        rewrite(call, "cos", lambda _: table[slot : slot + 20])

    found = changed(recorded, "grid", tmp_path, as_text).json
    assert found["cause"] == "positions" and "row and column" in found["message"]


def test_tiles_may_come_in_any_order_but_none_may_lack(recorded, tmp_path):
    def whole_first(index, _):
        index["calls"].insert(0, index["calls"].pop(6))

    assert changed(recorded, "tiles", tmp_path / "a", whole_first).status == 0
    assert (
        changed(recorded, "tiles", tmp_path / "b", lambda index, _: index["calls"].pop(2)).json["cause"]
        == "call_order"
    )


def test_a_forgotten_turn_shows_in_the_ids(recorded, tmp_path):
    found = changed(recorded, "messages", tmp_path, lambda index, _: index["prompt"]["messages"].pop(1))
    assert found.json["cause"] == "token_ids"


def test_bad_input_is_named(recorded, tiny_bundle, tmp_path):
    def pointing_at(file):
        return lambda index, _: index["prompt"]["messages"][-1]["content"][0].update(image=file)

    assert_refused(changed(recorded, "tiles", tmp_path / "a", pointing_at("../a.png")), "not a path inside")
    assert_refused(
        changed(recorded, "tiles", tmp_path / "b", pointing_at("logits_0000.npy")), "height, width, 3"
    )
    sound, target = recorded["prompted"][1].parent / "a.flac", tmp_path / "new"
    assert_refused(run("record", tiny_bundle, "--audio", sound, "-o", target), "cannot hear")
    assert_refused(run("record", tiny_bundle, "--audio", sound, "--prompt", "a", "-o", target), "--audio")
    assert not target.exists()
