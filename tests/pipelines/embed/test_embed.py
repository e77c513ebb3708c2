"""Tiny random models against sentence-transformers, through the saved bundle."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch

import coremill
from coremill.formats.manifest.storage import read_manifest
from coremill.runtime.runner import Hooks
from coremill.runtime.tokenizer import Tokenizer
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.architectures import mostly_slow
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.embedders import (
    LIMIT,
    TEXTS,
    assert_same_vectors,
    load_reference,
    lowest_cosine,
    save_bare,
    save_embedder,
)
from tests.support.servers import serving

pytestmark = pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")  # texts that are cut

DOWN = "encoder.layer.1.output.dense.weight"
FAMILIES = {
    "bert": {"dense": [(24, torch.nn.Tanh())]},
    "xlm-roberta": {"pooling": "cls", "normalize": False},
    "qwen3": {"pooling": "lasttoken"},
    "gemma3_text": {"dense": [(64, None), (48, None)], "include_prompt": False},
}
MORE = {name: {} for name in ("distilbert", "mpnet", "modernbert", "nomic_bert")}
MORE["embedding_gemma2_text"] = {"dense": [(24, None)]}
ALL = mostly_slow(FAMILIES | MORE, quick=FAMILIES)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For a family: its folder, its bundle, and sentence-transformers' model."""
    root, known = tmp_path_factory.mktemp("embedders"), {}

    def make(family):
        if family not in known:
            source, bundle = root / f"{family}-source", root / family
            reference = save_embedder(source, family, **(FAMILIES | MORE)[family])
            convert_plain(source, bundle, chunks=2 if family in ("qwen3", "xlm-roberta", *MORE) else None)
            known[family] = source, bundle, reference
        return known[family]

    return make


@pytest.fixture
def source(made, tmp_path):
    return shutil.copytree(made("bert")[0], tmp_path / "source")


@pytest.mark.parametrize("family", ALL)
def test_vectors_are_sentence_transformers_at_every_length(made, family):
    _, path, reference = made(family)
    bundle = coremill.load(path)
    assert {15, 16, 17, 32, 33, LIMIT} <= {len(bundle.encode(text, truncate=True)) for text in TEXTS}
    assert_same_vectors(bundle.embed(TEXTS, truncate=True), reference.encode(TEXTS))
    some = TEXTS[2::6]
    assert_same_vectors(
        bundle.embed(some, prompt_name="query", truncate=True), reference.encode(some, prompt_name="query")
    )
    assert_same_vectors(
        bundle.embed(some, prompt="so, ", truncate=True), reference.encode(some, prompt="so, ")
    )
    assert_same_vectors(
        coremill.load(path, "ane-sim").embed(some, truncate=True), reference.encode(some), 0.999
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL)
def test_verify_lint_and_coremltools_accept_it(made, family, tmp_path):
    _, path, _ = made(family)
    report = coremill.verify(path, engine="fp16")
    assert report.passed and report.prompt.passed and report.to_json()["cosine"] > 0.9999
    assert [layer.error < 0.01 for layer in report.stages[0].layers] == [True] * 3
    assert coremill.lint(path, strict=True).passed and read_manifest(path).pipeline == "embed"
    assert_apple_agrees_with_bundle(path, tmp_path)


@pytest.mark.parametrize("family", ALL)
def test_padding_leaves_no_trace(made, family):
    bundle = coremill.load(made(family)[1])
    clean, widths = bundle.embed("a cat"), []

    def spoil(plan, step, state):
        step.tokens.ids[step.valid :] = 30
        widths.append(step.width)

    assert np.array_equal(coremill.Embedder(bundle._runner.with_hooks(Hooks(spoil))).embed("a cat"), clean)
    assert widths == [16]


