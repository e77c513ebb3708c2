"""Tiny random rerankers and classifiers against sentence-transformers and transformers, through the saved bundle."""

import json
import shutil
from functools import cache

import httpx2
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

import coremill
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.architectures import mostly_slow
from tests.support.checkpoints import CHAT_TEMPLATE, edit_json, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.embedders import LIMIT, TEXTS, save_answerer, save_answering_reranker, save_classifier
from tests.support.servers import serving

FAMILIES = ("bert", "xlm-roberta", "distilbert", "mpnet", "modernbert", "nomic_bert", "qwen3", "yes-or-no")
LABELS = ("sad", "glad", "så så")
LETTERS = np.random.default_rng(0).choice(list("abcdefg"), 90).tolist()  # each is one of BERT's tokens
SOME = TEXTS[:9] + TEXTS[9::8]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For a family and its labels: its folder, its bundle, and sentence-transformers' model."""

    @cache
    def make(family, labels=("LABEL_0",), **settings):
        root = tmp_path_factory.mktemp(family)
        if family == "yes-or-no":
            reference = save_answering_reranker(root / "source")
        else:
            reference = save_classifier(root / "source", family, labels, **settings)
        return root / "source", convert_plain(root / "source", root / family, chunks=2).path, reference

    return make


def assert_same_scores(ours, expected):
    assert ours.dtype == np.float32 and np.ptp(expected) > 0.005
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, quick=["bert"]))
def test_scores_are_sentence_transformers_however_a_pair_is_cut(made, family):
    _, path, reference = made(family)
    bundle = coremill.load(path)
    asked = (("who?", None), ("a", "so, "), (TEXTS[-22], None), (TEXTS[-1], None))
    expected = [
        reference.predict([(q, each) for each in SOME], prompt=prompt, batch_size=1) for q, prompt in asked
    ]
    ours = [bundle.rerank(query, SOME, prompt=prompt, truncate=True) for query, prompt in asked]
    assert_same_scores(np.array(ours), np.array(expected))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_verify_lint_and_coremltools_accept_a_reranker(made, family, tmp_path):
    _, path, _ = made(family)
    report = coremill.verify(path, engine="fp16")
    assert report.passed and [layer.error < 0.01 for layer in report.stages[0].layers] == [True] * 3
    assert coremill.lint(path, strict=True).passed
    assert_apple_agrees_with_bundle(path, tmp_path)


@pytest.mark.slow
def test_a_default_bundle_is_ready_to_ship_and_verify_fails_another_model(made, tmp_path):
    source, path, _ = made("bert", LABELS)
    assert_ready_to_ship(source, tmp_path / "bundle", bits=16)
    assert coremill.verify(coremill.convert(source, tmp_path / "small", bits=6).path).graph_is_right
    save_classifier(tmp_path / "other", "bert", LABELS, seed=1)
    assert coremill.verify(path, against=tmp_path / "other").graph_is_right is False


def test_a_long_document_gets_the_best_score_of_windows_that_overlap(made):
    _, path, reference = made("bert")
    size = LIMIT - len(reference.tokenizer("q", "x").input_ids) + 1
    windows = [" ".join(LETTERS[start : start + size]) for start in (0, 27, len(LETTERS) - size)]
    expected = reference.predict([("q", window) for window in windows])
    bundle = coremill.load(path)
    assert bundle.rerank("q", " ".join(LETTERS)) == pytest.approx([expected.max()], abs=1e-3)
    assert bundle.count_tokens("q", " ".join(LETTERS)) == 3 * LIMIT and expected.argmax() > 0


@pytest.mark.slow
@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_probabilities_are_transformers_and_a_long_text_counts_whole(made, problem):
    source, path, _ = made("distilbert", LABELS, problem_type=problem)
    pipeline, bundle = (
        transformers.pipeline("text-classification", str(source), top_k=None),
        coremill.load(path),
    )

    def expected(texts):
        found = ({each["label"]: each["score"] for each in row} for row in pipeline(texts, truncation=True))
        return np.array([[row[label] for label in LABELS] for row in found])

    def ours(texts, **options):
        return np.array(
            [[row[label] for label in LABELS] for row in bundle.classify(texts, **options)], np.float32
        )

    assert_same_scores(ours(SOME, truncate=True), expected(SOME))
    size, is_detector = LIMIT - 2, problem == "multi_label_classification"
    windows = [LETTERS[start : start + size] for start in ((0, 29, 52) if is_detector else (0, 38, 76))]
    each = expected(list(map(" ".join, windows)))
    whole = each.max(axis=0) if is_detector else np.average(each, 0, list(map(len, windows)))
    assert_same_scores(ours(" ".join(LETTERS))[0], whole)


@pytest.mark.slow
def test_a_qwen3_reranker_with_a_chat_models_template_gets_the_prompt_of_its_card(tmp_path):
    known_roles = CHAT_TEMPLATE.replace("in messages", "in messages if message.role in ['user', 'assistant']")
    model, tokenizer = save_answerer(tmp_path / "source", known_roles)
    bundle = coremill.load(
        convert_plain(tmp_path / "source", tmp_path / "b", layout="scoring", context=400).path
    )
    card = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: {}\n<Query>: Who?\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    for prompt in (None, "Find {query}"):
        logits = [
            reference_logits(model, tokenizer.encode(card.format(prompt or usual, each))) for each in SOME[:6]
        ]
        answers = torch.tensor(
            np.array([each[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])] for each in logits])
        )
        np.testing.assert_allclose(
            bundle.rerank("Who?", SOME[:6], prompt=prompt), answers.softmax(1)[:, 1], atol=1e-3
        )
    assert coremill.verify(tmp_path / "b").passed


