"""Qwen3's forced aligner, held against transformers with random weights."""

import json
import shutil
from dataclasses import astuple

import numpy as np
import pytest
import soundfile
import torch
import transformers
from transformers.models.qwen3_asr import processing_qwen3_asr

import coremill
from coremill.pipelines.qwen3_asr.run.aligner import in_order, spoken_words
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.speech import (
    ASR_IDS,
    AUDIO_ID,
    RATE,
    TIME_CLASSES,
    TIME_ID,
    as_original,
    clip,
    reference_features,
    reference_vectors,
    spoken,
)

Processor = processing_qwen3_asr.Qwen3ASRProcessor
TEXT = 3 * ' "Well, the user\'s <timestamp> log" - of 1,874 灯台。Is e-mail (here)?'


def expected_times(aligner, samples, text):
    """The prompt is that of `encode_timestamp` in QwenLM/Qwen3-ASR at 7c6daf7."""
    folder, model = aligner
    words = Processor.split_words_for_alignment(None, text)
    sound = "<|audio_pad|>" * len(reference_vectors(model.model, samples))
    prompt = f"<|audio_start|>{sound}<|audio_end|>" + "".join(
        f"{word}<timestamp><timestamp>" for word in words
    )
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").input_ids
    assert (ids[0, 1], ids[0, 0]) == (AUDIO_ID, ASR_IDS["<|audio_start|>"])
    with torch.no_grad():
        logits = model(ids, **reference_features(samples)).logits
    (items,) = Processor.decode_forced_alignment(None, logits, ids, [words], TIME_ID, 80)
    return [(item["start_time"], item["end_time"]) for item in items]


@pytest.mark.parametrize("seconds", [4, 18])  # one for each plan
def test_the_times_are_transformers(aligner, aligner_bundle, seconds):
    words = coremill.load(aligner_bundle).align(clip(seconds), TEXT)
    expected = expected_times(aligner, clip(seconds), TEXT)
    assert [(word.start, word.end) for word in words] == expected
    assert any(start < end for start, end in expected) and len(set(expected)) > 2


@pytest.mark.parametrize("text", [TEXT, "", " ... ", "Ünï ²x 你好ok，「世界」 ! ひらがな漢", "a\n\u0301b -"])
def test_words_are_transformers_and_keep_their_punctuation(text):
    words = spoken_words(text)
    assert [word for _, word in words] == Processor.split_words_for_alignment(None, text)
    assert not words or "".join("".join(word for word, _ in words).split()) == "".join(text.split())
    assert all(word in text for word, _ in words)


def test_times_are_put_in_order_as_in_transformers():
    for seed in range(200):
        random = np.random.default_rng(seed)
        times = 80.0 * (np.arange(1 + seed % 20) + random.integers(0, 1 + seed % 30, 1 + seed % 20))
        assert in_order(times.tolist()) == processing_qwen3_asr._fix_timestamps(times)


@pytest.fixture(scope="module")
def original(aligner, tmp_path_factory):
    """The keys are those that `Qwen3ForcedAligner` and `Qwen3ASRThinkerForConditionalGeneration` read, at 7c6daf7."""
    folder = as_original(aligner[0], tmp_path_factory.mktemp("original-aligner"))

    def with_its_head(tensors):
        tensors["thinker.lm_head.weight"] = tensors.pop("thinker.score.weight")
        return tensors

    edit_tensors(folder, with_its_head)
    thinker = json.loads((folder / "config.json").read_text())["thinker_config"]
    thinker |= {"model_type": "qwen3_forced_aligner", "classify_num": TIME_CLASSES}
    thinker["text_config"]["tie_word_embeddings"] = False
    edit_json(
        folder / "config.json", thinker_config=thinker, timestamp_token_id=TIME_ID, timestamp_segment_time=80
    )
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")
def test_both_releases_are_ready_to_ship(aligner, aligner_bundle, original, tmp_path):
    assert_ready_to_ship(original, tmp_path / "bundle", bits=16)
    assert run("verify", aligner_bundle, "--against", aligner[0]).status == 0
    other = shutil.copytree(aligner[0], tmp_path / "other")
    edit_tensors(other, lambda all: all | {"score.weight": all["score.weight"].flip(0)})
    assert run("verify", aligner_bundle, "--against", other).status == 1
    assert_apple_agrees_with_bundle(aligner_bundle, tmp_path / "apple")


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_a_transcripts_words_are_timed_in_the_files_time(
    asr_bundle, aligner_bundle, sound_is_speech, tmp_path
):
    soundfile.write(file := tmp_path / "a.wav", sound := spoken(-4.8, 3.2, sound=clip), RATE, "FLOAT")
    asked = "--word-times", "--aligner", aligner_bundle, "--max-tokens=30", "--language=en", "--json"
    (segment,) = run("transcribe", asr_bundle, file, *asked).json[0]["segments"]
    alone = coremill.load(aligner_bundle).align(sound[round(3.9 * RATE) :], segment["text"])
    expected = [(max(4.8, start + 3.9), max(4.8, end + 3.9)) for start, end, _ in map(astuple, alone)]
    assert [word["text"] for word in segment["words"]] == [word.text for word in alone] != []
    np.testing.assert_allclose([(word["start"], word["end"]) for word in segment["words"]], expected)


def test_misuse_is_refused_by_name(asr, asr_bundle, aligner, aligner_bundle, tmp_path):
    with pytest.raises(coremill.ContextFullError, match="aligner's context is 1024"):
        coremill.load(aligner_bundle).align(clip(1), "a " * 400)
    with pytest.raises(coremill.WrongTaskError, match="cannot align words"):
        coremill.load(asr_bundle).align(clip(1), "a")
    assert_refused(run("transcribe", aligner_bundle, "a.wav"), "cannot hear audio")
    assert_refused(run("transcribe", asr_bundle, "a.wav", "--aligner", asr_bundle), "--aligner")
    for source, layout in ((aligner[0], "native"), (asr[0], "aligner")):
        with pytest.raises(coremill.UnsupportedError, match="forced aligner"):
            convert_plain(source, tmp_path / "bundle", layout=layout)
