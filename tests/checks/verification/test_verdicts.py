"""Passed, failed and not judged: a wrong graph is told apart from what compression and rounding lose."""

import shutil

import pytest
import torch

import coremill
from tests.checks.verification.test_page import Page
from tests.formats.test_integrity import HEAD, flip_a_bit
from tests.support.checkpoints import SPECIAL_TOKENS, edit_json, edit_tensors, save_tiny, save_tokenizer
from tests.support.commands import run
from tests.support.converting import convert_plain

pytestmark = pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")  # 4 bits with no calibration


def publish(source, folder, **options):
    """In ANEMLL's layout, with no record of ours."""
    convert_plain(source, folder, layout="anemll", context=48, batch=8, **options)
    (folder / "coremill.json").unlink()
    return folder


@pytest.fixture(scope="module")
def palettized(tiny_llama, tmp_path_factory):
    """By coremltools, as other tools do it: every matrix, with the head in pieces."""
    from coremltools.models import MLModel
    from coremltools.optimize import coreml

    path = tmp_path_factory.mktemp("palettized")
    convert_plain(tiny_llama[0], path / "bundle", layout="embeds", context=48)
    model = MLModel(str(next(path.glob("bundle/*.mlpackage"))), skip_model_load=True)
    config = coreml.OpPalettizerConfig("uniform", 4, enable_per_channel_scale=True, weight_threshold=1000)
    config = coreml.OptimizationConfig(op_type_configs={"conv": config})
    coreml.palettize_weights(model, config).save(str(path / "lut4.mlpackage"))
    return path / "lut4.mlpackage"


@pytest.mark.slow
def test_another_tools_palettes_are_held_to_the_strict_limit(palettized, tiny_llama):
    report = coremill.verify(palettized, against=tiny_llama[0], engine="portable")
    assert (report.verdict, report.graph_is_right) == ("passed", True)
    assert report.stages[0].headline.worst < 0.003 and report.loss.headline.worst > 0.1


@pytest.mark.slow
def test_a_wrong_graph_does_not_hide_behind_compression(palettized, llama_folder):
    edit_json(llama_folder / "config.json", rope_parameters={"rope_theta": 20000.0})
    finished = run("verify", palettized, "--against", llama_folder, "--engine=portable")
    assert finished.status == 1 and "Is the graph right? No." in finished.out


@pytest.mark.slow
def test_weights_that_match_nothing_are_not_judged(palettized, tmp_path):
    save_tiny(tmp_path, seed=1)
    finished = run("verify", palettized, "--against", tmp_path, "--engine=portable", "--max-kl=99")
    assert finished.status == 3 and "NOT JUDGED" in finished.out and "nearest matrix" in finished.out
    report = run(
        "verify", palettized, "--against", tmp_path, "--engine=portable", "--max-kl=0.1", "--json"
    ).json
    assert (report["passed"], report["verdict"], report["graph_is_right"]) == (False, "failed", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("phi3", {"lut": 4, "head_lut": 6}),
        ("llama", {"lut": 6, "embedding_bits": 8}),
        ("qwen3", {"int8": True}),
    ],
)
def test_fused_tied_and_scaled_weights_are_matched(model_type, options, tmp_path):
    save_tiny(tmp_path / "source", model_type, tie_word_embeddings=model_type == "llama")
    bundle = publish(tmp_path / "source", tmp_path / "bundle", **options)
    report = coremill.verify(bundle, against=tmp_path / "source", engine="portable")
    assert report.passed and report.stages[0].headline.worst < 0.003 and report.loss


@pytest.mark.slow
def test_the_terminal_and_the_page_give_two_answers(tiny_llama, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "bundle", context=48, lut=4)
    finished = run("verify", tmp_path / "bundle", "--engine=portable", "--report", tmp_path / "a.html")
    loss = coremill.verify(tmp_path / "bundle", engine="portable").loss.headline
    for text in (finished.out, Page(tmp_path / "a.html").text):
        words = " ".join(text.split())
        assert "Is the graph right? Yes." in words and "not judged unless you set --max-kl" in words
        assert f"lose? Perplexity goes from {loss.reference_perplexity:.4g} to {loss.perplexity:.4g}" in words
    assert 'class="good">Passed' not in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.slow
def test_a_model_that_is_sensitive_to_stored_rounding_has_a_right_graph(llama_folder, tmp_path):
    def sharpen(tensors):
        torch.manual_seed(0)
        for name, tensor in tensors.items():
            tensor *= (4 if "q_proj" in name or "k_proj" in name else 1) + torch.randn_like(tensor) / 100

    edit_tensors(llama_folder, sharpen)
    convert_plain(llama_folder, tmp_path / "bundle", context=48)
    report = coremill.verify(tmp_path / "bundle", engine="portable")
    assert report.passed and report.loss.headline.worst > 0.02
    edit_json(llama_folder / "config.json", rope_parameters={"rope_theta": 10100.0})
    assert coremill.verify(tmp_path / "bundle", engine="portable").graph_is_right is False


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"chat_template": "<|im_start|>{{ messages[0].content }}"},
        {"special_tokens": [*SPECIAL_TOKENS, "<x>"]},
    ],
)
def test_a_template_or_a_tokenizer_that_is_not_the_sources_fails(tiny_bundle, llama_folder, change):
    assert coremill.verify(tiny_bundle, against=llama_folder, engine="portable").prompt.passed
    save_tokenizer(llama_folder, **change)
    finished = run("verify", tiny_bundle, "--against", llama_folder, "--engine=portable")
    assert finished.status == 1 and "Is the graph right? Yes." in finished.out
    assert "a chat prompt depart at position 1" in finished.out


@pytest.mark.slow
def test_a_bit_that_the_figures_cannot_show_fails_by_its_hash(tiny_llama, tiny_bundle, tmp_path):
    flip_a_bit(shutil.copytree(tiny_bundle, tmp_path / "bundle") / HEAD)
    # A copy finds its source by its weights, which other tests convert from folders that they then change.
    report = coremill.verify(tmp_path / "bundle", against=tiny_llama[0], engine="portable")
    assert (report.verdict, report.graph_is_right) == ("failed", True) and HEAD in report.damaged_files[0]
