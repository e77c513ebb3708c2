"""Rescaling that keeps activations within fp16."""

import numpy as np
import pytest
import torch

import coremill
from coremill.conversion.calibration import calibrate
from tests.support.architectures import MODELS, mostly_slow
from tests.support.checkpoints import random_ids, reference_logits, save_tokenizer, tiny_model
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close, worst_error

IDS = random_ids(30)


def save_changed(folder, row, factors):
    """The test row's model, with parameters multiplied by `factors`."""
    model = tiny_model(MODELS[row][0], **MODELS[row][1])
    with torch.no_grad():
        for name, factor in factors.items():
            model.model.get_parameter(name).mul_(factor)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def residual_peak(model):
    with torch.no_grad():
        return max(h.abs().max() for h in model(torch.tensor([IDS]), output_hidden_states=True).hidden_states)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["state", "io"])
def test_a_residual_past_100000_needs_fit_range(tmp_path, cache):
    factors = {"layers.0.mlp.down_proj.weight": 2**15, "layers.0.mlp.up_proj.weight": 4}
    model = save_changed(tmp_path / "model", "llama-tied-biases", factors)
    assert residual_peak(model) > 100_000
    options = {"context": 40, "batch": 8, "chunks": 2, "cache": cache}
    convert_plain(tmp_path / "model", tmp_path / "plain", **options)
    failed = run("verify", tmp_path / "plain", "--engine=fp16")
    assert failed.status == 1
    assert "not finite: layer_0_conv" in failed.out and "--fit-range" in failed.out
    convert_plain(tmp_path / "model", tmp_path / "fitted", fit_range=True, **options)
    assert_close(
        coremill.load(tmp_path / "fitted", "fp16").logits(IDS, 11), reference_logits(model, IDS)[11:]
    )
    assert coremill.verify(tmp_path / "fitted", engine="fp16").passed


@pytest.mark.slow
def test_gemma_3_is_fitted_by_default_also_inside_its_blocks(tmp_path):
    factors = {
        "layers.0.post_feedforward_layernorm.weight": 2**16,
        "layers.1.mlp.up_proj.weight": 2**15,  # overflows before a norm, and never reaches the residual
    }
    model = save_changed(tmp_path / "model", "gemma3", factors)
    convert_plain(tmp_path / "model", tmp_path / "bundle", context=40, batch=8, lut=8)
    assert coremill.verify(tmp_path / "bundle", engine="fp16").passed
    convert_plain(tmp_path / "model", tmp_path / "plain", context=40, fit_range=False)
    assert not np.isfinite(coremill.load(tmp_path / "plain", "fp16").logits(IDS)).all()
    assert residual_peak(model) > 65504


def test_values_that_would_be_subnormal_are_raised(tmp_path):
    factors = {"layers.0.mlp.up_proj.weight": 2**-8, "layers.0.post_attention_layernorm.weight": 2**-4}
    model = save_changed(tmp_path / "model", "llama", factors | {"layers.0.mlp.down_proj.weight": 2**16})
    errors = {}
    for fit in (False, True):
        convert_plain(tmp_path / "model", tmp_path / str(fit), context=40, fit_range=fit)
        errors[fit] = worst_error(
            coremill.load(tmp_path / str(fit), "ane-sim").logits(IDS), reference_logits(model, IDS)
        )
    assert errors[True] < 0.02 < errors[False]


def test_what_cannot_be_fitted_is_refused_with_its_layer(tmp_path):
    factors = {f"layers.1.self_attn.{name}_proj.weight": 2**9 for name in "qk"}
    save_changed(tmp_path / "model", "llama", factors)
    assert_refused(
        run("convert", tmp_path / "model", "-o", tmp_path / "b", "--fit-range"),
        "layer_1_",
        "--precision fp32",
    )


@pytest.mark.parametrize("row", mostly_slow(row for row in MODELS if "rope" not in row and "yarn" not in row))
def test_any_scales_leave_the_function_unchanged(tmp_path, monkeypatch, row):
    def draw_scales(subject, scales):
        scale_keys = sorted({scale_key for _, scale_keys in subject.scales.moved for scale_key in scale_keys})
        scales.exponents.update(
            zip(scale_keys, np.random.default_rng(0).integers(-4, 5, len(scale_keys)).tolist(), strict=True)
        )

    monkeypatch.setattr(calibrate, "fit_ranges", draw_scales)
    model = save_changed(tmp_path / "model", row, {})
    options = {"context": 40, "batch": 8, "chunks": 2, "cache": "io", "precision": "fp32"}
    assert convert_plain(tmp_path / "model", tmp_path / "bundle", fit_range=True, **options).remarks
    assert_close(
        coremill.load(tmp_path / "bundle").logits(IDS, 11), reference_logits(model, IDS)[11:], limit=1e-4
    )
