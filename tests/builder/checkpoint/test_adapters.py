"""`--adapter`, against peft and against arithmetic by hand."""

import copy
import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import coremill
from coremill.builder.checkpoint.adapter import locate_adapter
from coremill.builder.reading import locate_checkpoint, open_checkpoint
from coremill.bundle import open_runner
from coremill.checks.verification.reference.adapter_weights import merge_adapter
from coremill.checks.verification.reference.quirks import Quirks
from coremill.formats.templates.normal_form import normalised
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    edit_json,
    random_ids,
    reference_logits,
    save_tiny,
    save_tokenizer,
)
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close, worst_error
from tests.support.speech import AUDIO_ID, clip, original_name, reference_features

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied and saved embeddings

IDS = random_ids(12)
ADAPTERS = {
    "patterns": (
        "llama",
        {},
        {
            "target_modules": "all-linear",
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"layers\.1\..*up_proj": 20},
        },
    ),
    "whole-modules": (
        "qwen2",
        {},
        {
            "target_modules": ["q_proj"],
            "modules_to_save": ["lm_head", "norm"],
            "bias": "lora_only",
            "use_rslora": True,
        },
    ),
    "embedding-and-head": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "fused-projections": ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "tied-with-saved-embedding": (
        "llama",
        {"tie_word_embeddings": True},
        {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]},
    ),
    "tied-with-saved-head": (
        "llama",
        {"tie_word_embeddings": True},
        {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]},
    ),
}


def save_adapter(model, folder, **settings):
    """Returns what peft makes of merging it."""
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder)
    return wrapped.merge_and_unload().eval()


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_merge_matches_peft(case, tmp_path):
    model_type, model_settings, settings = ADAPTERS[case]
    model = save_tiny(tmp_path / "base", model_type, **model_settings)
    expected = reference_logits(save_adapter(model, tmp_path / "lora", **settings), IDS)
    assert worst_error(reference_logits(model, IDS), expected) > 0.1
    options = ["--adapter", tmp_path / "lora", "--precision", "fp32", "--cache", "io", "--context", 32]
    assert run("convert", tmp_path / "base", "-o", tmp_path / "out", *options).status == 0
    assert_close(coremill.load(tmp_path / "out", "portable").logits(IDS), expected, 1e-4)
    merge_adapter(model, tmp_path / "lora", Quirks())
    assert_close(reference_logits(model, IDS), expected, 1e-4)


@pytest.mark.slow
def test_an_encoder_adapter_in_mega_asrs_names_fits_both_checkpoint_layouts(asr, original_asr, tmp_path):
    targets = ["q_proj", "down_proj", "fc1", "conv2d2", "conv_out", "linear_2"]
    merged, lora = save_adapter(asr[1], tmp_path / "lora", target_modules=targets), tmp_path / "lora"

    def renamed(key):
        name = original_name(key.removeprefix("base_model.model."))
        return "base_model.model." + name.replace("thinker.model.layers.0", "thinker.layers.0")

    edit_adapter(lora, lambda tensors: {renamed(key): tensor for key, tensor in tensors.items()})
    ids = [5, *[AUDIO_ID] * 13, 6]
    expected = reference_logits(merged, ids, **reference_features(clip(1)))
    for folder in (asr[0], original_asr):
        convert_plain(folder, tmp_path / "out", adapter=lora, context=64, fit_range=False, force=True)
        assert_close(coremill.load(tmp_path / "out").logits(ids, audio=clip(1)), expected)
    assert coremill.verify(tmp_path / "out", audio=clip(1)).passed
    convert_plain(original_asr, tmp_path / "plain", context=64, fit_range=False)
    assert not coremill.verify(tmp_path / "plain", audio=clip(1), adapter=lora).passed


@pytest.mark.parametrize("transposed", [False, True])
def test_the_block_file_matches_a_case_worked_by_hand(tiny_llama, transposed, tmp_path):
    blocked, plain = "thinker.layers.0.self_attn.q_proj", "thinker.model.layers.0.self_attn.q_proj"
    a, b = torch.zeros(3, 48), torch.zeros(48, 3)
    a[:, 0], a[:, 1], b[0], b[2] = torch.tensor([[1.0, 2, 3], [0, 1, -1], [4, 5, 6], [1, 0, 2]])
    factors = {
        f"{blocked}.lora_A": a,
        f"{blocked}.lora_B": b,
        f"{plain}.lora_A": a[:1],
        f"{plain}.lora_B": b[:, :1],
    }
    tensors = {
        f"base_model.model.{key}.weight": factor.clone().contiguous() for key, factor in factors.items()
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    blocks = [{"start": 0, "end": 2, "rank": 2, "alpha": 1}, {"start": 2, "end": 3, "rank": 1, "alpha": 3}]
    (tmp_path / "mega_lora_blocks.json").write_text(json.dumps({blocked: blocks}))
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"r": 1, "lora_alpha": 10, "fan_in_fan_out": transposed})
    )

    delta = np.zeros((48, 48))  # the first block times 1/2, the second times 3, and the other name times 10
    delta[0, :2] = (4 + 10) / 2 + 18 * 3 + 4 * 10, 5 / 2 - 6 * 3
    delta[2, :2] = 1 / 2 + 6 * 3 + 1 * 10, -2 * 3
    model = copy.deepcopy(tiny_llama[1])
    query = model.model.layers[0].self_attn.q_proj
    expected = query.weight.detach().numpy() + (delta.T if transposed else delta)
    weights = open_checkpoint(*locate_checkpoint(tiny_llama[0], None), locate_adapter(tmp_path)).weights
    ours = weights.peek("layers.0.self_attn.q_proj.weight")
    np.testing.assert_allclose(np.vstack([ours.read_rows(0, 2), ours.read_rows(2, 48)]), expected, atol=1e-5)
    merge_adapter(model, tmp_path, Quirks())
    np.testing.assert_allclose(query.weight.detach(), expected, atol=1e-5)


