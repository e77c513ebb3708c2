"""Gemma 3 and Gemma 4 in the native layout."""

import json
import shutil

import pytest
import torch

import coremill
from coremill.formats.manifest.storage import read_manifest
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.mlx_exports import GEMMA3, GEMMA4
from tests.support.parity import assert_close

IDS = random_ids(51)  # the window is 8


def saved(tmp_path_factory, model_type, settings):
    folder = tmp_path_factory.mktemp(model_type)
    return folder, reference_logits(save_tiny(folder, model_type, **settings), IDS)


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    return saved(tmp_path_factory, "gemma3_text", {**GEMMA3, "rope_parameters": rope})


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return saved(tmp_path_factory, "gemma4_text", GEMMA4)


def assert_converts_exactly(folder, expected, bundle):
    convert_plain(folder, bundle, context=32, batch=8, cache="io", precision="fp32")
    assert_close(coremill.load(bundle, "portable").logits(IDS[:24], 17), expected[17:24], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "batch", "chunks", "cache"),
    [
        ("gemma3", 4, 1, "io"),
        ("gemma3", 16, 3, "state"),
        ("gemma4", 4, 1, "state"),
        ("gemma4", 8, 1, "io"),
        ("gemma4", 8, 3, "state"),
        ("gemma4", 16, 6, "io"),
    ],
)
def test_prefill_in_blocks_leaves_the_sliding_cache_right(family, batch, chunks, cache, request, tmp_path):
    folder, expected = request.getfixturevalue(family)
    convert_plain(folder, tmp_path / "bundle", context=64, batch=batch, chunks=chunks, cache=cache)
    bundle = coremill.load(tmp_path / "bundle")
    for prompt in (0, 7, 8, 9, 21):
        assert_close(bundle.logits(IDS[: prompt + 30], prompt), expected[prompt : prompt + 30])


@pytest.mark.parametrize("options", [{"context": [24, 64]}, {"context": 64, "separate": True}])
def test_gemma4s_prefill_leaves_out_the_layers_that_write_no_cache(gemma4, options, tmp_path):
    summary = convert_plain(gemma4[0], tmp_path / "bundle", batch=8, **options)
    bundle, manifest = coremill.load(tmp_path / "bundle"), read_manifest(tmp_path / "bundle")
    writers = GEMMA4["num_hidden_layers"] - GEMMA4["num_kv_shared_layers"]
    for plan in manifest.plans_of("prefill"):
        assert [summary.layers[call.package] for call in manifest.plans[plan].calls] == [[*range(writers)]]
    assert "chunk_2_prefill.mlpackage" not in summary.sizes
    for prompt in (7, 8, 9, 41):
        assert_close(bundle.logits(IDS, prompt), gemma4[1][prompt:])


@pytest.mark.slow
def test_gemma4_has_no_state_and_shares_keys_through_ports(gemma4, tmp_path):
    convert_plain(gemma4[0], tmp_path / "bundle", context=16, chunks=2)
    first, second, _ = json.loads((tmp_path / "bundle/coremill.json").read_text())["packages"]
    assert not any("states" in function for function in first["functions"] + second["functions"])
    made = {port["name"] for port in first["functions"][0]["outputs"]}
    taken = {port["name"] for port in second["functions"][0]["inputs"]}
    assert made & taken == {"new_keys_1", "new_values_1", "new_keys_2", "new_values_2"}
    assert_apple_agrees_with_bundle(tmp_path / "bundle", tmp_path / "scratch")


@pytest.mark.slow
def test_the_older_rope_spelling_scales_only_full_layers(gemma3, tmp_path):
    folder = shutil.copytree(gemma3[0], tmp_path / "older")
    older = {
        "rope_theta": 300,
        "rope_local_base_freq": 50,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    edit_json(folder / "config.json", rope_parameters=..., layer_types=..., sliding_window_pattern=2, **older)
    assert_converts_exactly(folder, gemma3[1], tmp_path / "bundle")


def test_shared_layers_may_store_keys_that_they_never_use(gemma4, tmp_path):
    folder = shutil.copytree(gemma4[0], tmp_path / "release")
    unused = {
        f"model.layers.4.self_attn.{n}.weight": torch.ones(32, 64) for n in ("k_proj", "v_proj", "k_norm")
    }
    edit_tensors(folder, lambda tensors: tensors.update(unused))
    edit_json(folder / "config.json", per_layer_config=..., global_head_dim=32)
    assert_converts_exactly(folder, gemma4[1], tmp_path / "bundle")


@pytest.mark.parametrize("older", [False, True])
def test_full_layers_may_take_their_values_from_the_key_projection(older, tmp_path):
    geometry = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32}
    plain = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    model = save_tiny(tmp_path / "model", "gemma4_text", **{**GEMMA4, **geometry, **plain})
    if older:
        edit_json(tmp_path / "model/config.json", per_layer_config=..., **geometry)
    assert_converts_exactly(tmp_path / "model", reference_logits(model, IDS), tmp_path / "bundle")


@pytest.mark.parametrize(
    ("family", "changes", "phrase"),
    [
        ("gemma4", {"enable_moe_block": True}, "experts"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "both directions"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config.1.sliding_window"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_variants_that_are_not_built_are_refused(family, changes, phrase, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(family)[0], tmp_path / "variant")
    edit_json(folder / "config.json", **changes)
    assert_refused(run("convert", folder, "-o", tmp_path / "bundle"), phrase)
