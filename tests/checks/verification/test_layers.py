"""Planted faults are traced to their layers."""

import shutil

import pytest
import soundfile
import torch

import coremill
from coremill.builder.layers.norms import RmsNorm
from coremill.pipelines.text.build import gated_delta
from tests.support.architectures import MODELS
from tests.support.checkpoints import edit_tensors, save_tiny
from tests.support.commands import run
from tests.support.converting import convert_plain
from tests.support.speech import clip, save_asr

SMALL = {"context": 32, "batch": 8, "force": True}


def inflate(folder, layer, factor):
    def change(tensors):
        tensors[f"model.layers.{layer}.mlp.down_proj.weight"] *= factor

    edit_tensors(folder, change)


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "layout"), [(0, "native"), (1, "native"), (2, "native"), (1, "anemll")])
def test_swapped_weights(tiny_llama, llama_folder, layer, layout, tmp_path):
    gate, up = (f"model.layers.{layer}.mlp.{name}_proj.weight" for name in ("gate", "up"))
    edit_tensors(llama_folder, lambda tensors: tensors | {gate: tensors[up], up: tensors[gate]})
    convert_plain(llama_folder, tmp_path / "bundle", layout=layout, chunks=2, **SMALL)
    finished = run("verify", tmp_path / "bundle", "--against", tiny_llama[0], "--engine=portable")
    assert finished.status == 1 and f"The error starts in layer {layer} " in finished.out


@pytest.mark.slow
def test_a_wrong_head_is_not_blamed_on_a_layer(tiny_llama, llama_folder, tmp_path):
    edit_tensors(
        llama_folder, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)}
    )
    convert_plain(llama_folder, tmp_path / "bundle", **SMALL)
    report = coremill.verify(tmp_path / "bundle", against=tiny_llama[0], engine="portable")
    assert report.first_departing_layer is None and "the head" in report.stages[0].diagnosis[0]


@pytest.mark.slow
def test_a_squaring_norm(llama_folder, tmp_path, monkeypatch):
    def squaring(norm, x, axis=1):
        mean = (x * x).sum(axis) * (1 / x.shape[axis])
        return (
            x * mean.apply("rsqrt", epsilon=norm.epsilon) * x.graph.weight(norm.weight, 1, x.shape[1], 1, 1)
        )

    inflate(llama_folder, 1, 1000)  # layer 2 is the first whose norm sees values above 256
    convert_plain(llama_folder, tmp_path / "bundle", **SMALL)
    assert coremill.verify(tmp_path / "bundle", engine="fp16").passed
    monkeypatch.setattr(RmsNorm, "__call__", squaring)
    assert "N1" in convert_plain(llama_folder, tmp_path / "bundle", **SMALL).lint_rules
    exact, rounded = coremill.verify(tmp_path / "bundle", engine="fp16").stages
    assert (exact.passed, rounded.first_departing_layer) == (True, 2)
    assert rounded.first_not_finite.startswith("layer_2_mul")
    assert exact.layers[2].peak > 65504 > exact.layers[1].peak


@pytest.mark.slow
def test_a_native_softplus_with_gate_inputs_from_8_to_50(tmp_path, monkeypatch):
    def native(x, rates):
        return x.apply("softplus") * x.graph.weight(rates, 1, rates.size, 1, 1)

    model_type, settings = MODELS["qwen3_5"]
    save_tiny(folder := tmp_path / "model", model_type, **settings)
    edit_tensors(
        folder,
        lambda all: {
            name: torch.linspace(8, 50, 4) if name.endswith("2.linear_attn.dt_bias") else t
            for name, t in all.items()
        },
    )
    assert convert_plain(folder, tmp_path / "bundle", **SMALL).lint_rules == []
    assert coremill.verify(tmp_path / "bundle", engine="ane-sim").passed
    monkeypatch.setattr(gated_delta, "_log_decay", native)
    assert convert_plain(folder, tmp_path / "bundle", **SMALL).lint_rules == ["N5"]
    report = run("verify", tmp_path / "bundle", "--engine=ane-sim", "--json").json
    assert [stage["passed"] for stage in report["stages"]] == [True, False]
    assert report["first_departing_layer"] == 2


@pytest.mark.slow
def test_scaled_layers_are_compared_at_their_true_size_in_every_window(llama_folder, tmp_path):
    inflate(llama_folder, 1, 60000)
    convert_plain(llama_folder, tmp_path / "bundle", fit_range=True, chunks=3, **SMALL)
    report = coremill.verify(tmp_path / "bundle", engine="fp16", text="A text of several windows. " * 3)
    assert report.passed and report.first_departing_layer is None
    assert [(0 < each.error < 0.01, each.peak < 65504) for each in report.stages[1].layers] == [
        (True, True)
    ] * 3


@pytest.mark.slow
def test_a_peak_is_the_model_s_and_not_the_mask_s(tiny_bundle):
    layers = coremill.verify(tiny_bundle, engine="portable").stages[0].layers
    assert len(layers) == 3 and all(1 < layer.peak < 100 for layer in layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "phrase"), [("layers.1.mlp.up_proj", "in layer 1 "), ("fc1", "before the decoder")]
)
def test_with_audio_the_encoder_is_told_from_a_layer(part, phrase, tmp_path):
    save_asr(tmp_path / "source")
    wrong = shutil.copytree(tmp_path / "source", tmp_path / "wrong")
    edit_tensors(wrong, lambda all: {name: -t if part in name else t for name, t in all.items()})
    convert_plain(wrong, tmp_path / "bundle", context=128)
    soundfile.write(tmp_path / "clip.wav", clip(1), 16000)
    finished = run(
        "verify", tmp_path / "bundle", "--against", tmp_path / "source", "--audio", tmp_path / "clip.wav"
    )
    assert finished.status == 1 and f"The error starts {phrase}" in finished.out