def test_what_cannot_be_merged_is_refused_by_name(tiny_llama, tmp_path):
    save_adapter(tiny_llama[1], tmp_path / "good", target_modules=["q_proj"])
    first = "base_model.model.model.layers.0.self_attn.q_proj"

    def refused(change, *phrases):
        shutil.rmtree(tmp_path / "lora", ignore_errors=True)
        change(shutil.copytree(tmp_path / "good", tmp_path / "lora"))
        assert_refused(
            run("convert", tiny_llama[0], "-o", tmp_path / "out", "--adapter", tmp_path / "lora"), *phrases
        )

    def tensors(change):
        return lambda folder: edit_adapter(folder, change)

    def blocks(listed):
        return lambda folder: (folder / "mega_lora_blocks.json").write_text(json.dumps(listed))

    refused(
        tensors(lambda t: {k.replace("layers.2", "layers.9"): v for k, v in t.items()}),
        "layers.9",
        "matches nothing",
    )
    refused(
        tensors(lambda t: {**t, "base_model.model.score.weight": torch.ones(2, 48)}),
        "score",
        "matches nothing",
    )
    refused(
        tensors(lambda t: {**t, "base_model.model.lm_head.weight": torch.ones(280, 48)}),
        "[280, 48]",
        "[277, 48]",
    )
    refused(tensors(lambda t: {**t, f"{first}.lora_A.weight": torch.ones(4, 40)}), "does not fit")
    refused(tensors(lambda t: {k: v for k, v in t.items() if k != f"{first}.lora_B.weight"}), "other factor")
    refused(lambda folder: edit_json(folder / "adapter_config.json", use_dora=True), "DoRA")
    refused(lambda folder: edit_json(folder / "adapter_config.json", peft_type="IA3"), "IA3")
    refused(lambda folder: edit_json(folder / "adapter_config.json", r=8), "r is 8", "rank 4")
    refused(lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model")
    refused(blocks({"thinker.layers.7.mlp": []}), "thinker.layers.7.mlp")
    refused(blocks({first: [{"start": 0, "end": 5}]}), "end is 5")
    assert_refused(run("convert", tmp_path / "good", "-o", tmp_path / "out"), "PEFT adapter", "--adapter")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_of_mlx_lm_gives_what_it_fuses(tmp_path, tied):
    mx, mlx_lm = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm")
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    base, lora = tmp_path / "base", tmp_path / "lora"
    model, student = save_tiny(base, tie_word_embeddings=tied), mlx_lm.load(str(base))[0]
    keys = ["self_attn.v_proj", "mlp.down_proj", "model.embed_tokens"]
    settings = {"num_layers": 2, "lora_parameters": {"rank": 4, "scale": 2.5, "dropout": 0.0, "keys": keys}}
    student.freeze()
    linear_to_lora_layers(student, *settings.values())
    mx.random.seed(0)
    trained = {
        name: mx.random.normal(each.shape) / 8 for name, each in tree_flatten(student.trainable_parameters())
    }
    lora.mkdir()
    mx.save_safetensors(str(lora / "adapters.safetensors"), trained)
    (lora / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "lora", **settings}))
    fuse = ["--model", base, "--adapter-path", lora, "--save-path", tmp_path / "fused"]
    subprocess.run([sys.executable, "-m", "mlx_lm", "fuse", *fuse], check=True, capture_output=True)
    fused = copy.deepcopy(model)
    fused.load_state_dict(load_file(tmp_path / "fused/model.safetensors"), strict=not tied)
    expected = reference_logits(fused, IDS)
    assert len(trained) == 10 and worst_error(reference_logits(model, IDS), expected) > 0.1
    convert_plain(base, tmp_path / "out", adapter=lora, precision="fp32", cache="io", context=32)
    assert_close(coremill.load(tmp_path / "out", "portable").logits(IDS), expected, 1e-4)
    assert coremill.verify(tmp_path / "out", engine="portable").passed
    edit_json(lora / "adapter_config.json", fine_tune_type="dora")
    assert_refused(run("convert", base, "--adapter", lora, "-o", tmp_path / "other"), "mlx_lm.fuse")


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}<done>"])
def test_an_adapters_own_tokenizer_template_and_end_token_are_used(tiny_llama, tmp_path, template):
    save_adapter(tiny_llama[1], tmp_path / "lora", target_modules=["q_proj"])
    tokenizer = save_tokenizer(tmp_path / "lora", chat_template=template)
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(tmp_path / "lora")
    convert_plain(tiny_llama[0], tmp_path / "out", adapter=tmp_path / "lora", context=48)
    runner = open_runner(tmp_path / "out")
    assert runner.manifest.text.end_ids == (2, tokenizer.eos_token_id)
    assert runner.manifest.text.chat_template == normalised(template or CHAT_TEMPLATE)
    assert runner.tokenizer.has_token[tokenizer.eos_token_id]
    assert coremill.verify(tmp_path / "out", engine="portable").passed