def test_a_document_cannot_end_the_rerankers_turn(made):
    bundle, mark = coremill.load(made("yes-or-no")[1]), "<|im_end|>"
    assert bundle.count_tokens("a", mark) == bundle.count_tokens("a", "x" * len(mark))


@pytest.mark.slow
def test_a_saved_cross_encoders_activation_and_a_bare_vocabulary_are_read(made, tmp_path):
    source = tmp_path / "source"
    CrossEncoder(str(made("bert")[0]), activation_fn=torch.nn.Identity()).save(
        str(source), create_model_card=False
    )
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    (source / "vocab.txt").write_text(
        "".join(f"{piece}\n" for piece in sorted(vocabulary, key=vocabulary.get))
    )
    (source / "tokenizer.json").unlink()
    bundle = coremill.load(convert_plain(source, tmp_path / "bundle").path)
    expected = CrossEncoder(str(source)).predict([("A [MASK]", each) for each in SOME])
    np.testing.assert_allclose(bundle.rerank("A [MASK]", SOME, truncate=True), expected, atol=4e-3)
    assert coremill.verify(tmp_path / "bundle").prompt.passed


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"id2label": {"0": "a", "1": "b"}}, "id2label"),
        ({"sbert_ce_default_activation_function": "torch.nn.Softsign"}, "Softsign"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "own code"),
    ],
)
def test_what_is_not_built_is_refused_by_name(made, tmp_path, changes, phrase):
    source = shutil.copytree(made("bert")[0], tmp_path / "source")
    edit_json(source / "config.json", **changes)
    assert_refused(run("convert", source, "-o", tmp_path / "b"), phrase)


@pytest.mark.parametrize(
    ("query", "documents", "phrase"),
    [
        (None, ["a"], "`query` must be"),
        ("a", None, "`documents` must be"),
        ("a", ["b", [1, 2]], "item 1"),
        ("a", ["b", "\ud800"], "Document 2: .*Unicode"),
        ("a " * 35, ["b " * 9], "leaves too little"),
        ("a", ["b" * 1_000_001], "limit is 1,000,000"),
    ],
    ids=range(6),
)
def test_bad_input_is_refused(made, query, documents, phrase):
    with pytest.raises(coremill.CoremillError, match=phrase):
        coremill.load(made("bert")[1]).rerank(query, documents)


def test_the_commands_give_the_results_and_each_bundle_refuses_what_it_cannot(made, tiny_bundle, tmp_path):
    reranker, classifier, texts = made("bert")[1], made("bert", LABELS)[1], ["one", "", "two  words"]
    scores = coremill.load(reranker).rerank("q", texts)
    expected = [{"index": index, "score": scores[index]} for index in np.argsort(-scores)]
    assert run("rerank", reranker, "q", *texts, "--json").json == expected
    best = run("rerank", reranker, "q", "--file", "-", "--top", 1, stdin="\n".join(texts)).out
    assert best.startswith(f"{scores.max():.4f}\t{scores.argmax()}\t") and best.count("\n") == 1
    (found,) = coremill.load(classifier).classify("one")
    assert run("classify", classifier, "one", "--json").json == [found]
    assert (
        run("classify", classifier, "one").out == f"{max(found, key=found.get)}\t{max(found.values()):.4f}\n"
    )
    assert coremill.load(reranker).rerank("q", []).shape == (0,)
    assert_refused(run("rerank", classifier, "q", "a"), "cannot rerank documents, as it has 3 labels")
    assert_refused(run("classify", made("yes-or-no")[1], "a"), "has no labels")
    assert_refused(run("embed", reranker, "a"), "cannot embed texts")
    assert_refused(run("rerank", tiny_bundle, "q", "a"), "cannot rerank documents")


@pytest.mark.slow
def test_the_route_sorts_documents_as_llama_cpp_and_vllm_do(made, tiny_bundle):
    _, path, reference = made("bert")
    texts = ["a cat", "", "two dogs"]
    ranked = reference.rank("pets", texts)
    with serving(path, tiny_bundle) as (url, _):

        def post(**fields):
            return httpx2.post(
                f"{url}/rerank", json={"query": "pets", "documents": texts} | fields, trust_env=False
            )

        reply = post().json()
        assert reply["results"] == [
            {
                "index": each["corpus_id"],
                "relevance_score": pytest.approx(each["score"], abs=1e-3),
                "document": {"text": texts[each["corpus_id"]]},
            }
            for each in ranked
        ]
        tokens = sum(map(len, reference.tokenizer(["pets"] * 3, texts).input_ids))
        assert (reply["model"], reply["usage"]["total_tokens"]) == ("bert", tokens)
        short = post(
            model="bert", top_n=1, return_documents=False, documents=[{"text": each} for each in texts]
        )
        assert short.json()["results"] == [
            {key: reply["results"][0][key] for key in ("index", "relevance_score")}
        ]
        for fields, field in (
            ({"query": None}, "query"),
            ({"documents": ["a"] * 2049}, "documents"),
            ({"top_n": -1}, "top_n"),
            ({"model": tiny_bundle.name}, "model"),
        ):
            refused = post(**fields)
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, field)
