"""How checkpoints' names, heads and geometry vary."""

import warnings

import pytest
import torch

import coremill
from coremill import CoremillWarning
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, save_tiny
from tests.support.converting import convert_plain

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model.", "thinker.model."])
def test_any_prefix_names_the_same_tensors(llama_folder, matches, prefix):
    edit_tensors(llama_folder, lambda all: {name.replace("model.", prefix): t for name, t in all.items()})
    matches(llama_folder)


def test_known_extras_are_skipped_and_others_refused(llama_folder, matches, refuses):
    known = {"mtp.fc.weight": torch.ones(2), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    edit_tensors(llama_folder, lambda tensors: tensors | known)
    matches(llama_folder)
    edit_tensors(
        llama_folder, lambda tensors: tensors | {"model.layers.0.self_attn.q_proj.bias": torch.ones(48)}
    )
    refuses(llama_folder, "q_proj.bias", "does not explain")


def test_a_missing_tensor_is_named(llama_folder, refuses):
    edit_tensors(
        llama_folder, lambda all: {name: t for name, t in all.items() if "1.mlp.up_proj" not in name}
    )
    refuses(llama_folder, "layers.1.mlp.up_proj.weight")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"intermediate_size": 81}, "has shape [80, 48]"),
        ({"num_hidden_layers": 2}, "layers.2"),
        ({"num_hidden_layers": 10**6}, "limit is 1024"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"hidden_size": "48"}, "hidden_size must be a whole number"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_a_config_that_disagrees_or_asks_too_much_is_refused(llama_folder, refuses, changes, phrase):
    edit_json(llama_folder / "config.json", **changes)
    refuses(llama_folder, phrase)


@pytest.mark.slow
def test_a_tied_head_may_be_absent_or_equal(tmp_path, matches):
    model = save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    with warnings.catch_warnings(action="error", category=CoremillWarning):
        matches(tmp_path / "tied", model)
        absent = convert_plain(tmp_path / "tied", tmp_path / "x", dry_run=True).sizes
        edit_tensors(
            tmp_path / "tied", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}
        )
        matches(tmp_path / "tied", model)
    assert convert_plain(tmp_path / "tied", tmp_path / "x", dry_run=True).sizes == absent


def test_a_different_stored_head_wins_over_the_tied_flag(llama_folder, matches, tmp_path):
    edit_json(llama_folder / "config.json", tie_word_embeddings=True)
    with pytest.warns(CoremillWarning, match="different head"):
        matches(llama_folder)
    assert coremill.verify(tmp_path / "bundle").passed


def test_an_untied_model_with_no_head_is_refused(llama_folder, refuses):
    edit_tensors(llama_folder, lambda all: {name: t for name, t in all.items() if name != "lm_head.weight"})
    refuses(llama_folder, "no lm_head.weight", "tie_word_embeddings")


def test_the_tensor_decides_the_vocabulary_and_the_last_id_works(tmp_path, matches):
    model = save_tiny(tmp_path / "large", vocab_size=65539, hidden_size=16, num_hidden_layers=1)
    edit_json(tmp_path / "large" / "config.json", vocab_size=65000)
    matches(tmp_path / "large", model, [65538, 65536, 7])


def test_a_stated_head_width_wins_even_when_the_heads_do_not_divide(tmp_path, matches):
    model = save_tiny(tmp_path / "odd", "qwen3", hidden_size=50, head_dim=24)
    matches(tmp_path / "odd", model)


def test_missing_geometry_takes_the_familys_defaults(tmp_path, matches):
    model = save_tiny(tmp_path / "old", num_key_value_heads=4)
    edit_json(tmp_path / "old" / "config.json", num_key_value_heads=..., head_dim=None, attention_bias=...)
    matches(tmp_path / "old", model)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_both_spellings_of_the_rotary_settings_agree(tmp_path, matches, key):
    model = save_tiny(
        tmp_path / "model", rope_parameters={"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}
    )
    matches(tmp_path / "model", model, random_ids(300))
    older = {"rope_parameters": ..., "rope_theta": 5e4, "rope_scaling": {key: "llama3", **LLAMA3}}
    edit_json(tmp_path / "model" / "config.json", **older)
    matches(tmp_path / "model", model, random_ids(300))
