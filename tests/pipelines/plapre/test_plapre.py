"""Plapre in its own layout, driven as a host that knows only the ports would, and in the native one."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

import coremill
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.checkpoints import random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.parity import assert_close
from tests.support.plapre import spoken_embeddings, voice

CONTEXT = 96
IDS = [0, *random_ids(CONTEXT - 1)]


@pytest.fixture(scope="module")
def expected(plapre):
    _, model, projection = plapre
    with torch.no_grad():
        return model(inputs_embeds=spoken_embeddings(model, projection, IDS, voice(1))).logits[0].numpy()


def drive(bundle, engine, hidden):
    model, logits = coremill.Model(bundle / "PlaprePico.mlpackage", engine=engine), []
    cos, sin = np.load(bundle / "rope_cos.npy"), np.load(bundle / "rope_sin.npy")
    assert cos.dtype == sin.dtype == np.float16
    ida = np.array([json.loads((bundle / "speakers.json").read_text())["ida"]], np.float16)
    state, slots = model.make_state(), np.arange(CONTEXT)
    for position, id in enumerate(IDS):
        inputs = {
            "input_ids": np.array([[id if position else 7]], np.int32),
            "causal_mask": np.where(slots <= position, 0, hidden).astype(np.float16).reshape(1, 1, 1, -1),
            "cos": cos[position].reshape(1, 1, 1, -1),
            "sin": sin[position].reshape(1, 1, 1, -1),
            "update_mask": (slots == position).astype(np.float16).reshape(1, 1, -1, 1),
            "speaker_embedding": ida,
            "is_speaker_step": np.array([position == 0], np.float16),
        }
        logits.append(model.predict(inputs, state)["logits"][0, 0])
    return np.array(logits)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "hidden"), [("portable", -np.inf), ("fp16", -np.inf), ("fp16", -65504)])
def test_a_hand_written_host_matches_transformers(plapre_bundles, expected, engine, hidden):
    assert_close(drive(plapre_bundles["plapre"], engine, hidden), expected)


@pytest.mark.parametrize("layout", ["native", "plapre"])
def test_logits_match_with_a_speaker_and_without(plapre, plapre_bundles, expected, layout, tmp_path):
    bundle = coremill.load(plapre_bundles[layout], "fp16")
    assert_close(bundle.logits(IDS[:30], speaker=voice(1)), expected[:30])
    assert_close(bundle.logits(IDS[:30], 20, speaker=voice(1)), expected[20:30])
    assert_close(bundle.logits(IDS[:8]), reference_logits(plapre[1], IDS[:8]))
    assert_apple_agrees_with_bundle(plapre_bundles[layout], tmp_path)


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"embedding_bits": 8, "fit_range": True}])
def test_the_layout_takes_the_common_options(plapre, expected, options, tmp_path):
    convert_plain(plapre[0], tmp_path / "bundle", layout="plapre", context=CONTEXT, **options)
    assert_close(drive(tmp_path / "bundle", "portable", -np.inf), expected)
    assert_apple_agrees_with_bundle(tmp_path / "bundle", tmp_path / "scratch")


def test_a_llama_without_the_projection_is_refused(tiny_llama, tmp_path):
    assert_refused(
        run("convert", tiny_llama[0], "-o", tmp_path / "out", "--layout", "plapre"), "speaker_proj.pt"
    )


def test_a_bad_projection_is_refused_and_never_run(plapre, tmp_path):
    class Creates:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(plapre[0], tmp_path / "model")
    for state in (
        {"weight": Creates()},
        torch.nn.Linear(128, 40).state_dict(),
        {"weight": torch.ones(48, 128)},
    ):
        torch.save(state, folder / "speaker_proj.pt")
        assert_refused(run("convert", folder, "-o", tmp_path / "out"), "speaker_proj.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("path", ["native", "plapre", "plapre/PlaprePico.mlpackage"])
def test_plapre_is_checked_with_a_voice(plapre, plapre_bundles, path, tmp_path):
    target = plapre_bundles["native"].parent / path
    assert run("verify", target, "--against", plapre[0], "--engine", "fp16").status == 0
    other = shutil.copytree(plapre[0], tmp_path / "other")
    torch.save({**plapre[2].state_dict(), "bias": torch.zeros(48)}, other / "speaker_proj.pt")
    assert run("verify", target, "--against", other).status == 1


@pytest.mark.slow
def test_the_default_bundle_is_ready_to_ship(plapre, tmp_path):
    assert_ready_to_ship(plapre[0], tmp_path / "bundle", bits=16)
