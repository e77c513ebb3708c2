"""Qwen3-ASR's front end, encoder and decoder against transformers."""

import json
import shutil

import numpy as np
import pytest
import transformers

import coremill
from coremill.bundle import open_runner
from coremill.formats.tokenizer import load_tokenizer
from coremill.media.log_mel import log_mel
from coremill.pipelines.qwen3_asr.recipe import FEATURES
from coremill.pipelines.qwen3_asr.run.encoding import audio_vectors, window_inputs
from coremill.runtime.step import Step
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.parity import assert_close
from tests.support.speech import AUDIO_ID, clip, reference_features, reference_vectors


def prompt_and_logits(model, samples):
    count = len(reference_vectors(model, samples))
    ids = [*random_ids(5, 256), *[AUDIO_ID] * count, *random_ids(6, 256, seed=1)]
    return ids, reference_logits(model, ids, **reference_features(samples))


@pytest.fixture(scope="module")
def long_bundle(asr, tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "bundle"
    convert_plain(asr[0], path)
    return path


@pytest.mark.parametrize("seconds", [0.3, 1, 7.9, 8.1, 30, 65])
def test_features_vectors_and_logits_match_transformers(asr, long_bundle, seconds):
    model, samples = asr[1], clip(seconds)
    features, expected = log_mel(samples, 128, FEATURES), reference_features(samples)
    assert features.shape[1] == expected["input_features_mask"].sum()
    np.testing.assert_allclose(features, expected["input_features"][0, :, : features.shape[1]], atol=2e-4)
    ids, logits = prompt_and_logits(model, samples)
    for engine in ("portable", "fp16"):
        assert_close(
            audio_vectors(open_runner(long_bundle, engine), samples), reference_vectors(model, samples)
        )
        assert_close(coremill.load(long_bundle, engine).logits(ids, len(ids) - 9, audio=samples), logits[-9:])


def test_padding_never_reaches_the_real_vectors(asr, asr_bundle, tmp_path):
    samples, narrow = clip(4.9), shutil.copytree(asr[0], tmp_path / "narrow")
    config = json.loads((narrow / "config.json").read_text())["audio_config"]
    edit_json(narrow / "config.json", audio_config={**config, "n_window_infer": 500})
    convert_plain(narrow, tmp_path / "bundle", fit_range=False)
    runner = open_runner(asr_bundle, "portable")
    vectors = audio_vectors(runner, samples)
    assert len(vectors) == 4 * 13 + 12
    assert_close(audio_vectors(open_runner(tmp_path / "bundle", "portable"), samples), vectors, 1e-4)

    (given,) = window_inputs(runner.manifest.recipe, samples)
    given["features"][5:] = 3  # the chunks that are all padding
    assert_close(runner.run("audio", Step.of_inputs(given)).result("vectors")[0, :64], vectors, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"layout": "embeds"}, {"layout": "embeds", "precision": "fp16"}])
def test_the_original_release_gives_the_same_logits(asr, original_asr, options, tmp_path):
    convert_plain(original_asr, tmp_path / "bundle", context=64, **options)
    ids, logits = prompt_and_logits(asr[1], clip(1.5))
    assert_close(coremill.load(tmp_path / "bundle", "fp16").logits(ids, audio=clip(1.5)), logits)
    assert_apple_agrees_with_bundle(tmp_path / "bundle", tmp_path / "scratch")


def test_convolutions_may_be_channels_last(asr, tmp_path):
    folder = shutil.copytree(asr[0], tmp_path / "model")
    edit_tensors(
        folder, lambda all: {n: t.movedim(1, -1).contiguous() if t.ndim == 4 else t for n, t in all.items()}
    )
    convert_plain(folder, tmp_path / "bundle", fit_range=False)
    assert_close(audio_vectors(open_runner(tmp_path / "bundle"), clip(1)), reference_vectors(asr[1], clip(1)))


def test_a_vocabulary_and_merges_make_the_same_tokenizer(asr, asr_bundle):
    text = "<|im_start|>user\nThe 12 users' cafe\u0301  thé 你好\r\n<|audio_pad|>language None<asr_text>"
    expected, ours = (
        transformers.AutoTokenizer.from_pretrained(asr[0]),
        load_tokenizer(asr_bundle / "tokenizer.json"),
    )
    ids = ours.encode(text).ids
    assert ids == expected.encode(text)
    assert ours.decode(ids) == expected.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("section", "key"),
    [("audio_config", "d_model"), ("audio_config", "n_window"), ("text_config", "hidden_size")],
)
def test_a_missing_size_is_never_made_up(original_asr, section, key, tmp_path):
    folder = shutil.copytree(original_asr, tmp_path / "model")
    thinker = json.loads((folder / "config.json").read_text())["thinker_config"]
    del thinker[section][key]
    edit_json(folder / "config.json", thinker_config=thinker)
    assert_refused(
        run("convert", folder, "-o", tmp_path / "out"), f"thinker_config.{section}.{key} is missing"
    )


def test_the_placeholders_must_match_the_audio(asr_bundle):
    with pytest.raises(coremill.CoremillError, match="13 vectors, but the prompt has 12"):
        coremill.load(asr_bundle).logits([AUDIO_ID] * 12, audio=clip(1))


@pytest.mark.slow
def test_the_default_bundle_is_ready_to_ship(asr, tmp_path):
    assert_ready_to_ship(asr[0], tmp_path / "bundle", bits=8)
