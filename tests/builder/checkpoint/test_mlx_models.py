"""Whole models as mlx-lm exports them."""

import copy
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
import torch
from huggingface_hub import snapshot_download

import coremill
from coremill.checks.verification.target import load_reference
from coremill.formats.tensors.safetensors_file import plain_name
from coremill.utils.hub import Location
from tests.conftest import SMOLLM2
from tests.support import mlx_exports
from tests.support.checkpoints import edit_tensors, random_ids, reference_logits, save_tiny
from tests.support.converting import convert_plain
from tests.support.mlx_exports import export, load_dequantized, mlx_logits, save_multimodal
from tests.support.parity import assert_close

IDS = random_ids(24)
SETTINGS = {"gemma3": mlx_exports.GEMMA3, "gemma4": mlx_exports.GEMMA4, "qwen3_5": mlx_exports.QWEN3_5}
EXACT = 1e-4  # for fp32 bundles, which leave no room for a misread weight


@pytest.fixture(scope="module", params=["llama", *SETTINGS])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "llama":
        return folder, save_tiny(folder, **mlx_exports.WIDE)
    return folder, save_multimodal(folder, request.param, **SETTINGS[request.param])


def converted_logits(folder, bundle):
    convert_plain(folder, bundle, context=32, batch=8, cache="io", precision="fp32", force=True)
    return coremill.load(bundle, "portable").logits(IDS, 9)


def test_transformers_and_mlx_lm_save_the_same_model(saved, tmp_path):
    folder, model = saved
    expected = reference_logits(model, IDS)
    for source in (folder, export(folder, tmp_path / "mlx")):
        assert_close(converted_logits(source, tmp_path / "bundle"), expected[9:], EXACT)
    assert_close(load_reference(Location(tmp_path / "mlx")).run(IDS).logits, expected, EXACT)


@pytest.mark.slow
def test_a_mix_of_widths_converts_and_verifies(saved, tmp_path):
    by_module = {
        "gate_proj": {"bits": 8, "group_size": 64},
        "embed_tokens": {"bits": 5, "group_size": 32},
        "lm_head": {"bits": 6, "group_size": 64},
        "per_layer_model_projection": {"bits": 3, "group_size": 32},
        "o_proj": False,
    }
    source = export(saved[0], tmp_path / "mlx", bits=4, by_module=by_module)
    expected = reference_logits(load_dequantized(copy.deepcopy(saved[1]), source), IDS)
    assert_close(converted_logits(source, tmp_path / "bundle"), expected[9:], EXACT)
    assert_close(mlx_logits(source, IDS), expected, 0.005)
    assert_close(load_reference(Location(source)).run(IDS).logits, expected, EXACT)
    assert coremill.verify(tmp_path / "bundle").passed

    stored, kept = (
        mx.load(str(source / "model.safetensors")),
        mx.load(str(tmp_path / "bundle/embeddings.safetensors")),
    )
    assert kept.keys() == {name for name in stored if "embed_tokens" in name}
    assert all(
        kept[name].dtype == stored[name].dtype and mx.array_equal(kept[name], stored[name]) for name in kept
    )


@pytest.mark.parametrize("saved", ["qwen3_5"], indirect=True)
@pytest.mark.parametrize("by_mlx", [False, True])
def test_draft_head_tensors_do_not_shift_the_norms_again(saved, by_mlx, tmp_path):
    folder, model = saved
    source = export(folder, tmp_path / "source") if by_mlx else shutil.copytree(folder, tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update({"mtp.norm.weight": torch.ones(64)}))
    expected = reference_logits(model, IDS)
    assert_close(converted_logits(source, tmp_path / "bundle"), expected[9:], EXACT)
    assert_close(load_reference(Location(source)).run(IDS).logits, expected, EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["qwen3_5"], indirect=True)
def test_a_tower_with_its_channels_last_is_the_same_tower(saved, tmp_path):
    folder, model = saved
    tower = {
        plain_name(name).replace("visual", "vision_tower"): tensor.movedim(1, -1).contiguous()
        if tensor.ndim == 5
        else tensor
        for name, tensor in model.state_dict().items()
        if "visual" in name
    }
    source = export(folder, tmp_path / "mlx")
    edit_tensors(source, lambda tensors: tensors.update(tower))
    shutil.copy(folder / "config.json", source)
    loaded = load_reference(Location(source)).model.state_dict()
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(loaded[name], tensor)
    weights = []
    for origin in (folder, source):
        convert_plain(origin, tmp_path / "bundle", context=32, force=True)
        weights.append(next((tmp_path / "bundle/vision.mlpackage").rglob("weight.bin")).read_bytes())
    assert weights[0] == weights[1]


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_quantised_by_mlx_lm_gives_its_logits(tmp_path):
    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    source = export(Path(folder), tmp_path / "mlx", bits=4, group_size=64, dtype=mx.bfloat16)
    ids = [504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 7158]
    convert_plain(source, tmp_path / "bundle", context=32)
    assert_close(coremill.load(tmp_path / "bundle").logits(ids, 4), mlx_logits(source, ids)[4:], 0.01)
