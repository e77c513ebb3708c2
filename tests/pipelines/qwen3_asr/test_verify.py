"""`verify` on sound, voices and lone packages; `compat mega-asr`; and measuring on sound while converting."""

import copy
import shutil

import numpy as np
import pytest
import soundfile
import transformers

import coremill
from coremill.bundle import open_runner
from coremill.formats.coreml.reader import read_program
from coremill.pipelines.qwen3_asr.run.encoding import audio_vectors
from tests.support.apple import assert_apple_agrees
from tests.support.checkpoints import edit_tensors
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close, worst_error
from tests.support.speech import RATE, clip, reference_vectors


@pytest.fixture
def recording(tmp_path):
    soundfile.write(tmp_path / "a.flac", clip(2), RATE)
    return tmp_path / "a.flac"


def with_changed(folder, target, name, factor):
    edit_tensors(shutil.copytree(folder, target), lambda tensors: {**tensors, name: tensors[name] * factor})
    return target


@pytest.mark.slow
def test_verify_shows_vectors_and_logits_for_all_of_a_long_recording(asr_bundle, tmp_path):
    soundfile.write(tmp_path / "a.wav", clip(40), RATE)
    report = run("verify", asr_bundle, "--audio", tmp_path / "a.wav", "--engine", "fp16", "--json").json
    assert report["passed"] and [stage["engine"] for stage in report["stages"]] == ["portable", "fp16"]
    vectors, logits = report["stages"][1]["comparisons"]
    assert (vectors["name"], logits["name"]) == ("audio vectors", "logits")
    assert len(vectors["relative_errors"]) >= 40 * 13


@pytest.mark.slow
def test_a_wrong_encoder_fails_only_with_audio(asr, asr_bundle, recording, tmp_path):
    other = with_changed(asr[0], tmp_path / "other", "model.audio_tower.conv2d2.weight", 1.2)
    assert run("verify", asr_bundle, "--against", other, "--audio", recording).status == 1
    finished = run("verify", asr_bundle, "--against", other)
    assert finished.status == 0 and "audio package was not checked" in finished.out


@pytest.mark.slow
def test_compat_writes_one_package_that_verifies_alone(asr, original_asr, tiny_llama, recording, tmp_path):
    package = tmp_path / "new" / "decoder.mlpackage"
    options = ["--model", original_asr, "--output", package, "--context-length", 96, "--hidden-size", 7]
    for off in (0, 16):
        assert run("compat", "mega-asr", *options, "--lut", off).status == 0
    assert list(package.parent.iterdir()) == [package]
    assert run("verify", package, "--against", original_asr, "--audio", recording).status == 0
    assert run("verify", package, "--against", tiny_llama[0]).status == 1
    assert_refused(run("verify", package), "--against")

    extracted = transformers.Qwen3ForCausalLM(asr[1].config.text_config)
    extracted.model, extracted.lm_head = asr[1].model.language_model, asr[1].lm_head
    extracted.config = copy.deepcopy(extracted.config)
    extracted.config.tie_word_embeddings = True
    extracted.save_pretrained(tmp_path / "extracted")
    assert (
        run("compat", "mega-asr", "--model", tmp_path / "extracted", "--output", package, "--lut", 0).status
        == 0
    )
    assert run("verify", package, "--against", original_asr, "--engine", "fp16").status == 0


@pytest.mark.slow
def test_compat_defaults_to_4_bit_palettes_over_8_channels(original_asr, tmp_path):
    package = tmp_path / "decoder.mlpackage"
    finished = run("compat", "mega-asr", "--model", original_asr, "--output", package)
    assert finished.status == 0 and "without calibration" in finished.err
    function = read_program(package).functions["main"]
    assert function.states[0].type.shape == (6, 2, 512, 32)
    palettes = [op for op in function.operations if op.type == "constexpr_lut_to_dense"]
    assert {op.inputs["indices"][0].type.dtype.bits for op in palettes} == {4}
    assert palettes[0].outputs[0].type.shape[0] == 8 * palettes[0].inputs["lut"][0].type.shape[0]
    assert len(palettes) > 3 * 7  # the head too
    assert {op.outputs[0].type.dtype.text for op in function.operations if op.type == "conv"} == {"fp32"}
    assert_apple_agrees(package, tmp_path / "scratch")
    assert run("verify", package, "--against", original_asr, "--max-kl", 1).status == 0
    assert_refused(
        run("compat", "mega-asr", "--model", original_asr, "--output", package, "--lut", 5), "--lut is 5"
    )


@pytest.mark.slow
def test_range_fitting_rescues_an_encoder_that_overflows(asr, tmp_path):
    louder = with_changed(asr[0], tmp_path / "louder", "model.audio_tower.conv2d3.weight", 100)
    folder = with_changed(louder, tmp_path / "loudest", "model.audio_tower.conv_out.weight", 1e4)
    model = transformers.Qwen3ASRForConditionalGeneration.from_pretrained(folder)
    convert_plain(folder, tmp_path / "plain", context=64, fit_range=False)
    assert not np.isfinite(audio_vectors(open_runner(tmp_path / "plain", "fp16"), clip(2))).all()
    convert_plain(folder, tmp_path / "fitted", context=64)
    assert_close(
        audio_vectors(open_runner(tmp_path / "fitted", "fp16"), clip(2)), reference_vectors(model, clip(2))
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")
def test_calibrating_on_a_recording_helps_on_another_like_it(asr, tiny_llama, tmp_path):
    soundfile.write(tmp_path / "a.wav", clip(24, seed=1), RATE)
    errors = []
    for calibrate in (False, tmp_path / "a.wav"):
        convert_plain(
            asr[0], tmp_path / "out", context=64, lut=3, calibrate=calibrate, fit_range=False, force=True
        )
        errors.append(
            worst_error(
                audio_vectors(open_runner(tmp_path / "out"), clip(2)), reference_vectors(asr[1], clip(2))
            )
        )
    assert errors[1] < 0.7 * errors[0]
    assert coremill.verify(tmp_path / "out", audio=clip(2)).passed
    finished = run(
        "convert", tiny_llama[0], "-o", tmp_path / "text", "--lut", 6, "--calibrate", tmp_path / "a.wav"
    )
    assert_refused(finished, "no audio encoder")