@pytest.mark.slow
def test_the_older_files_a_default_prompt_and_lowercasing_are_followed(made, tmp_path):
    source = shutil.copytree(made("xlm-roberta")[0], tmp_path / "source")
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    old = {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (source / "1_Pooling" / "config.json").write_text(json.dumps(old))
    edit_json(source / "config_sentence_transformers.json", default_prompt_name="document")
    bundle = coremill.load(convert_plain(source, tmp_path / "bundle").path)
    assert bundle.context == 20
    assert_same_vectors(bundle.embed(TEXTS[:12], truncate=True), load_reference(source).encode(TEXTS[:12]))
    assert coremill.verify(tmp_path / "bundle").passed


@pytest.mark.slow
def test_embeddinggemma_2_is_read_from_its_multimodal_release(made, tmp_path):
    source = shutil.copytree(made("embedding_gemma2_text")[0], tmp_path / "source")
    config = {
        "model_type": "embedding_gemma2",
        "text_config": json.loads((source / "config.json").read_text()),
    }
    (source / "config.json").write_text(json.dumps(config))
    tower = {"vision_tower.patch_embedder.input_proj.weight": torch.ones(2, 2)}
    edit_tensors(source, lambda tensors: {f"language_model.{name}": t for name, t in tensors.items()} | tower)
    edit_json(source / "sentence_bert_config.json", modality_config={"message": {"method": "forward"}})
    bundle = coremill.load(coremill.convert(source, tmp_path / "bundle").path, "fp16")
    expected = made("embedding_gemma2_text")[2].encode(TEXTS[::4])
    assert_same_vectors(bundle.embed(TEXTS[::4], truncate=True), expected, 0.9999)
    assert coremill.verify(tmp_path / "bundle").passed


def test_a_bare_encoder_needs_its_pooling_named(tmp_path):
    source = save_bare(tmp_path / "source", "bert")
    expected = load_reference(source).encode(TEXTS[::5])
    edit_tensors(
        source,
        lambda tensors: {
            f"bert.{name}".replace("LayerNorm.weight", "LayerNorm.gamma"): tensor
            for name, tensor in tensors.items()
            if "pooler" not in name
        },
    )
    assert_refused(run("convert", source, "-o", tmp_path / "b"), "--pooling", "mean, first or last")
    assert run("convert", source, "-o", tmp_path / "b", "--pooling", "mean").status == 0
    assert_same_vectors(coremill.load(tmp_path / "b").embed(TEXTS[::5]), expected)
    assert coremill.verify(tmp_path / "b").passed


def test_any_decoder_embeds_when_asked_and_a_text_of_no_tokens_gives_zeros(tiny_llama, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "b", layout="embedding", pooling="last", context=24)
    bundle = coremill.load(tmp_path / "b")
    with torch.no_grad():
        expected = tiny_llama[1].model(torch.tensor([bundle.encode("Hello")])).last_hidden_state[:, -1]
    assert_same_vectors(bundle.embed("Hello"), expected.numpy())
    assert not bundle.embed("", normalize=True).any() and coremill.verify(tmp_path / "b").passed


@pytest.mark.parametrize(
    ("file", "changes", "phrase"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "'max'"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]}, "mean and cls"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Softsign"}, "Softsign"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"out_features": 5}, "linear.weight has shape"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"message": {"method": "forward"}}},
            "chat template",
        ),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "absent"),
    ],
)
def test_what_is_not_built_is_refused_by_name(source, tmp_path, file, changes, phrase):
    edit_json(source / file, **changes)
    assert_refused(run("convert", source, "-o", tmp_path / "b"), phrase)


@pytest.mark.parametrize(
    ("index", "changes", "phrase"),
    [
        (2, {"type": "sentence_transformers.models.LSTM"}, "sentence_transformers.models.LSTM"),
        (2, {"type": "custom.Dense"}, "custom.Dense"),
        (1, {"type": "sentence_transformers.models.Normalize"}, "Transformer, Normalize, Dense"),
        (2, {"path": "../elsewhere"}, "elsewhere"),
        (0, {"path": "0_Transformer"}, "Save it again"),
    ],
)
def test_an_unknown_module_is_refused_by_name(source, tmp_path, index, changes, phrase):
    listed = json.loads((source / "modules.json").read_text())
    listed[index] |= changes
    (source / "modules.json").write_text(json.dumps(listed))
    assert_refused(run("convert", source, "-o", tmp_path / "b"), phrase)


def test_options_that_do_not_fit_the_model_are_refused(source, tmp_path):
    def convert(*options):
        return run("convert", source, "-o", tmp_path / "b", *options)

    assert_refused(convert("--context", 49), "3 to 48 tokens")
    assert_refused(convert("--pooling", "first"), "made for 'mean'")
    assert_refused(convert("--layout", "anemll"), "only embeds")
    assert "reads 40 tokens" in convert("--context", 16, "--dry-run").err
    (source / "tokenizer.json").unlink()
    assert_refused(convert(), "AutoTokenizer")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lut": 6, "calibrate": True}, {"int8": True, "embedding_bits": 8}])
def test_compression_is_told_apart_from_the_graph(made, tmp_path, options):
    source, _, reference = made("bert")
    convert_plain(source, tmp_path / "b", **options)
    assert (
        0.99 < lowest_cosine(coremill.load(tmp_path / "b").embed(TEXTS), reference.encode(TEXTS)) < 0.999999
    )
    finished = run("verify", tmp_path / "b", "--report", tmp_path / "a.html")
    assert finished.status == 0 and "lose? The lowest cosine with the source is 0.99" in finished.out
    assert "lowest cosine" in (tmp_path / "a.html").read_text("utf-8")
    assert_refused(run("verify", tmp_path / "b", "--max-kl", 1), "logits")


