"""Whisper's packages, against transformers."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers

import coremill
from coremill.builder.layouts import chunks
from coremill.conversion.calibration import calibrate
from coremill.formats.manifest.storage import read_manifest
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.checkpoints import edit_json, edit_tensors, random_ids
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.parity import assert_close
from tests.support.speech import RATE, clip
from tests.support.whisper import IDS as SPECIAL
from tests.support.whisper import features_of, reference_run, save_whisper

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short")

IDS = random_ids(96, 360)


def assert_matches(path, model, start=33, engine="portable"):
    ours = coremill.load(path, engine).logits(IDS, start, audio=clip(1.3))
    assert_close(ours, reference_run(model, clip(1.3), IDS).logits[0, start:].numpy())


@pytest.fixture
def source(whisper, tmp_path):
    return shutil.copytree(whisper[0], tmp_path / "source")


@pytest.mark.parametrize(
    ("start", "engine"), [(0, "portable"), (15, "fp16"), (17, "ane-sim"), (95, "portable")]
)
def test_every_position_matches_transformers(whisper, whisper_bundle, start, engine):
    assert_matches(whisper_bundle, whisper[1], start, engine)


def test_keys_and_values_are_made_once_and_coremltools_accepts_the_packages(whisper_bundle, tmp_path):
    manifest = read_manifest(whisper_bundle)
    made = {port.name for port in manifest.outputs("audio")}
    assert len(made) == 6 and made < {port.name for port in manifest.inputs("decode")}
    assert manifest.pipeline == "whisper"
    assert_apple_agrees_with_bundle(whisper_bundle, tmp_path)
    assert coremill.lint(whisper_bundle).passed


@pytest.mark.slow
def test_a_deep_encoder_over_a_shallow_decoder_is_split_by_size(tmp_path, monkeypatch):
    sizes = {"encoder_layers": 5, "decoder_layers": 2, "num_mel_bins": 128, "tie_word_embeddings": False}
    model = save_whisper(tmp_path / "source", multilingual=False, **sizes)
    monkeypatch.setattr(chunks, "MAX_PACKAGE_BYTES", 60_000)
    with pytest.warns(coremill.CoremillWarning, match="no word times"):  # it lists its teacher's heads
        summary = convert_plain(
            tmp_path / "source", tmp_path / "b", cache="io", fit_range=True, separate=True
        )
    sizes = {name: size for name, size in summary.sizes.items() if name != "detector.mlpackage"}
    assert "audio_2.mlpackage" in sizes and max(sizes.values()) < 60_000
    assert_matches(summary.path, model)
    bundle = coremill.load(summary.path)
    assert (
        bundle.transcribe(clip(1), vad=False, timestamps=False, fallback=False, max_tokens=2).language
        == "English"
    )
    for option in ({"word_times": True}, {"translate": True}, {"language": "de"}):
        with pytest.raises(coremill.OptionError):
            bundle.transcribe(clip(1), **option)


@pytest.mark.slow
def test_calibration_attends_over_the_encoders_own_output(whisper, tmp_path, monkeypatch):
    soundfile.write(sound := tmp_path / "a.wav", clip(1.5), RATE, "FLOAT")
    given, graph = [], calibrate.decoder_graph
    monkeypatch.setattr(
        calibrate,
        "decoder_graph",
        lambda network, steps: given.append(steps[-1].tokens.given) or graph(network, steps),
    )
    summary = convert_plain(
        whisper[0], tmp_path / "b", bits=6.5, calibrate=[sound], tune=True, fit_range=True
    )
    with torch.no_grad():
        expected = whisper[1].get_encoder()(features_of(whisper[1], clip(1.5))).last_hidden_state[0].numpy()
    assert len(given) == 4  # for ranges, gradients, widths and palettes
    for each in given:
        assert_close(each["encoded"][0, :, 0].T, expected, 1e-3)
    compressed = {each.source for each in read_manifest(summary.path).settings.compression.weights}
    assert {
        "model.encoder.layers.0.fc1.weight",
        "model.decoder.layers.2.encoder_attn.k_proj.weight",
    } <= compressed
    assert coremill.verify(summary.path, audio=sound).passed


@pytest.mark.slow
def test_verify_passes_and_finds_another_encoder(whisper_bundle, source):
    report = coremill.verify(whisper_bundle, audio=clip(3), text="Names", engine="fp16")
    assert report.passed and len(report.stages[0].layers) == 3
    assert report.greedy.common_prefix == len(report.greedy.tokens)
    edit_tensors(
        source, lambda tensors: tensors | {"model.encoder.layers.1.fc2.bias": torch.linspace(-1, 1, 32)}
    )
    heard = coremill.verify(whisper_bundle, against=source).stages[0].comparisons[0]
    assert heard.name.startswith("audio vectors") and not heard.passed


def test_the_self_test_runs_the_encoder_too(whisper_bundle, tmp_path):
    assert coremill.load(whisper_bundle, "fp16").self_test().passed
    weights = next((shutil.copytree(whisper_bundle, tmp_path / "b") / "audio.mlpackage").rglob("weight.bin"))
    data, last = weights.read_bytes(), np.frombuffer(weights.read_bytes()[-64:], np.float16)
    weights.write_bytes(data[:-64] + (last + 9).tobytes())
    assert not coremill.load(tmp_path / "b").self_test().passed


def test_what_cannot_be_converted_or_asked(whisper_bundle, source, tmp_path):
    assert_refused(run("generate", whisper_bundle, "--prompt=Hi"), "cannot continue a text")
    assert_refused(run("convert", source, "-o", tmp_path / "b", "--context=97"), "only 96 positions")
    for layout in ("embeds", "anemll"):
        assert_refused(
            run("convert", source, "-o", tmp_path / "b", "--layout", layout, "--context=64"), "native"
        )
    settings = source / "generation_config.json"
    edit_json(settings, suppress_tokens=[9999])
    assert_refused(run("convert", source, "-o", tmp_path / "b"), "token 9999")
    settings.write_text(json.dumps({"max_length": 448}))
    assert_refused(run("convert", source, "-o", tmp_path / "b"), "generation_config.json", "Copy")


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        {"language": "german", "task": "translate"},
        {"language": "<|ja|>"},
        {"language": ["de"], "task": "transcribe"},
        {"task": "translate"},
        {"forced_decoder_ids": [[1, SPECIAL["de"]], [2, SPECIAL["translate"]]]},
        {"forced_decoder_ids": [[1, None], [2, SPECIAL["translate"]]]},
    ],
)
def test_the_saved_language_and_task_are_the_defaults_as_in_transformers(source, tmp_path, saved):
    edit_json(source / "generation_config.json", **saved)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    expected = model.generate(
        features_of(model, clip(1)), max_new_tokens=6, return_dict_in_generate=True
    ).sequences[0]
    bundle = coremill.load(convert_plain(source, tmp_path / "bundle", precision="fp32").path)
    fed, run_plan = [], bundle._runner.run
    bundle._runner.run = lambda plan, step, *rest: (
        fed.extend(step.tokens.ids[: step.valid]) or run_plan(plan, step, *rest)
    )
    for translate, task in ((None, expected[2]), (False, SPECIAL["transcribe"])):
        bundle.transcribe(
            clip(1), vad=False, timestamps=False, fallback=False, max_tokens=1, translate=translate
        )
        assert fed[-4:] == [*expected[:2], task, expected[3]]


def test_a_context_text_that_would_lose_its_start_is_refused(whisper_bundle):
    with pytest.raises(coremill.ContextFullError, match="this model takes 47"):
        coremill.load(whisper_bundle).transcribe(clip(1), context_text="a" * 60)


@pytest.mark.slow
def test_the_default_bundle_is_ready_to_ship(whisper, tmp_path):
    assert_ready_to_ship(whisper[0], tmp_path / "bundle", bits=8)
