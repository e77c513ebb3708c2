"""The `embeds` contract, driven as a host that knows only its ports would."""

import numpy as np
import pytest

import coremill
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

CONTEXT = 24


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extracted-decoder")
    return folder, save_tiny(folder, "qwen3", head_dim=32, tie_word_embeddings=True)


def drive(package, rows, engine):
    model, logits = coremill.Model(package, engine=engine), []
    state = model.make_state()
    for position, row in enumerate(rows):
        slots = np.arange(CONTEXT)
        inputs = {
            "inputs_embeds": row.reshape(1, 1, -1).astype(np.float16),
            "position_ids": np.array([position], np.int32),
            "causal_mask": np.where(slots <= position, 0, -np.inf).astype(np.float16).reshape(1, 1, 1, -1),
            "current_pos": np.array([position], np.int32),
            "update_mask": (slots == position).astype(np.float16).reshape(1, 1, -1, 1),
        }
        outputs = model.predict(inputs, state)
        logits.append(np.concatenate([outputs[f"logits{number}"][0, 0] for number in range(1, 17)]))
    return np.array(logits)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_hand_written_host_matches_transformers(decoder, precision, tmp_path):
    folder, model = decoder
    summary = convert_plain(folder, tmp_path / "out", layout="embeds", context=CONTEXT, precision=precision)
    assert summary.precision == (precision or "fp32")
    ids = random_ids(CONTEXT)
    rows, expected = model.get_input_embeddings().weight.detach().numpy()[ids], reference_logits(model, ids)
    for engine in ("portable", "fp16"):
        assert_close(drive(tmp_path / "out" / "decoder.mlpackage", rows, engine), expected)
    assert_close(coremill.load(tmp_path / "out").logits(ids, 5), expected[5:])
    assert_apple_agrees_with_bundle(tmp_path / "out", tmp_path / "scratch")


def test_a_model_that_needs_another_port_is_refused(tmp_path):
    save_tiny(tmp_path / "model", "mistral", sliding_window=5)
    finished = run("convert", tmp_path / "model", "-o", tmp_path / "out", "--layout", "embeds")
    assert_refused(finished, "embeds layout has no port", "window=5")