@pytest.mark.slow
def test_verify_fails_another_pooling_a_changed_layer_and_another_tokenizer(made, source):
    def verify():
        return coremill.verify(made("bert")[1], against=source)

    edit_json(source / "tokenizer_config.json", do_lower_case=False)
    assert (verify().prompt.passed, verify().graph_is_right) == (False, True)
    edit_json(source / "1_Pooling" / "config.json", pooling_mode="cls")
    assert verify().graph_is_right is False
    edit_tensors(source, lambda tensors: tensors | {DOWN: tensors[DOWN] / 2})
    assert verify().first_departing_layer == 1


@pytest.mark.slow
def test_an_overflow_is_an_error_and_range_fitting_cures_it(source, tmp_path):
    edit_tensors(source, lambda tensors: tensors | {DOWN: tensors[DOWN] * 60000})
    convert_plain(source, tmp_path / "plain")
    with pytest.raises(coremill.CoremillError, match="fit_range=True"):
        coremill.load(tmp_path / "plain", "fp16").embed(TEXTS)
    fitted = coremill.load(convert_plain(source, tmp_path / "fitted", fit_range=True).path, "fp16")
    assert_same_vectors(fitted.embed(TEXTS[:12]), load_reference(source).encode(TEXTS[:12]), 0.999)


@pytest.mark.slow
def test_doctor_compares_each_lengths_vector(made, linux):
    found = run("doctor", made("bert")[1], "--json").json
    trial = found["checkups"][0]["trials"][-1]
    assert found["passed"] and 0 < trial["error"] < trial["tolerance"]


@pytest.mark.slow
def test_doctor_names_the_compute_unit_whose_vectors_are_wrong(made, mac):
    mac.set(faults={"cpu-and-ne": "noise"})
    finished = run("doctor", made("bert")[1])
    assert (
        finished.status == 1 and "**cpu-and-ne**: Its vectors are not the portable engine's" in finished.out
    )
    assert "Recommended: --compute-units cpu-" in finished.out and finished.out.count("FAILED") == 2


