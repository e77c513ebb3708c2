"""What differs among Plapre's releases: the rotary base, the voices, and the range of activations."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch

import coremill
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close, worst_error
from tests.support.plapre import AUDIO, CODES, FIRST_CODE, TEXT, save_plapre, spoken_embeddings, voice

IDS = random_ids(60)


@pytest.fixture
def nano(tmp_path):
    save_plapre(tmp_path / "nano", "nano")
    return tmp_path / "nano"


def test_plapre_3_gets_the_top_level_rotary_base_and_no_warning(plapre, tmp_path):
    model, _ = save_plapre(tmp_path / "3", "3")
    with warnings.catch_warnings(action="error", category=coremill.CoremillWarning):
        convert_plain(tmp_path / "3", tmp_path / "bundle", context=64, voices=plapre[0])
    assert_close(coremill.load(tmp_path / "bundle").logits(IDS), reference_logits(model, IDS))


@pytest.mark.slow
def test_verify_holds_plapre_3_to_the_top_level_rotary_base(plapre, tmp_path):
    save_plapre(tmp_path / "3", "3")
    stale = shutil.copytree(tmp_path / "3", tmp_path / "stale")
    edit_json(stale / "config.json", rope_theta=...)
    for source, passes in ((tmp_path / "3", True), (stale, False)):
        convert_plain(source, tmp_path / "bundle", context=96, voices=plapre[0], force=True)
        assert coremill.verify(tmp_path / "bundle", against=tmp_path / "3").passed == passes


def test_a_release_without_voices_says_how_to_add_them(nano, tmp_path):
    finished = run("convert", nano, "-o", tmp_path / "bundle", "--dry-run")
    assert finished.status == 0
    assert "speakers.json" in finished.err and "--voices syvai/plapre-pico" in finished.err


@pytest.mark.filterwarnings("ignore:.*was cut short")
@pytest.mark.parametrize("layout", ["native", pytest.param("plapre", marks=pytest.mark.slow)])
def test_voices_come_from_a_file(nano, plapre_bundles, layout, tmp_path):
    voices = {"åse": voice(1).tolist(), "tor": voice(0).tolist()}
    (tmp_path / "mine.txt").write_text(json.dumps(voices, ensure_ascii=False), "utf-16")
    convert_plain(nano, tmp_path / "bundle", layout=layout, context=96, voices=tmp_path / "mine.txt")
    assert json.loads((tmp_path / "bundle/speakers.json").read_text()) == voices
    assert "mine.txt" not in (tmp_path / "bundle/coremill.json").read_text()
    asked = {"text": "Hej", "max_tokens": 12, "seed": 1}
    pico = coremill.load(plapre_bundles[layout])  # which has the same weights
    assert coremill.load(tmp_path / "bundle").speak(**asked).codes == pico.speak(**asked, voice="ida").codes


def test_bad_voices_are_refused(nano, tiny_llama, tmp_path):
    def convert(source, voices):
        return run("convert", source, "-o", tmp_path / "bundle", "--voices", voices)

    for content, cause in (("{}", "lists no voice"), ('{"a": [1, 2]}', "128 numbers"), ("[", "JSON")):
        (tmp_path / "voices.json").write_text(content)
        assert_refused(convert(nano, tmp_path / "voices.json"), "voices.json", cause)
    assert_refused(convert(nano, "absent/voices.json"), "voices.json", "No such file")
    assert_refused(convert(nano, nano), "speakers.json", "No such file")
    assert_refused(convert(tiny_llama[0], tmp_path / "voices.json"), "--voices is for a model that speaks")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["native", "plapre"])
def test_by_default_an_overflow_that_only_audio_tokens_cause_is_fitted_at_16_bits(layout, tmp_path):
    model, projection = save_plapre(tmp_path / "model")
    table, mlp = model.model.embed_tokens.weight, model.model.layers[0].mlp
    with torch.no_grad():  # one channel marks the audio tokens, and one unit of the MLP answers to it
        table[:, 0], table[FIRST_CODE:, 0] = 0, 2
        for weight in (model.model.layers[0].self_attn.o_proj.weight, projection.weight, projection.bias):
            weight[0] = 0
        mlp.gate_proj.weight[0], mlp.up_proj.weight[0] = 128 * torch.eye(48)[:1].expand(2, -1)
    edit_tensors(tmp_path / "model", lambda saved: {name: model.get_parameter(name).data for name in saved})
    torch.save(projection.state_dict(), tmp_path / "model/speaker_proj.pt")
    ids = [0, TEXT, *random_ids(10, TEXT), AUDIO, *(FIRST_CODE + np.array(random_ids(20, CODES)))]
    with torch.no_grad():
        expected = model(inputs_embeds=spoken_embeddings(model, projection, ids, voice(0))).logits[0].numpy()

    def logits(name, **options):
        summary = coremill.convert(tmp_path / "model", tmp_path / name, layout=layout, context=64, **options)
        assert not summary.bits_per_weight and summary.precision == "fp16"
        return coremill.load(tmp_path / name, "fp16").logits(ids, speaker=voice(0))

    assert_close(logits("default"), expected)
    assert not worst_error(logits("unfitted", fit_range=False, self_test=False), expected) < 1