def test_a_huge_text_is_not_tokenized_whole(made, monkeypatch):
    _, path, reference = made("bert")
    bundle, sizes, encode = coremill.load(path), [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    for text in ("word " * 200_001, [1] * 1_000_001):
        with pytest.raises(coremill.ContextFullError, match="limit is 1,000,000"):
            bundle.embed([text])
    vectors = bundle.embed(["a" * 38, "word " * 1_000_000, " " * 40_000 + "word " * 20], truncate=True)
    assert max(sizes) < 50_000
    assert_same_vectors(vectors[1:], reference.encode(["word " * 20] * 2))


@pytest.mark.parametrize("prompt", ["", "so,"])
def test_a_long_text_counts_whole_in_windows_weighted_by_their_tokens(made, prompt):
    _, path, reference = made("bert")
    bundle, text = coremill.load(path), " ".join(np.random.default_rng(0).choice(list("abcdefg"), 90))
    step, words = LIMIT - len(reference.tokenizer(prompt).input_ids), text.split()  # each word is a token
    windows = [words[start : start + step] for start in range(0, len(words), step)]
    unscaled = type(reference)(modules=[each for each in reference if type(each).__name__ != "Normalize"])
    expected = np.average(
        unscaled.encode(list(map(" ".join, windows)), prompt=prompt), 0, list(map(len, windows))
    )
    assert_same_vectors(bundle.embed(text, prompt=prompt, normalize=False), expected[None])
    assert np.array_equal(bundle.embed([bundle.encode(text)]), bundle.embed(text))


def test_dimensions_ids_threads_and_progress(made):
    _, path, reference = made("qwen3")
    bundle, seen = coremill.load(path), []
    with ThreadPoolExecutor(4) as pool:
        together = np.concatenate(list(pool.map(bundle.embed, TEXTS[:8])))
    with coremill.on_progress(lambda *state: seen.append(state)):
        assert np.array_equal(bundle.embed(iter(TEXTS[:8])), together)
    assert seen[-1] == ("Embedding", 8, 8) and bundle.embed([]).shape == (0, 48)
    assert np.array_equal(bundle.embed([bundle.encode(TEXTS[4])])[0], together[4])
    expected = reference.encode(TEXTS[:8], truncate_dim=10, normalize_embeddings=True)
    assert_same_vectors(bundle.embed(TEXTS[:8], dimensions=10), expected)


@pytest.mark.parametrize(
    ("texts", "options", "phrase"),
    [
        (None, {}, "a list of texts"),
        (b"bytes", {}, "a list of texts"),
        (["a", None], {}, "item 1"),
        (["a", "\ud800"], {}, "Text 2: .*Unicode"),
        ([[9906, 1917]], {}, "not from this model's tokenizer"),
        ("a", {"dimensions": 25}, "from 1 to 24"),
        ("a", {"prompt_name": "passage"}, "Choose from: .*query"),
        ("a", {"prompt_name": "query", "prompt": "b"}, "not both"),
        ("a", {"normalize": "no"}, "True or False"),
    ],
)
def test_bad_input_is_refused(made, texts, options, phrase):
    with pytest.raises(coremill.CoremillError, match=phrase):
        coremill.load(made("bert")[1]).embed(texts, **options)


def test_each_bundle_refuses_the_others_task(made, tiny_bundle):
    assert_refused(run("embed", tiny_bundle, "a"), "cannot embed texts")
    assert_refused(run("generate", made("bert")[1], "--prompt", "a"), "cannot continue a text")


def test_the_command_gives_a_row_for_each_line(made, tmp_path):
    path, texts = made("qwen3")[1], ["one", "", "twø\u2028three"]
    expected, lines = coremill.load(path).embed(texts), tmp_path / "lines.txt"
    lines.write_bytes(("\r\n".join(texts) + "\r\n").encode("utf-16"))
    for name in ("v.npy", "v.json"):
        assert run("embed", path, "--file", lines, "-o", tmp_path / name).out == ""
    for found in (
        np.load(tmp_path / "v.npy"),
        json.loads((tmp_path / "v.json").read_text()),
        run("embed", path, *texts, "--json").json,
        list(map(json.loads, run("embed", path, "--file", "-", stdin="\n".join(texts)).out.splitlines())),
    ):
        assert np.array_equal(np.array(found, np.float32), expected)
    assert run("embed", path, "b" * 39 + "cc", "--truncate").out == run("embed", path, "b" * 39).out
    assert_refused(run("embed", path, "a", "\ud800", "-o", tmp_path / "v.npy"), "Text 2")
    assert np.array_equal(np.load(tmp_path / "v.npy"), expected)
    assert_refused(run("embed", path), "--file")
    assert_refused(run("embed", path, "a", "-o", tmp_path / "v.txt"), ".npy")


@pytest.mark.slow
def test_openais_client_gets_vectors(made, tiny_bundle):
    _, path, reference = made("bert")
    texts = ["a cat", "", "two dogs"]
    with serving(path, tiny_bundle) as (url, _):
        create = openai.OpenAI(base_url=url, api_key="unused", max_retries=0).embeddings.create
        for options in ({}, {"encoding_format": "float"}):
            reply = create(model="bert", input=texts, **options)
            vectors = np.array([each.embedding for each in reply.data], np.float32)
            assert_same_vectors(vectors, reference.encode(texts))
            assert reply.usage.total_tokens == sum(map(len, reference.tokenizer(texts)["input_ids"]))
        (short,) = create(
            model="bert",
            input="a",
            dimensions=8,
            encoding_format="base64",
            extra_body={"prompt_name": "query"},
        ).data
        expected = reference.encode(["a"], prompt_name="query", truncate_dim=8, normalize_embeddings=True)
        assert_same_vectors(np.frombuffer(base64.b64decode(short.embedding), "<f4")[None], expected)
        ids = reference.tokenizer("a cat")["input_ids"]
        assert create(model="bert", input=ids).data[0].embedding == vectors[0].tolist()
        for request, field in (
            ({"dimensions": 99}, "dimensions"),
            ({"input": []}, "input"),
            ({"input": ["a"] * 2049}, "input"),
            ({"input": [[9906, 1917]]}, "input"),
            ({"model": tiny_bundle.name}, "model"),
        ):
            with pytest.raises(openai.BadRequestError) as caught:
                create(**{"model": "bert", "input": "a"} | request)
            assert caught.value.param == field


@pytest.mark.slow
def test_the_default_bundle_is_ready_to_ship_and_a_compressed_one_says_its_loss(source, tmp_path):
    assert_ready_to_ship(source, tmp_path / "bundle", bits=16)
    fine, coarse = (coremill.convert(source, tmp_path / str(bits), lut=bits).loss for bits in (8, 3))
    assert fine.kl is None and 0.5 < coarse.cosine < fine.cosine <= 1
